"""What each head, MLP or neuron adds to a logit."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import arrange, measured
from entoscope.plots.heatmap import diverging
from entoscope.plots.style import Spec

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_NEURONS = 30


def plot_attribution(result: xr.Dataset, *, value: str = "attention") -> "Figure":
    """The result of `attribute`, averaged over its prompts and positions.

    `value="attention"` is a grid of heads by layer. `"mlp"` is a bar for each layer or, where the result has neurons,
    for the 30 that add or take away most. The subtitle gives the sum of each part, with `edits` for an edited run.
    """
    if not isinstance(result, xr.Dataset) or "total" not in result:
        raise ValueError(f"This {type(result).__name__} is not an attribution. Pass the result of attribute.")
    if value not in ("attention", "mlp") or value not in result:
        raise ValueError(f"There is no {value!r} to draw. Use 'attention' or 'mlp'.")
    rows, mean = int(result["total"].count()), result.mean(result["total"].dims)
    what = measured(result)
    what += " − mean" if what and result.attrs.get("logit_of") == "target − mean" else ""
    title = f"Attribution of the logit: {what or result.attrs.get('logit_of', 'target')}"
    title += f", mean of {rows} {'positions' if 'position' in result.dims else 'prompts'}" if rows > 1 else ""
    parts = [name for name in ("attention", "mlp", "embedding", "bias", "edits") if name in mean]
    subtitle = f"total {float(mean['total']):.2f}: " + ", ".join(f"{n} {float(mean[n].sum()):.2f}" for n in parts)
    shares = mean[value] if "layer" in mean[value].dims else mean[value].expand_dims("layer")
    return style.figure((_heads if value == "attention" else _bars)(shares, title, subtitle))


def _heads(shares: xr.DataArray, title: str, subtitle: str) -> Spec:
    shares = shares if "head" in shares.dims else shares.expand_dims("head")
    grid = arrange(shares.to_dataset(), shares.notnull(), "head", "layer")
    return diverging(grid, title, grid.values(shares), "logit added", subtitle)


def _bars(shares: xr.DataArray, title: str, subtitle: str) -> Spec:
    if "neuron" in shares.dims:
        values = shares.transpose("layer", "neuron").to_series()
        values = values[values.abs().nlargest(_MOST_NEURONS).index].sort_values()
        names, axis = [f"L{layer} N{neuron}" for layer, neuron in values.index], "the strongest neurons"
    else:
        values = shares.to_series()
        names, axis = list(map(str, values.index)), "MLP of layer"
    colours = np.where(values < 0, "#b2182b", "#2166ac").tolist()
    bars = {"type": "bar", "orientation": "h", "x": values.to_numpy(), "y": names, "marker": {"color": colours}}
    axes = {"xaxis": style.axis("logit added", zeroline=True), "yaxis": style.axis(axis, type="category", dtick=1)}
    layout = style.layout(title, subtitle, height=190 + 18 * len(names), **axes)
    return {"data": [bars | {"hovertemplate": "%{y}: %{x:.4g}<extra></extra>"}], "layout": layout}
