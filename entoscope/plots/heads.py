"""Attribution by head, and attention patterns."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import arrange, describe
from entoscope.plots.heatmap import BLUES, heatmap, numbers, places

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def plot_attribution(result: xr.Dataset) -> "Figure":
    """What each head adds to the logit, in the result of `attribute`: the mean over its prompts and positions."""
    if not isinstance(result, xr.Dataset) or not {"attention", "total"} <= set(result):
        raise ValueError(f"This {type(result).__name__} is not an attribution. Pass the result of attribute.")
    rows, mean = int(result["total"].count()), result.mean(result["total"].dims)
    shares = mean["attention"].expand_dims([dim for dim in ("layer", "head") if dim not in mean["attention"].dims])
    grid = arrange(shares.to_dataset(), shares.notnull(), "head", "layer")
    z = grid.values(shares)
    limit = float(np.nanmax(np.abs(z))) or 1.0
    labels = np.where(np.abs(z) >= limit / 20, numbers(z, ".2f"), "")
    tokens = {name: set(result[name].values.flat) - {""} for name in ("target", "versus") if name in result.coords}
    what = " − ".join(style.show_spaces(*each) if len(each) == 1 else name for name, each in tokens.items())
    title = f"Attribution of the logit: {what or 'target'}" + (f", mean of {rows}" if rows > 1 else "")
    parts = (
        f"{name} {float(mean[name].sum()):.2f}" for name in ("attention", "mlp", "embedding", "bias") if name in mean
    )
    colours = {"colorscale": "RdBu", "zmin": -limit, "zmax": limit, "zmid": 0}
    colours["colorbar"] = {"title": {"text": "logit added", "side": "right"}}
    subtitle = f"total {float(mean['total']):.2f}: {', '.join(parts)}"
    return style.figure(
        heatmap(grid, title, z, places(grid) + "<br>" + numbers(z, ".4g"), labels, colours, subtitle=subtitle)
    )


def plot_attention(pattern: xr.DataArray) -> "Figure":
    """One head's `attn.pattern` for one prompt, or a `causal_mask`: a row for each query, a column for each key."""
    if not isinstance(pattern, xr.DataArray) or "key_position" not in pattern.dims:
        raise ValueError("plot_attention takes an array over key_position. Pass activations(cache, 'attn.pattern').")
    if pattern.sizes.get("prompt", 1) > 1:
        raise ValueError(f"This pattern has {pattern.sizes['prompt']} prompts. Select one, as in .sel(prompt=0).")
    is_mask, values = pattern.dtype == bool, pattern.astype(float).rename("attention").compute()
    grid = arrange(values.to_dataset(), values.notnull(), "key_position", None)
    z = grid.values(grid.data["attention"])
    shown = np.where(z > 0, "may attend", "masked") if is_mask else numbers(z)
    labels = None if is_mask else np.where(z >= 0.05, numbers(z, ".2f"), "")
    colours = {"colorscale": BLUES, "zmin": 0, "zmax": 1, "showscale": not is_mask}
    colours["colorbar"] = {"title": {"text": "attention", "side": "right"}}
    facts = ", ".join(describe(grid.data, ["layer", "head", "position"]))
    title = "Attention mask: dark where a position may attend" if is_mask else f"Attention: {facts}".rstrip(": ")
    return style.figure(
        heatmap(grid, title, z, places(grid) + "<br>" + shown.astype(object), labels, colours, down=True)
    )
