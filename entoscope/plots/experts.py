"""Which experts each token took."""

import colorsys
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from entoscope.errors import summarise
from entoscope.plots import style
from entoscope.plots.arrange import Dims, arrange, title_of
from entoscope.plots.heatmap import heatmap, places
from entoscope.plots.style import LONGEST_LABEL, Spec

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_IN_HOVER, _MOST_TICKS = 32, 16


def plot_experts(router: xr.DataArray, *, x: Dims = None, y: Dims = None) -> "Figure":
    """A grid of the experts that each token took in each layer, heaviest first, with their weights in the hover.

    `router` is `activations(cache, "mlp.router")`. `x` and `y` are as in `plot_lens`.

    Example:
        >>> import transformers as hf
        >>> config = hf.MixtralConfig(hidden_size=64, intermediate_size=8, num_hidden_layers=2, vocab_size=32)
        >>> cache = es.record(hf.MixtralForCausalLM(config).eval(), [1, 2, 3], "mlp.router")
        >>> es.plot_experts(es.activations(cache, "mlp.router")).layout.title.subtitle.text
        'Heaviest first, among experts 0 to 7. Each layer has its own.'
    """
    if not isinstance(router, xr.DataArray) or not router.sizes.get("expert") or router.dtype.kind not in "fiu":
        raise ValueError(
            "plot_experts takes numbers over an expert dimension. Pass activations(cache, 'mlp.router'), and select "
            "any experts with a list."
        )
    if "d_model" in router.dims:
        raise ValueError("This array holds the experts' own vectors. Read it with parameter_lens, then plot_lens.")
    values = router.rename("weight").compute()
    grid = arrange(values.to_dataset(), values.notnull().any("expert"), x, y)
    hover = "<b>" + places(grid) + "</b>"
    weights = np.nan_to_num(grid.values(grid.data["weight"], "expert"), posinf=np.inf, neginf=-np.inf)
    names, order = list(map(str, router["expert"].values)), np.argsort(-np.abs(weights), kind="stable")
    counts, labels = np.count_nonzero(weights, axis=-1), np.full(hover.shape, "", dtype=object)
    for cell in np.ndindex(hover.shape):
        taken = order[cell][: counts[cell]]
        labels[cell] = _fitted([names[i] for i in taken[:LONGEST_LABEL]])
        lines = [f"expert {style.as_text(names[i])}: {weights[cell][i]:.3g}" for i in taken[:_MOST_IN_HOVER]]
        lines += [f"and {len(taken) - len(lines)} more"] * (len(taken) > len(lines))
        hover[cell] = "<br>".join([hover[cell], *lines])
    z, title = np.where(counts > 0, order[..., 0], np.nan), title_of(grid.data, {}, "experts")
    held = summarise(router["expert"].values)  # it may be a selection, which lacks a token's heaviest
    among = f"expert{'s' * (len(names) > 1)} {held}" if len(held) <= 30 else f"these {len(names)} experts"
    subtitle = f"Heaviest first, among {among}. Each layer has its own."
    return style.figure(heatmap(grid, title, z, hover, labels, _colours(names), subtitle=subtitle))


def _fitted(names: list[str]) -> str:
    """As many as a cell holds. A number that was cut short would name another expert."""
    whole = ",".join(names)
    return whole if len(whole) <= LONGEST_LABEL else whole[: LONGEST_LABEL - 1].rpartition(",")[0] + ",…"


def _colours(names: list[str]) -> Spec:
    """A pale band for each expert. Hues step by the golden ratio, since neighbours have nothing in common."""
    count, scale = len(names), []
    for i in range(count):
        shade = colorsys.hls_to_rgb((0.58 + 0.618 * i) % 1, 0.85 - 0.07 * (i % 3), 0.6)
        colour = "#" + bytes(round(255 * part) for part in shade).hex()
        scale += [[i / count, colour], [(i + 1) / count, colour]]
    ticks = range(0, count, -(-count // _MOST_TICKS))
    bar = {"tickvals": list(ticks), "ticktext": [style.as_text(names[i]) for i in ticks]}
    bar_title = {"title": {"text": "heaviest of these experts", "side": "right"}}
    return {"colorscale": scale, "zmin": -0.5, "zmax": count - 0.5, "colorbar": bar | bar_title}
