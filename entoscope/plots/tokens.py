"""One text under one or several tokenizers."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import xarray as xr
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from entoscope.model.tokenizing import tokenize
from entoscope.plots import style
from entoscope.text.labels import escape

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_LINE, _CHARACTER, _MOST_TOKENS = 100, 8.4, 10_000  # characters, pixels, tokens
_COLOURS, _SPECIAL = ("#cfe3f5", "#fde0c5", "#d3ecd0", "#e8d9f0"), "#d9d9d9"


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
    return {str(name): tokenize(each, text, **options).isel(prompt=0) for name, each in tokenizers.items()}


def plot_tokens(tokenizers: Any, text: str, *, prepend_bos: bool | None = False) -> "Figure":
    """`text` cut into tokens by a tokenizer, a list of them, or a mapping from names to them."""
    traces, headings, line = [], [], 0
    for name, tokens in tokenizations(tokenizers, text, prepend_bos).items():
        if (count := tokens.sizes["position"]) > _MOST_TOKENS:
            raise ValueError(f"This text has {count:,} tokens, and a figure holds {_MOST_TOKENS:,}. Show a part of it.")
        heading = {"text": f"<b>{style.as_text(name)}</b>: {count:,} tokens", "x": 0, "y": line, "xanchor": "left"}
        headings.append(heading | {"showarrow": False})
        labels = [style.show_spaces(style.shorten(label, 40)) for label in tokens["str_token"].values]
        widths = [cell_len(label) + 1 for label in labels]
        starts, lines, used, line = [], [], 0, line + 1
        for width in widths:
            line, used = (line + 1, 0) if used + width > _LINE else (line, used)
            starts.append(used)
            lines.append(line)
            used += width
        line += 1
        facts = zip(
            style.token_markup(tokens["str_token"].values),
            *(tokens[n].values for n in ("token", "start", "end")),
            strict=True,
        )
        colours = [_SPECIAL if special else _COLOURS[i % 4] for i, special in enumerate(tokens["special"].values)]
        traces.append(
            {"type": "bar", "orientation": "h", "base": starts, "x": widths, "y": lines, "width": 0.84}
            | {"text": list(map(style.as_text, labels)), "textposition": "inside", "insidetextanchor": "middle"}
            | {
                "textangle": 0,
                "constraintext": "none",
                "textfont": {"family": "monospace", "size": 13, "color": "#111"},
            }
            | {"hovertext": [f"{label}<br>id {token}, characters {a} to {b}" for label, token, a, b in facts]}
            | {"hoverinfo": "text", "marker": {"color": colours, "line": {"color": "white", "width": 1}}}
            | {"name": style.as_text(name)}
        )
    hidden = {"visible": False, "fixedrange": True}
    layout = style.layout("Tokens", annotations=headings, barmode="overlay", showlegend=False)
    layout |= {"xaxis": hidden | {"range": [0, _LINE]}, "yaxis": hidden | {"range": [line - 0.4, -0.6]}}
    layout |= {
        "margin": {"t": 50, "b": 10, "l": 20, "r": 20},
        "width": 40 + _LINE * _CHARACTER,
        "height": 60 + 28 * line,
    }
    return style.figure({"data": traces, "layout": layout})


def print_tokens(tokenizers: Any, text: str, prepend_bos: bool | None, console: Console) -> None:
    """Each token above its id, on as many lines as that takes."""
    for name, tokens in tokenizations(tokenizers, text, prepend_bos).items():
        console.print(Text(f"{escape(name)}: {tokens.sizes['position']:,} tokens", "bold"), soft_wrap=True)
        rows = [(Text(), Text(style="dim"))]
        for i, (label, token) in enumerate(zip(tokens["str_token"].values, tokens["token"].values, strict=True)):
            label = style.show_spaces(label)
            width = max(cell_len(label), len(str(token))) + 1
            if rows[-1][0] and rows[-1][0].cell_len + width > console.width:
                rows.append((Text(), Text(style="dim")))
            rows[-1][0].append(label, f"black on {_COLOURS[i % 4]}").append(" " * (width - cell_len(label)))
            rows[-1][1].append(f"{token:<{width}}")
        console.print(Text("\n").join(line for pair in rows for line in pair), end="\n\n", soft_wrap=True)
