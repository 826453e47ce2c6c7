"""What an edit does to a prediction, for each cell of a sweep."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import TOKEN_COORDS, Dims, Grid, arrange, describe, listed, measured, members
from entoscope.plots.heatmap import diverging, places, signed_colours
from entoscope.plots.models import model_of
from entoscope.plots.style import Spec

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_OF_PROMPTS = ("prompt", "prompt_length", "answer_length", "source_length", "answer", "target", "versus")
_UNSAID = (*_OF_PROMPTS, *TOKEN_COORDS.values(), "site", "model", "model_name", "run")
_MOST_SEEN = {"rows": 1200, "columns": 300}  # each then has about two pixels
_STRONGEST = 30


class Effects(NamedTuple):
    grid: Grid
    z: np.ndarray
    quantity: str
    title: str
    subtitle: str


def plot_effects(result: xr.Dataset | xr.DataArray, x: Dims = None, y: Dims = None) -> "Figure":
    """The `effect` of `patch`, or an array made from it: a grid that diverges around zero, or a line.

    `x` and `y` each name one or more dimensions; those left over share the rows. Prompts are averaged, unless one of
    them names `prompt`. Of over 300 columns or 1,200 rows, the 30 strongest are drawn. Any labelled array of numbers
    may stand for `result`.

    Example:
        >>> ablation = es.place(0, "attn.z", layer=[10, 11])
        >>> result = es.patch("gpt2", "France has", replace=ablation, over=["layer", "head"], target=" Paris")
        >>> es.plot_effects(result).layout.title.text
        'Effect on the log probability: ␣Paris'
    """
    effects = lay_out(result, x, y)
    if len(effects.grid.rows.dims + effects.grid.columns.dims) == 1 and not y:
        return style.figure(_line(effects))
    is_change = isinstance(result, xr.Dataset) or result.name == "effect"
    signed = bool((effects.z < 0).any()) or (is_change and result.attrs.get("metric") != "kl")
    grid, z, quantity, title, subtitle = _strongest(effects)
    spec = diverging(grid, title, z, quantity, subtitle, signed=signed)
    for axis, shown, whole in zip(("yaxis", "xaxis"), z.shape, effects.z.shape, strict=True):
        if shown < whole:  # a skipped label could not be told from its neighbours
            spec["layout"][axis]["dtick"] = 1
    return style.figure(spec)


def lay_out(result: Any, x: Dims = None, y: Dims = None) -> Effects:
    values = result.get("effect") if isinstance(result, xr.Dataset) else result
    if not isinstance(values, xr.DataArray) or values.dtype.kind not in "fiu":
        raise ValueError(
            f"This {type(result).__name__} holds no effects. Pass the result of patch, or a DataArray of numbers such "
            "as result.effect.mean('prompt')."
        )
    values, facts = values.astype(float).compute(), []
    quantity, metric = str(values.name or "effect").replace("_", " "), result.attrs.get("metric")
    title = with_metric(quantity.capitalize(), result)
    title += f": {what}" if (what := measured(values)) else ""
    if "baseline" in getattr(result, "data_vars", ()) and metric != "kl" and result.sizes.get("model", 1) == 1:
        facts.append(f"{'mean ' * (result['baseline'].size > 1)}baseline {float(result['baseline'].mean()):.3g}")
    exists = _not_padding(values)
    if values.sizes.get("prompt", 1) > 1 and "prompt" not in (*listed(x), *listed(y)):
        counts = values.count("prompt").values
        most = int(counts.max(initial=0))
        facts.insert(0, f"mean of {'up to ' * bool((counts[counts > 0] < most).any())}{most} prompt{'s' * (most != 1)}")
        values, exists = _averaged(values), exists.any("prompt")
    facts += ["first-order estimates"] * (result.attrs.get("method") == "gradient")
    grid = arrange(values.to_dataset(name="effect"), exists, x, y)
    for axis, (name, most) in enumerate(_MOST_SEEN.items()):
        held = ~np.isnan(grid.values(grid.data["effect"])).all(1 - axis)
        if held.size > most and held.mean() < 0.5:
            grid = grid._replace(**{name: getattr(grid, name).take(np.flatnonzero(held))})
            facts.append(f"{held.size - held.sum():,} empty {name} left out")
    chosen = [name for name in grid.data.coords if name not in _UNSAID]
    subtitle = ", ".join([*model_of(grid.data, result.attrs), *describe(grid.data, ["site", *chosen]), *facts])
    return Effects(grid, grid.values(grid.data["effect"]), quantity, title, subtitle)


def with_metric(quantity: str, result: xr.Dataset | xr.DataArray) -> str:
    metric = str(result.attrs.get("metric", "")).replace("_", " ")
    return quantity + {"": "", "kl": " as KL divergence"}.get(metric, f" on the {metric}")


def _not_padding(values: xr.DataArray) -> xr.DataArray:
    """Cells that a sweep skipped count, so that its grid lines up with the full one."""
    held = values.notnull()
    if values.sizes.get("model", 1) > 1 or not held.any():  # a join pads the smaller models
        return held
    exists = xr.ones_like(held)
    for name in (name for name in TOKEN_COORDS.values() if name in values.coords):
        exists &= values[name].variable.fillna("") != ""
    return exists | held


def _strongest(effects: Effects) -> Effects:
    """A browser drops cells that are thinner than a pixel, whatever their values."""
    for axis, (name, most) in enumerate(_MOST_SEEN.items()):
        if (count := effects.z.shape[axis]) > most:
            strength = np.nan_to_num(np.abs(effects.z), nan=-1).max(1 - axis)
            best = np.sort(np.argsort(-strength, kind="stable")[:_STRONGEST])
            effects = effects._replace(
                grid=effects.grid._replace(**{name: getattr(effects.grid, name).take(best)}),
                z=effects.z.take(best, axis),
                subtitle=f"the {_STRONGEST} strongest of {count:,} {name}, {effects.subtitle}".removesuffix(", "),
            )
    return effects


def _averaged(values: xr.DataArray) -> xr.DataArray:
    """A position keeps its token if all the prompts that reach it agree."""
    mean = values.mean("prompt")
    for name in (name for name in TOKEN_COORDS.values() if name in values.coords and "prompt" in values[name].dims):
        tokens = values[name].variable.fillna("").transpose(..., "prompt")
        distinct = [set(each) - {""} for each in tokens.values.reshape(-1, values.sizes["prompt"])]
        agreed = np.array([each.pop() if len(each) == 1 else "" for each in distinct], dtype=object)
        mean = mean.assign_coords({name: (tokens.dims[:-1], agreed.reshape(tokens.shape[:-1]))})
    return mean


def _line(effects: Effects) -> Spec:
    grid, z, quantity, title, subtitle = effects
    side = grid.columns if grid.columns.dims else grid.rows
    (dim,), values, hover = side.dims, z.ravel(), places(grid).ravel()
    labels = grid.data[dim].values[side.kept]
    is_list = members(grid.data, dim) is not None
    if not is_list and labels.dtype.kind in "fiu" and dim not in ("position", "key_position"):  # drawn to scale
        order = np.argsort(labels)
        labels, values, hover = labels[order], values[order], hover[order]
        across = style.index_axis(side.title, labels) if labels.dtype.kind != "f" else style.axis(side.title)
    else:
        labels, across = style.categories(side.labels), style.axis(side.title, type="category")
    line = style.line(quantity, labels, values, 0)
    if is_list:  # nothing lies between two heads
        line = {"type": "bar", "x": labels, "y": values, "marker": {"color": signed_colours(values)}}
    line |= {"hovertext": hover, "hovertemplate": "%{hovertext}<br>%{y:.4~g}<extra></extra>"}
    up = style.axis(quantity, zeroline=True, zerolinecolor="#888", rangemode="tozero")
    return {"data": [line], "layout": style.layout(title, subtitle, height=420, xaxis=across, yaxis=up)}
