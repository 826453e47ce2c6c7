"""Figures as one HTML file that opens with no network."""

import html
import os
from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from entoscope.files import write_text
from entoscope.plots.paths import require_output
from entoscope.plots.style import MOST_LABELS, Spec

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def policy(scripts: str = "") -> str:
    """The browser then refuses every request, whatever plotly or a figure asks for. WebGL traces need eval."""
    rules = (
        f"default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' {scripts}; style-src 'unsafe-inline'; "
        "img-src data: blob:; form-action 'none'; base-uri 'none'"
    )
    return f'<meta http-equiv="Content-Security-Policy" content="{rules}">'


def save_html(figures: "Figure | Sequence[Figure]", path: str | os.PathLike[str]) -> None:
    """Write figures to one page that needs no network. A large grid shows its labels once zoomed in far enough.

    Example:
        >>> from pathlib import Path
        >>> es.save_html([es.plot_tokens("gpt2", text) for text in ("Hello world", "Bonjour")], "tokens.html")
        >>> Path("tokens.html").read_bytes()[:15]
        b'<!DOCTYPE html>'
    """
    figures = figures if isinstance(figures, list | tuple) else [figures]
    if not figures or not all(hasattr(figure, "to_plotly_json") for figure in figures):
        raise ValueError("save_html takes a figure or a list of figures. Make one with plot_lens or its kin.")
    require_output("path", path, "HTML")
    write_text(path, page([figure.to_plotly_json() for figure in figures]))


def page(specs: Sequence[Spec]) -> str:
    from plotly.offline import get_plotlyjs

    hover = specs[0]["data"][0].get("hovertext") if specs[0]["data"] else None
    figures = [spec | {"data": [_without(trace, hover) for trace in spec["data"]]} for spec in specs]
    content = {"figures": figures, "hover": hover, "mostLabels": MOST_LABELS}
    # With no "<" in it, the data cannot end its own script element.
    data = orjson.dumps(content, default=_plain, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace("<", "\\u003c")
    title = html.escape(html.unescape(specs[0]["layout"].get("title", {}).get("text", "entoscope")))
    script = files("entoscope.plots").joinpath("page.js").read_text(encoding="utf-8")
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'{policy()}<link rel="icon" href="data:,"></head><body>\n<script>{get_plotlyjs()}</script>\n'
        f'<script id="content" type="application/json">{data}</script>\n<script>{script}</script>\n</body></html>\n'
    )


def _without(trace: Spec, hover: Any) -> Spec:
    """The grids of a result have the same hover, which is most of their size, so the page holds it once."""
    return trace | {"hovertext": "shared"} if hover is not None and trace.get("hovertext") is hover else trace


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} in a figure cannot be written as JSON.")
