"""A target's probability or rank across layers."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import describe, title_of
from entoscope.plots.lens import require_result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_LINES = 100


def plot_trajectory(result: xr.Dataset, *, value: str = "probability", x: str = "layer") -> "Figure":
    """A line across `x` for each target, and for each prompt, position or head that `result` still has.

    `value` is the target's "probability", "log_probability", "logit" or "rank", or another variable such as "entropy".
    A rank is drawn as rank + 1 on a log axis, best at the top.
    """
    value = f"target_{value}" if value in ("probability", "log_probability", "logit", "rank") else value
    require_result(result, value)
    values = result[value].compute()
    if x not in values.dims:
        raise ValueError(f"This result has no {x!r} dimension to draw along, only {values.dims}. Name one with x=.")
    values = values.squeeze([dim for dim, size in values.sizes.items() if size == 1 and dim != x])
    others = [dim for dim in values.dims if dim != x]
    if (count := math.prod(values.sizes[dim] for dim in others)) > _MOST_LINES:
        raise ValueError(
            f"This result has {count:,} lines, over {others}, and a figure holds {_MOST_LINES}. Select first, as in "
            "at_position(result, -1), or average."
        )
    is_rank = value == "target_rank"
    lines: list[style.Spec] = []
    for index in itertools.product(*(range(values.sizes[dim]) for dim in others)):
        line = values.isel(dict(zip(others, index, strict=True)))
        if line.notnull().any():
            name = ", ".join(describe(line, list(dict.fromkeys([*others, "target"])))).removeprefix("target ") or value
            lines.append(style.line(name, line[x].values, line.values + is_rank, len(lines)))
    if is_rank:
        worst = math.log10(np.nanmax(values.values + 1, initial=10))
        scale = {"type": "log", "range": [worst + 0.1, -0.1], "dtick": 1, "tickformat": ",d"}
        y = style.axis("target rank + 1 (log scale; 1 is the best token)", **scale)
    else:
        y = style.axis(value.replace("_", " "), rangemode="normal" if "log" in value else "tozero")
    axes: style.Spec = {"xaxis": style.index_axis(x, values[x].values), "yaxis": y}
    layout = style.layout(
        title_of(values, result.attrs),
        hovermode="x unified",
        showlegend=True,
        height=max(420, 150 + 20 * len(lines)),
        **axes,
    )
    return style.figure({"data": lines, "layout": layout})
