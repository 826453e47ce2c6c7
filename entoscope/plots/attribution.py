"""What each head, MLP or neuron adds to a logit."""

from typing import TYPE_CHECKING

import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import PANELS, arrange, describe, measured, slices
from entoscope.plots.heatmap import diverging, signed_colours
from entoscope.plots.models import with_model_names
from entoscope.plots.style import Spec

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_NEURONS = 30


def plot_attribution(result: xr.Dataset, *, value: str = "attention") -> "Figure":
    """The result of `attribute`, averaged over its prompts and positions.

    `value="attention"` is a grid of heads by layer, as is an encoder-decoder's `"cross"`. `"mlp"` is a bar for each
    layer or, where the result has neurons, for the 30 that add or take away most. The subtitle gives each part's sum.
    Models and marks are not averaged: each is drawn, with its total.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has", ["embed", "attn.z", "mlp.out"])
        >>> figure = es.plot_attribution(es.attribute(cache, " Paris", versus=" Rome"))
        >>> figure.data[0].type, figure.data[0].z.shape  # a cell for each layer and head
        ('heatmap', (12, 12))
    """
    if not isinstance(result, xr.Dataset) or "total" not in result:
        raise ValueError(f"This {type(result).__name__} is not an attribution. Pass the result of attribute.")
    drawable = [name for name in ("attention", "cross", "mlp") if name in result]
    if value not in drawable:
        raise ValueError(f"There is no {value!r} to draw. Use {' or '.join(map(repr, drawable))}.")
    result = with_model_names(result)
    apart = [dim for dim in PANELS if result["total"].sizes.get(dim, 1) > 1]
    averaged = [dim for dim in result["total"].dims if dim not in apart]
    rows, mean = int(result["total"].count(averaged).max()), result.mean(averaged)
    what = measured(result)
    what += " − mean" if what and result.attrs.get("logit_of") == "target − mean" else ""
    title = f"Attribution of the logit: {what or result.attrs.get('logit_of', 'target')}"
    title += ", by cross-attention" * (value == "cross")
    title += f", mean of {rows} {'positions' if 'position' in result.dims else 'prompts'}" if rows > 1 else ""
    parts = [name for name in (*drawable, "embedding", "bias", "edits") if name in mean]
    if apart:
        totals = (f"{_panel_name(each, apart)} {float(each):.2f}" for each in slices(mean["total"], apart))
        subtitle = "total: " + ", ".join(totals)
    else:
        subtitle = f"total {float(mean['total']):.2f}: " + ", ".join(f"{n} {float(mean[n].sum()):.2f}" for n in parts)
    shares = mean[value] if "layer" in mean[value].dims else mean[value].expand_dims("layer")
    return style.figure((_bars if value == "mlp" else _heads)(shares, apart, title, subtitle))


def _panel_name(panel: xr.DataArray, apart: list[str]) -> str:
    return " ".join(describe(panel, apart, bare=apart))


def _heads(shares: xr.DataArray, apart: list[str], title: str, subtitle: str) -> Spec:
    shares = shares if "head" in shares.dims else shares.expand_dims("head")
    grid = arrange(shares.to_dataset(), shares.notnull(), [*apart, "head"], "layer")
    return diverging(grid, title, grid.values(shares), "logit added", subtitle)


def _bars(shares: xr.DataArray, apart: list[str], title: str, subtitle: str) -> Spec:
    dims = ["layer", "neuron"] if "neuron" in shares.dims else ["layer"]
    series = [(_panel_name(each, apart), each.transpose(*dims).to_series()) for each in slices(shares, apart)]
    if "neuron" in dims:
        strongest = abs(shares).max(apart).transpose(*dims).to_series().nlargest(_MOST_NEURONS).index
        order = series[0][1][strongest].sort_values().index
        names, axis = [f"L{layer} N{neuron}" for layer, neuron in order], "the strongest neurons"
    else:
        order = series[0][1].index
        names, axis = list(map(str, order)), "MLP of layer"
    bars = []
    for i, (name, each) in enumerate(series):
        values = each.loc[order].to_numpy()
        look = {
            "name": style.as_text(name),
            "marker": {"color": style.line_colour(i) if apart else signed_colours(values)},
        }
        bar = {"type": "bar", "orientation": "h", "x": values, "y": names}
        bars.append(bar | look | {"hovertemplate": "%{y}: %{x:.4g}<extra></extra>"})
    axes = {"xaxis": style.axis("logit added", zeroline=True), "yaxis": style.axis(axis, type="category", dtick=1)}
    return {"data": bars, "layout": style.layout(title, subtitle, height=190 + 18 * len(names), **axes)}
