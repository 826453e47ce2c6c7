"""A target's probability or rank across layers."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import Dims, describe, listed, slices, title_of, with_member_names
from entoscope.plots.bootstrap import mean_with_band
from entoscope.plots.effects import with_metric
from entoscope.plots.lens import require_result
from entoscope.plots.models import with_model_names
from entoscope.plots.style import Spec

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_LINES = 100
_QUANTITIES = {"kl": "KL divergence (nats)", "top1": "top-1 agreement"}


def plot_trajectory(
    result: xr.Dataset | xr.DataArray, *, value: str | None = None, x: str = "layer", mean: Dims = None
) -> "Figure":
    """A line across `x` for each target, and for each prompt, mark or head that `result` has. Each model gets a panel.

    `value` is the target's "probability", "log_probability", "logit" or "rank", or another variable such as "entropy".
    By default it is the target's probability, the effect of `patch`, or else the only thing measured. A rank is drawn
    as rank + 1 on a log axis, best at the top. `mean` names dimensions to average, with a 95% bootstrap band.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has")
        >>> result = es.logit_lens(es.activations(cache, "resid.post", position=-1), cache, targets=[" Paris", " Rome"])
        >>> figure = es.plot_trajectory(result)
        >>> [line.name for line in figure.data]
        ['␣Paris', '␣Rome']
    """
    if isinstance(result, xr.DataArray):
        result = result.astype(float).to_dataset(name=result.name or "value").assign_attrs(result.attrs)
    value, averaged = _variable(result, value), listed(mean)
    values = with_model_names(result[value])
    if x not in values.dims:
        raise ValueError(f"This result has no {x!r} dimension to draw along, only {values.dims}. Name one with x=.")
    rest = [str(dim) for dim in values.dims if dim != x]
    if len(set(averaged) & set(rest)) != len(averaged):
        raise ValueError(f"mean={mean!r} cannot be averaged along {x!r}. Name one or more of {rest}.")
    values = values.squeeze([dim for dim in rest if values.sizes[dim] == 1 and dim not in averaged])
    others = [dim for dim in rest if dim in values.dims and dim not in averaged]
    if (count := math.prod(values.sizes[dim] for dim in others)) > _MOST_LINES:
        raise ValueError(
            f"This result has {count:,} lines, over {others}, and a figure holds {_MOST_LINES}. Select first, as in "
            "at_position(result, -1), or average with mean=."
        )
    values, subtitle = values.compute() + (value == "target_rank"), ""
    if averaged:
        values = mean_with_band(values, averaged)
        what = "prompt" if {"prompt", "row"} & set(averaged) else averaged[0].replace("_", " ")
        units = values.attrs["units"]
        subtitle = f"mean of {units:,} {what}{'s' * (units != 1)}" + ", with a 95% bootstrap band" * (units > 1)
    else:
        values = values.expand_dims("bound")
    panels = list(slices(values, ["model"] * ("model" in others)))
    traces, names = _traces(panels, x, [dim for dim in others if dim != "model"], value)
    quantity = with_metric(value, result) if value == "effect" else _QUANTITIES.get(value, value.replace("_", " "))
    layout = style.layout(
        title_of(values, result.attrs, otherwise=value),
        subtitle,
        hovermode="x unified",
        showlegend=names != [value],
        legend={"tracegroupgap": 0},
        height=max(420, 150 + 20 * len(names)),
        yaxis=_value_axis(value, quantity, values),
    )
    _add_panels(layout, panels, x)
    return style.figure({"data": traces, "layout": layout})


def _variable(result: Any, value: str | None) -> str:
    held = set(result.data_vars) if isinstance(result, xr.Dataset) else set()
    if value is None and "effect" in held:
        value = "effect"
    elif value is None and isinstance(result, xr.Dataset) and "target_probability" not in result:
        measured = [str(name) for name, each in result.items() if each.dtype.kind == "f" and "top" not in each.dims]
        if "set_probability" in measured:  # its other forms are the same thing measured
            measured = [name for name in measured if name == "set_probability" or not name.startswith("set_")]
        if len(measured) > 1:
            raise ValueError(f"This result holds {measured}. Choose one to draw with value=.")
        value = next(iter(measured), None)
    elif value in ("probability", "log_probability", "logit", "rank"):
        value = f"set_{value}" if f"set_{value}" in held and f"target_{value}" not in held else f"target_{value}"
    require_result(result, value := value or "target_probability")
    return value


def _traces(panels: list[xr.DataArray], x: str, dims: list[str], value: str) -> tuple[list[Spec], list[str]]:
    """Bands, then the lines over them. A line has one colour and one entry in the legend for all the panels."""
    bands, lines, known = [], [], dict[tuple[int, str], int]()
    for number, panel in enumerate(panels):
        panel, lists = with_member_names(panel, dims)
        for i, each in enumerate(slices(panel, dims)):
            middle, *bounds = each.transpose("bound", x).values
            if np.isnan(middle).all():
                continue
            facts = describe(each, list(dict.fromkeys([*dims, "target"])), bare=("token_set", "mark", *lists))
            name, places = ", ".join(facts).removeprefix("target ") or value, _places(each[x])
            is_new, colour = (i, name) not in known, known.setdefault((i, name), len(known))
            shared = {"xaxis": f"x{number + 1}", "legendgroup": str(colour)}
            lines.append(style.line(name, places, middle, colour) | shared | {"showlegend": is_new})
            if bounds and (held := ~np.isnan(bounds[0])).any():
                bands.append(style.band(places[held], bounds[0][held], bounds[1][held], colour) | shared)
    if not lines:
        raise ValueError(f"There is nothing to draw: {value} is NaN throughout. Check the selection.")
    return bands + lines, [name for _, name in known]


def _places(labels: xr.DataArray) -> np.ndarray:
    return labels.values if labels.dtype.kind in "fiu" else np.array(style.categories(map(str, labels.values)))


def _value_axis(value: str, quantity: str, values: xr.DataArray) -> Spec:
    if value != "target_rank":
        return style.axis(quantity, rangemode="normal" if "log" in value else "tozero")
    worst = math.log10(np.nanmax(values.values, initial=10))
    scale = {"type": "log", "range": [worst + 0.1, -0.1], "dtick": 1, "tickformat": ",d"}
    return style.axis("target rank + 1 (1 is best)", **scale)


def _add_panels(layout: Spec, panels: list[xr.DataArray], x: str) -> None:
    """An x axis for each panel, beside one y axis."""
    count, gap = len(panels), 0.1 / len(panels)
    for i, panel in enumerate(panels):
        start, end = i * (1 + gap) / count, min(1, (i + 1) * (1 + gap) / count - gap)
        kind = {} if panel[x].dtype.kind in "fiu" else {"type": "category"}
        axis = style.index_axis(x, _places(panel[x]), most=25 if count == 1 else 14)
        layout[f"xaxis{i + 1}"] = axis | kind | {"domain": [start, end], "anchor": "y"}
        if count > 1:
            layout.setdefault("annotations", []).append(
                style.heading(panel["model"].item(), (start + end) / 2, "paper")
            )
    if count > 1:
        layout["width"] = 220 + 340 * count
        style.make_room_for_headings(layout)
