"""A grid of coloured, labelled cells."""

import itertools
import math
from typing import Any

import numpy as np
from rich.cells import cell_len

from entoscope.plots import style
from entoscope.plots.arrange import Grid
from entoscope.plots.style import MOST_LABELS, Spec

MOST_CELLS = 500_000
# It passes quickly through the shades on which neither dark nor white text reads well.
BLUES = [[0.0, "#f7fbff"], [0.25, "#c6dbef"], [0.52, "#80b8dc"], [0.62, "#2b76b9"], [1.0, "#08306b"]]

_CHARACTER, _ROW, _WIDEST_UNLABELLED = 7.2, 24, 1200  # pixels
_MOST_NUMBERS_ACROSS = 40


def heatmap(
    grid: Grid,
    title: str,
    z: np.ndarray,
    hover: Any,
    labels: np.ndarray | None,
    colours: Spec,
    *,
    down: bool = False,
    subtitle: str = "",
) -> Spec:
    """`labels` are plain text. Past 600 cells they go in `customdata`, for a page to show on zooming in."""
    rows, columns = z.shape
    side = grid.columns
    ticks = [label[len(panel) + 1 :] for label, panel in zip(side.labels, side.panels, strict=False)] or side.labels
    trace = {
        "type": "heatmap",
        "x": style.categories(ticks),
        "y": style.categories(grid.rows.labels),
        "z": z,
        "hovertext": hover,
        "hovertemplate": "%{hovertext}<extra></extra>",
        "hoverongaps": False,
        "textfont": {"size": 11},
    } | colours
    row_height = _ROW if z.size <= MOST_LABELS or rows <= 32 else 16
    size: Spec = {"height": (195 if subtitle else 170) + min(max(rows, 4) * row_height, 2400)}
    if labels is not None:
        trace["text" if z.size <= MOST_LABELS else "customdata"] = style.token_markup(labels, short=True)
    if z.size <= MOST_LABELS:
        trace |= {"xgap": 1, "ygap": 1} | ({} if labels is None else {"texttemplate": "%{text}"})
        longest = 3 if labels is None else max(cell_len(style.shorten(label)) for label in labels.flat)
        margins = 190 + _CHARACTER * max(map(cell_len, grid.rows.labels))
        headings = 120 + max(9 * cell_len(title), 7 * cell_len(subtitle))
        cells = columns * (_CHARACTER * longest + 12)
        cells = min(cells, _WIDEST_UNLABELLED) if labels is None else cells
        size["width"] = int(max(margins + cells, headings, 480))
    tall = size["height"] > 1000  # read by scrolling down, so the first row and the column labels go on top
    trace["colorbar"] = {"thickness": 14, "len": min(320, size["height"] - 140), "lenmode": "pixels"}
    trace["colorbar"] |= {"y": 1, "yanchor": "top", "outlinewidth": 0} | colours.get("colorbar", {})
    common = {"type": "category", "showgrid": False}
    layout = style.layout(
        title,
        subtitle,
        xaxis=style.axis(side.title_in_panel, side="top" if tall and not side.panels else "bottom", **common),
        yaxis=style.axis(grid.rows.title, autorange="reversed" if tall or down else True, **common),
        **size,
    )
    if side.panels:
        _add_panels(layout, side.panels)
    elif tall:
        layout["margin"]["t"] = 150
        layout["title"] |= {"y": 1, "yanchor": "top", "pad": {"t": 16}}
    return {"data": [trace], "layout": layout}


def _add_panels(layout: Spec, panels: list[str]) -> None:
    """A heading over each run of columns, and a gap before it."""
    start, gap = -0.5, {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "white", "width": 6}}
    layout |= {"annotations": [], "shapes": []}
    for name, run in itertools.groupby(panels):
        count = len(list(run))
        layout["annotations"].append(style.heading(name, start + count / 2, "x"))
        layout["shapes"] += [gap | {"x0": start, "x1": start, "opacity": 1}] * (start > 0)
        start += count
    style.make_room_for_headings(layout)


def diverging(grid: Grid, title: str, z: np.ndarray, quantity: str, subtitle: str, *, signed: bool = True) -> Spec:
    """Red below zero, if `signed`, and blue above. Cells that are next to nothing have no label."""
    hover, limit = places(grid), largest(z)
    labels = np.where(np.abs(z) >= limit / 20, numbers(z, decimals(z)), "")
    too_wide = z.size <= MOST_LABELS and z.shape[1] > _MOST_NUMBERS_ACROSS  # a larger grid is labelled only on zooming
    colours: Spec = {"colorscale": "RdBu", "zmin": -limit, "zmid": 0} if signed else {"colorscale": BLUES, "zmin": 0}
    colours["zmax"] = limit
    colours["colorbar"] = {"title": {"text": style.as_text(quantity), "side": "right"}}
    hover = hover + "<br>" + numbers(z, ".4g")
    return heatmap(grid, title, z, hover, None if too_wide else labels, colours, subtitle=subtitle)


def signed_colours(values: Any) -> list[str]:
    return np.where(values < 0, "#b2182b", "#2166ac").tolist()


def largest(z: np.ndarray) -> float:
    return float(np.abs(z[np.isfinite(z)]).max(initial=0)) or 1.0


def decimals(z: np.ndarray) -> str:
    """A format that shows at least two digits of the largest value."""
    return f"z.{max(2, 1 - math.floor(math.log10(largest(z))))}f"


def require_drawable(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise ValueError(
            f"A grid of {rows:,} by {columns:,} cells is more than the {MOST_CELLS:,} that a browser can draw. Select "
            "a part of it first."
        )


def places(grid: Grid) -> np.ndarray:
    """Each cell's row and column in words, as markup for its hover."""
    require_drawable(len(grid.rows.labels), len(grid.columns.labels))
    rows, columns = (
        np.array([style.as_text(f"{side.title} {label}") if side.dims else "" for label in side.labels], dtype=object)
        for side in (grid.rows, grid.columns)
    )
    return np.add.outer(rows + (", " if grid.rows.dims and grid.columns.dims else ""), columns)


def numbers(values: np.ndarray, form: str = ".3g") -> np.ndarray:
    """`values` as text, in an object array."""
    return np.array([format(value, form) for value in values.ravel().tolist()], dtype=object).reshape(values.shape)
