"""Text and layout that all figures share."""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from entoscope.text.labels import escape

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Spec = dict[str, Any]  # a figure as plain data, which is far cheaper to build than a Figure

MOST_LABELS = 600
LONGEST_LABEL = 14
TYPESET = "typeset"  # the `meta` of a figure whose text is laid out for its own size
TOKEN_COLOURS = ("#cfe3f5", "#fde0c5", "#d3ecd0", "#e8d9f0")
_LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's


def as_text(text: object) -> str:
    """Text that plotly shows as typed, taking none of it for markup or LaTeX."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def printable(text: str) -> str:
    """Text that a terminal shows and does not obey. A label, which is already escaped, stays as it is."""
    return text if text.isprintable() else "".join(c if c.isprintable() else escape(c) for c in text)


def show_spaces(token: str) -> str:
    return token.replace(" ", "␣")


def shorten(token: str, longest: int = LONGEST_LABEL) -> str:
    return token if len(token) <= longest else token[: longest - 1] + "…"


def token_markup(tokens: np.ndarray, *, short: bool = False) -> np.ndarray:
    """Token labels ready for plotly, with their spaces visible."""
    codes, unique = pd.factorize(tokens.ravel(), use_na_sentinel=False)
    shown = [as_text(show_spaces(shorten(str(token)) if short else str(token))) for token in unique]
    return np.array(shown, dtype=object)[codes].reshape(tokens.shape)


def categories(labels: Iterable[str]) -> list[str]:
    """Axis labels as markup. Plotly merges equal ones, so repeats get invisible marks."""
    seen: dict[str, int] = {}
    marked = []
    for label in labels:
        seen[label] = seen.get(label, -1) + 1
        marked.append(as_text(label) + "\u200b" * seen[label])
    return marked


def layout(title: str, subtitle: str = "", **settings: Any) -> Spec:
    under = {"subtitle": {"text": as_text(subtitle)}} if subtitle else {}
    return {
        "title": {"text": as_text(title), "x": 0, "xref": "paper", "font": {"size": 15}} | under,
        "font": {"family": "system-ui, 'DejaVu Sans', sans-serif", "size": 12, "color": "#222"},
        "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"color": "#222"}},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"t": 85 if subtitle else 60, "b": 60, "l": 70, "r": 30},
    } | settings


def axis(title: str, **settings: Any) -> Spec:
    return {"title": {"text": as_text(title)}, "automargin": True, "zeroline": False, "gridcolor": "#e6e6e6"} | settings


def index_axis(title: str, labels: np.ndarray, most: int = 25) -> Spec:
    """Ticks at these labels alone."""
    return axis(title, tickvals=labels[:: 1 + len(labels) // most].tolist())


def line(name: str, x: Any, y: Any, number: int) -> Spec:
    colour, dash = line_colour(number), ("solid", "dash", "dot")[number // len(_LINE_COLOURS) % 3]
    look = {"mode": "lines+markers", "line": {"color": colour, "dash": dash}, "yhoverformat": ".4~g"}
    whole_markers = {"cliponaxis": False}  # an axis that starts at zero would halve those on it
    return {"type": "scatter", "name": as_text(name), "x": x, "y": y} | look | whole_markers


def band(x: np.ndarray, low: np.ndarray, high: np.ndarray, number: int) -> Spec:
    """The area between two curves, in the colour of `line`."""
    look = {"mode": "none", "fill": "toself", "fillcolor": line_colour(number), "opacity": 0.18}
    outline = {"x": np.concatenate([x, x[::-1]]), "y": np.concatenate([low, high[::-1]])}
    return {"type": "scatter", "showlegend": False, "hoverinfo": "skip"} | outline | look


def line_colour(number: int) -> str:
    return _LINE_COLOURS[number % len(_LINE_COLOURS)]


def heading(text: str, x: float, xref: str) -> Spec:
    """A panel's name, above it."""
    place = {"x": x, "xref": xref, "xanchor": "center", "y": 1, "yref": "paper", "yanchor": "bottom"}
    return {"text": f"<b>{as_text(text)}</b>", "showarrow": False} | place


def make_room_for_headings(layout: Spec) -> None:
    layout["margin"]["t"] += 15
    layout["height"] += 15
    layout["title"] |= {"y": 1, "yanchor": "top", "pad": {"t": 22 if "subtitle" in layout["title"] else 16}}


def figure(spec: Spec) -> "Figure":
    from plotly.graph_objects import Figure

    return Figure(spec)
