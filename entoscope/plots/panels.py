"""Grids with the same rows and columns, each in a panel of its own."""

import math

import numpy as np
from rich.cells import cell_len

from entoscope.plots import style
from entoscope.plots.arrange import Grid
from entoscope.plots.style import MOST_LABELS, Spec

_CHARACTER, _GAP, _LONGEST_SIDE, _WIDEST = 7.2, 30, 400, 1200  # pixels


def panels(
    grid: Grid, title: str, names: list[str], z: np.ndarray, hover: np.ndarray, labels: np.ndarray | None, colours: Spec
) -> Spec:
    """`z`, `hover` and `labels` are `[panel, row, column]`. The panels share a scale of colour, and zoom together."""
    count, rows, columns = z.shape
    labels = labels if z.size <= MOST_LABELS else None
    cell = (16, 16) if labels is None else (22, 32)
    high, wide = (
        max(min(n * each, _LONGEST_SIDE + 8 * each), n) for n, each in zip((rows, columns), cell, strict=True)
    )
    wide = max(wide, 9 * max(map(cell_len, names)))
    across = min(count, max(_WIDEST // (wide + _GAP), 1))
    width, height = across * (wide + _GAP) - _GAP, math.ceil(count / across) * (high + _GAP) - _GAP
    left, bottom = (60 + int(_CHARACTER * max(map(cell_len, side.labels))) for side in (grid.rows, grid.columns))
    layout = style.layout(
        title,
        annotations=[],
        margin={"t": 60, "b": bottom, "l": left, "r": 100, "autoexpand": False},
        width=left + width + 100,
        height=60 + height + bottom,
    )
    style.make_room_for_headings(layout)
    bar = {"thickness": 14, "len": min(320, height), "lenmode": "pixels", "y": 1, "yanchor": "top", "outlinewidth": 0}
    ticks = {"x": style.categories(grid.columns.labels), "y": style.categories(grid.rows.labels)}
    traces = []
    for i, name in enumerate(names):
        number, x, y = str(i + 1) if i else "", i % across * (wide + _GAP), height - i // across * (high + _GAP)
        for letter, side, domain, is_outer, own in (
            ("x", grid.columns, [x / width, (x + wide) / width], i + across >= count, {"tickangle": -90}),
            ("y", grid.rows, [(y - high) / height, y / height], i % across == 0, {"autorange": "reversed"}),
        ):
            settings: Spec = {"domain": domain, "anchor": {"x": "y", "y": "x"}[letter] + number, **own}
            settings |= {"type": "category", "showgrid": False, "showticklabels": is_outer}
            settings |= {"matches": letter} if i else {}
            layout[f"{letter}axis{number}"] = style.axis(side.title * is_outer, **settings)
        layout["annotations"].append(style.heading(name, (x + wide / 2) / width, "paper") | {"y": y / height})
        trace = {"type": "heatmap", "z": z[i], "xaxis": f"x{number}", "yaxis": f"y{number}"} | ticks | colours
        trace |= {"hovertext": hover[i], "hovertemplate": "%{hovertext}<extra></extra>", "hoverongaps": False}
        trace |= {"colorbar": bar | colours["colorbar"], "showscale": colours["showscale"] and not i}
        if labels is not None:
            trace |= {"text": style.token_markup(labels[i]), "texttemplate": "%{text}", "textfont": {"size": 11}}
        traces.append(trace)
    return {"data": traces, "layout": layout}
