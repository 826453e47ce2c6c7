"""Attention patterns and masks."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from entoscope.plots import style
from entoscope.plots.arrange import arrange, describe
from entoscope.plots.heatmap import BLUES, heatmap, numbers, places

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def plot_attention(pattern: xr.DataArray) -> "Figure":
    """One head's pattern for one prompt, or a `causal_mask`: a row for each query, a column for each key.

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
    grid = arrange(values.to_dataset(), values.notnull(), "key_position", None)
    z = grid.values(grid.data["attention"])
    shown = np.where(z > 0, "may attend", "masked") if is_mask else numbers(z)
    labels = None if is_mask else np.where(z >= 0.05, numbers(z, ".2f"), "")
    colours = {"colorscale": BLUES, "zmin": 0, "zmax": 1, "showscale": not is_mask}
    colours["colorbar"] = {"title": {"text": "attention", "side": "right"}}
    facts = ", ".join(describe(grid.data, ["layer", "head", "mark", "position"]))
    is_cross = describe(grid.data, ["site"]) == ["cross.pattern"]
    title = f"{'Cross-attention' if is_cross else 'Attention'}: {facts}".rstrip(": ")
    title = "Attention mask: dark where a position may attend" if is_mask else title
    spec = heatmap(grid, title, z, places(grid) + "<br>" + shown.astype(object), labels, colours, down=True)
    if is_cross:
        spec["layout"]["xaxis"]["title"]["text"] += " in the encoder's prompt"
        spec["layout"]["yaxis"]["title"]["text"] += " in the decoder" * bool(grid.rows.dims)
    return style.figure(spec)
