"""Running text, each token shaded by a value."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr
from rich.cells import cell_len, set_cell_size

from entoscope.errors import require_count
from entoscope.plots import style
from entoscope.plots.arrange import SCALARS, TOKEN_COORDS, describe, slices, with_member_names
from entoscope.plots.heatmap import BLUES, largest
from entoscope.plots.models import model_of, with_model_names
from entoscope.plots.style import Spec
from entoscope.text.readable import readable

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

MOST_TOKENS, MOST_LINES = 10_000, 500
_CHARACTER, _LINE = 7.85, 21  # pixels, for a monospace font of 13
_ENDS_LINE = re.compile(r"(?<!\\)(\\\\)*\\n$")


class Passage(NamedTuple):
    heading: str
    label: str
    tokens: np.ndarray
    values: np.ndarray
    positions: np.ndarray
    word_prefix: str
    peak: int | None = None  # a position


class Box(NamedTuple):
    text: str
    line: float
    start: int
    width: int
    value: float = np.nan
    hover: str = ""
    is_peak: bool = False


def plot_text(values_or_contexts: xr.DataArray | xr.Dataset, *, line_length: int = 90) -> "Figure":
    """Text that wraps at `line_length` characters, each token shaded by its value.

    It takes an array over `position` or `row`, a pattern, whose keys it shades, or the result of `top_contexts`.
    Further dimensions give a section each. A figure holds 10,000 tokens on 500 lines.

    Example:
        >>> cache = es.record("gpt2", "The kettle is on the stove.", "mlp.post", layer=5)
        >>> figure = es.plot_text(es.activations(cache, "mlp.post", layer=5, neuron=7))
        >>> figure.layout.title.text
        'mlp.post: layer 5, neuron 7'
    """
    data, length = values_or_contexts, require_count("line_length", line_length, 20, 300)
    along = "position"
    if isinstance(data, xr.Dataset) and {"str_token", "context_value", "value", "position"} <= set(data.variables):
        title, quantity, passages = "Top contexts", "value", _contexts(with_model_names(data))
    else:
        data, along = _with_text_axis(data)
        quantity = str(data.name or "value").replace("_", " ")
        title = quantity if "." in quantity else quantity.capitalize()
        passages = _prompts(with_model_names(data), along)
    shown = list(passages)
    if not shown:
        raise ValueError("There is nothing to draw: no position holds a token. Check the selection.")
    facts = [*model_of(data, data.attrs), *describe(data, [name for name in SCALARS if name != along])]
    facts = [fact for fact in facts if fact != title]
    return style.figure(_spec(shown, f"{title}: {', '.join(facts)}" if facts else title, quantity, length))


def _with_text_axis(data: Any) -> tuple[xr.DataArray, str]:
    if not isinstance(data, xr.DataArray) or data.dtype.kind not in "fiub":
        raise ValueError(
            f"This {type(data).__name__} is not a number for each token. Pass one variable, such as result.entropy, or "
            "the result of top_contexts."
        )
    if "key_position" in data.dims and "key_str_token" in data.coords:
        return data, "key_position"
    if not {"position", "input_str_token"} <= set(data.coords) or not {"position", "row"} & set(data.dims):
        raise ValueError(
            f"This array, over {data.dims}, has no text to show. It needs a position or row dimension and the "
            "coordinate input_str_token, or key_position and key_str_token, as activations gives them, and a mean over "
            "prompts loses that."
        )
    return data, "position"


def _require_room(tokens: xr.DataArray, values: xr.DataArray) -> None:
    """Checked before any value is read."""
    copies = math.prod(size for dim, size in values.sizes.items() if dim not in tokens.dims)
    if (count := int((tokens.fillna("") != "").sum()) * copies) > MOST_TOKENS:
        raise ValueError(
            f"This has {count:,} tokens to show, over {values.dims}, and a figure holds {MOST_TOKENS:,}. Select a part "
            "of it first."
        )


def _sections(data: Any, inner: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    dims = [dim for dim in data.dims if dim not in inner]
    data, lists = with_member_names(data, dims)
    return ((", ".join(describe(part, dims, bare=lists)), part) for part in slices(data.compute(), dims))


def _prompts(values: xr.DataArray, along: str) -> Iterator[Passage]:
    text = TOKEN_COORDS[along]
    _require_room(values[text], values)
    prefix = values[text].attrs.get("word_prefix", "")
    inner = ("row",) if "row" in values.dims else tuple(dim for dim in ("prompt", along) if dim in values.dims)
    for heading, part in _sections(values, inner):
        sizes = {dim: part.sizes[dim] for dim in inner}
        columns = [part[text].fillna(""), part, part[along], part.coords.get("prompt", xr.DataArray(""))]
        tokens, numbers, positions, prompts = (each.variable.set_dims(sizes).values.ravel() for each in columns)
        held = np.flatnonzero(tokens != "")
        for run in np.split(held, np.flatnonzero(prompts[held][1:] != prompts[held][:-1]) + 1) if held.size else ():
            label = _prompt_label(prompts[run[0]])
            yield Passage(heading, label, tokens[run], numbers[run].astype(float), positions[run], prefix)


def _contexts(contexts: xr.Dataset) -> Iterator[Passage]:
    _require_room(contexts["str_token"], contexts["context_value"])
    if "offset" not in contexts.dims:
        raise ValueError("These contexts have no offset dimension, so no text. Select offsets with a list or a slice.")
    prefix = contexts["str_token"].attrs.get("word_prefix", "")
    for heading, part in _sections(contexts, ("top", "offset")):
        for each in slices(part, ["top"] * ("top" in part.dims)):
            tokens = each["str_token"].fillna("").values
            if (held := tokens != "").any():
                peak = int(each["position"])
                label = (
                    f"{_prompt_label(each['prompt'].item()) if 'prompt' in each else ''}  {float(each['value']):#.3g}"
                )
                values, positions = each["context_value"].values[held], peak + each["offset"].values[held]
                yield Passage(heading, label.strip(" ."), tokens[held], values, positions, prefix, peak)


def _prompt_label(prompt: Any) -> str:
    return style.shorten(prompt, 20) if isinstance(prompt, str) else f"P{prompt}"


def _flow(passage: Passage, line: float, length: int) -> Iterator[Box]:
    """Lines break before a word where it fits on one, and after a newline. An ellipsis stands for skipped positions."""

    def ends_line(box: Box) -> bool:  # contexts are easier to compare on a line each
        return passage.peak is None and bool(_ENDS_LINE.search(box.text))

    boxes, skips = [], (np.flatnonzero(np.diff(passage.positions) != 1) + 1).tolist()
    texts = [text for run in np.split(passage.tokens, skips) for text in readable(run.tolist(), passage.word_prefix)]
    for i, (token, value, position) in enumerate(zip(passage.tokens, passage.values, passage.positions, strict=True)):
        if i in skips:
            boxes.append(Box(" … ", 0, 0, 3))
        text = texts[i] if cell_len(texts[i]) <= length else set_cell_size(texts[i], length - 1) + "…"
        hover = f"{style.as_text(style.show_spaces(token))}<br>position {position}<br>{value:.4g}"
        boxes.append(Box(text, 0, 0, max(cell_len(text), 1), value, hover, position == passage.peak))
    words: list[list[Box]] = []
    for box in boxes:
        if not words or box.text.startswith(" ") or ends_line(words[-1][-1]):
            words.append([])
        words[-1].append(box)
    used = 0
    for word in words:
        whole = sum(box.width for box in word)
        for i, box in enumerate(word):
            if used + (whole if i == 0 and whole <= length else box.width) > length:
                line, used = line + 1, 0
            yield box._replace(line=line, start=used)
            used = length if ends_line(box) else used + box.width


def _spec(passages: list[Passage], title: str, quantity: str, length: int) -> Spec:
    boxes: list[Box] = []
    headings, starts, line = [], [], 0.0
    for i, passage in enumerate(passages):
        if passage.heading and (not i or passage.heading != passages[i - 1].heading):
            text = f"<b>{style.as_text(passage.heading)}</b>"
            headings.append({"text": text, "x": 0, "y": line + 0.2, "xanchor": "left", "showarrow": False})
            line += 1.3
        starts.append(line)
        boxes += _flow(passage, line, length)
        line = boxes[-1].line + 1.3
    if (count := len({box.line for box in boxes}) + len(headings)) > MOST_LINES:
        raise ValueError(
            f"This text takes {count:,} lines, and a figure holds {MOST_LINES}. Select a part of it first."
        )
    left = 24 + int(7.5 * max(cell_len(passage.label) for passage in passages))
    across = max(*(box.start + box.width for box in boxes), *(cell_len(p.heading) for p in passages), 36)
    across = max(across, math.ceil(1.1 * cell_len(title))) + 1
    labels = {"tickvals": starts, "ticktext": [style.as_text(passage.label) + " " for passage in passages]}
    plain = {"fixedrange": True, "showgrid": False, "zeroline": False}
    layout = style.layout(
        title,
        annotations=headings,
        showlegend=False,
        xaxis=plain | {"visible": False, "range": [-0.5, across - 0.5]},
        yaxis=plain | labels | {"range": [line - 0.6, -0.7], "tickfont": {"color": "#666", "size": 11}},
        margin={"t": 46, "b": 72, "l": left, "r": 16, "autoexpand": False},
        width=round(left + 16 + across * _CHARACTER),
        height=round(118 + _LINE * (line + 0.1)),
        meta=style.TYPESET,
    )
    return {"data": _traces(boxes, quantity), "layout": layout}


def _traces(boxes: list[Box], quantity: str) -> list[Spec]:
    """The shading, and the text over it."""
    texts, lines, starts, widths, values, hovers, peaks = map(np.array, zip(*boxes, strict=True))
    limit, signed = largest(values), bool((values < 0).any())
    values = values.clip(-limit, limit)  # an infinite value gets the deepest shade
    shaded = np.flatnonzero(~np.isnan(values))
    shaded = shaded[np.argsort(peaks[shaded], kind="stable")]  # peaks last, or the next token covers their outline
    bar = {"orientation": "h", "thickness": 10, "len": 260, "lenmode": "pixels", "outlinewidth": 0}
    bar |= {"x": 0, "xanchor": "left", "xpad": 0, "y": 0, "yanchor": "top", "ypad": 6}
    marker = {
        "color": values[shaded],
        "colorscale": "RdBu" if signed else BLUES,
        "cmin": -limit * signed,
        "cmax": limit,
        "colorbar": bar | {"title": {"text": style.as_text(quantity), "side": "bottom"}},
        "line": {"color": np.where(peaks[shaded], "#e69f00", "white"), "width": np.where(peaks[shaded], 2, 0.6)},
    }
    shading = {"type": "bar", "orientation": "h", "base": starts[shaded], "x": widths[shaded], "y": lines[shaded]}
    colours = np.where(np.abs(values) > 0.57 * limit, "white", "#111")
    font = {"family": "'DejaVu Sans Mono', Menlo, 'Liberation Mono', monospace", "size": 13, "color": colours}
    words = {"type": "scatter", "mode": "text", "x": starts + widths / 2, "y": lines, "textfont": font}
    return [
        shading | {"width": 0.9, "marker": marker, "hoverinfo": "skip"},
        words | {"text": list(map(style.as_text, texts)), "hovertext": hovers, "hoverinfo": "text"},
    ]
