"""Attention patterns and masks."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from einops import rearrange

from entoscope.plots import style
from entoscope.plots.arrange import arrange, describe, slices, with_member_names
from entoscope.plots.heatmap import BLUES, heatmap, numbers, places, require_drawable
from entoscope.plots.models import with_model_names
from entoscope.plots.panels import panels

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def plot_attention(pattern: xr.DataArray) -> "Figure":
    """One prompt's pattern, or a `causal_mask`: a row for each query, a column for each key, a panel for each head.

    Example:
        >>> cache = es.record("gpt2", "Hello world", "attn.pattern", layer=4)
        >>> figure = es.plot_attention(es.activations(cache, "attn.pattern", layer=4, head=11))
        >>> figure.layout.title.text
        'Attention: layer 4, head 11'
    """
    if not isinstance(pattern, xr.DataArray) or "key_position" not in pattern.dims:
        raise ValueError("plot_attention takes an array over key_position. Pass activations(cache, 'attn.pattern').")
    if pattern.sizes.get("prompt", 1) > 1:
        raise ValueError(f"This pattern has {pattern.sizes['prompt']} prompts. Select one, as in .sel(prompt=0).")
    is_mask, values = pattern.dtype == bool, pattern.astype(float).rename("attention").compute()
    several = [str(dim) for dim, size in values.sizes.items() if size > 1 and dim != "key_position"]
    apart = [dim for dim in several if dim != "position"] if "position" in several else []
    grid = arrange(values.to_dataset(), values.notnull().any(apart), "key_position", None)
    z, names = grid.values(grid.data["attention"], *apart), []
    if apart:
        z = rearrange(z, "query key ... -> (...) query key")
        require_drawable(z.shape[0] * z.shape[1], z.shape[2])
        named, lists = with_member_names(with_model_names(values), apart)
        names = [", ".join(describe(each, apart, bare=lists)) for each in slices(named, apart)]
        held = np.flatnonzero(~np.isnan(z).all((1, 2)))
        z, names = z[held], [names[i] for i in held]
    shown = np.where(z > 0, "may attend", "masked") if is_mask else numbers(z)
    labels = None if is_mask else np.where(z >= 0.05, numbers(z, ".2f"), "")
    colours = {"colorscale": BLUES, "zmin": 0, "zmax": 1, "showscale": not is_mask}
    colours["colorbar"] = {"title": {"text": "attention", "side": "right"}}
    facts = ", ".join(describe(grid.data, ["layer", "head", "mark", "position"]))
    is_cross = describe(grid.data, ["site"]) == ["cross.pattern"]
    title = f"{'Cross-attention' if is_cross else 'Attention'}: {facts}".rstrip(": ")
    title = "Attention mask: dark where a position may attend" if is_mask else title
    hover = places(grid) + "<br>" + shown.astype(object)
    if apart:
        spec = panels(grid, title, names, z, hover, labels, colours)
    else:
        spec = heatmap(grid, title, z, hover, labels, colours, down=True)
    for name, axis in spec["layout"].items():
        if is_cross and name.startswith(("xaxis", "yaxis")) and axis["title"]["text"]:
            where = " in the decoder" if name[0] == "y" else " in the encoder's prompt"
            axis["title"]["text"] += "<br>" * bool(apart) + where
    return style.figure(spec)
