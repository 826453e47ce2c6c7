"""One text under one or several tokenizers."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import xarray as xr
from rich.cells import cell_len

from entoscope.model.tokenizing import tokenize
from entoscope.plots import style

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_LINE, _CHARACTER, _MOST_TOKENS = 100, 8.4, 10_000  # characters, pixels, tokens
_SPECIAL = "#d9d9d9"


def tokenizations(tokenizers: Any, text: str, prepend_bos: bool | None) -> dict[str, xr.Dataset]:
    if not isinstance(text, str) or not text:
        raise ValueError(f"{repr(text)[:60]} is not a text to show. Give the tokenizers first, then one string.")
    if not isinstance(tokenizers, Mapping):
        items = tokenizers if isinstance(tokenizers, list | tuple) else [tokenizers]
        names = [
            str(item if isinstance(item, str | os.PathLike) else getattr(item, "name_or_path", "")) for item in items
        ]
        unique = [
            name if name and names.count(name) == 1 else f"{name or 'tokenizer'} {i}" for i, name in enumerate(names)
        ]
        tokenizers = dict(zip(unique, items, strict=True))
    if not tokenizers:
        raise ValueError("There is no tokenizer to show. Give at least one.")
    options: dict[str, Any] = {"padding_side": "right", "prepend_bos": prepend_bos}
    return {str(name): tokenize(each, [text], **options).isel(prompt=0) for name, each in tokenizers.items()}


def plot_tokens(tokenizers: Any, text: str, *, prepend_bos: bool | None = False) -> "Figure":
    """`text` cut into tokens by a tokenizer, a list of them, or a mapping from names to them.

    `prepend_bos` is as in `tokenize`, but by default no special token is added.

    Example:
        >>> es.plot_tokens("gpt2", "The Eiffel Tower").data[0].text
        ('The', '␣E', 'iff', 'el', '␣Tower')
    """
    return tokens_figure(tokenizations(tokenizers, text, prepend_bos))


def tokens_figure(tables: Mapping[str, xr.Dataset]) -> "Figure":
    traces, headings, line = [], [], 0
    for name, tokens in tables.items():
        if (count := tokens.sizes["position"]) > _MOST_TOKENS:
            raise ValueError(f"This text has {count:,} tokens, and a figure holds {_MOST_TOKENS:,}. Show a part of it.")
        heading = f"<b>{style.as_text(name)}</b>: {count:,} tokens"
        headings.append({"text": heading, "x": 0, "y": line, "xanchor": "left", "showarrow": False})
        traces.append(_boxes(name, tokens, line + 1))
        line = max(traces[-1]["y"], default=line + 1) + 1
    hidden = {"visible": False, "fixedrange": True}
    layout = style.layout(
        "Tokens",
        annotations=headings,
        barmode="overlay",
        showlegend=False,
        xaxis=hidden | {"range": [0, _LINE]},
        yaxis=hidden | {"range": [line - 0.4, -0.6]},
        margin={"t": 50, "b": 10, "l": 20, "r": 20},
        width=40 + _LINE * _CHARACTER,
        height=60 + 28 * line,
        meta=style.TYPESET,
    )
    return style.figure({"data": traces, "layout": layout})


def _boxes(name: str, tokens: xr.Dataset, line: int) -> style.Spec:
    """A bar for each token, flowing like text from `line` on."""
    labels = [style.show_spaces(style.shorten(label, 40)) for label in tokens["str_token"].values]
    widths = [cell_len(label) + 1 for label in labels]
    starts, lines, used = [], [], 0
    for width in widths:
        line, used = (line + 1, 0) if used + width > _LINE else (line, used)
        starts.append(used)
        lines.append(line)
        used += width
    facts = [style.token_markup(tokens["str_token"].values), *(tokens[n].values for n in ("token", "start", "end"))]
    colours = [
        _SPECIAL if special else style.TOKEN_COLOURS[i % 4] for i, special in enumerate(tokens["special"].values)
    ]
    return {
        "type": "bar",
        "name": style.as_text(name),
        "orientation": "h",
        "base": starts,
        "x": widths,
        "y": lines,
        "width": 0.84,
        "text": list(map(style.as_text, labels)),
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "constraintext": "none",
        "textfont": {"family": "monospace", "size": 13, "color": "#111"},
        "hovertext": ["{}<br>id {}, characters {} to {}".format(*each) for each in zip(*facts, strict=True)],
        "hoverinfo": "text",
        "marker": {"color": colours, "line": {"color": "white", "width": 1}},
    }
