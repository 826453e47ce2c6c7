"""Which node holds the weights that are asked for. Dense layers, routed experts and shared ones differ in shape."""

from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.selectors import Selector
from entoscope.errors import argument, summarise
from entoscope.sites import NEURON_SITES, SHARED, Site, expert_rows


def weights_node(cache: xr.DataTree, site: Site, layer: Selector, expert: Selector | str) -> Any:
    if site not in NEURON_SITES:
        return layout.site_node(cache, "weights", site.name)
    dense, routed, shared = site.name, *(row.name for row in expert_rows(site))
    held = {name: node["layer"].values for name, node in _nodes(cache).items() if name in (dense, routed, shared)}
    is_mixed = isinstance(expert, list | tuple) and SHARED in map(str, expert)
    if is_mixed or (isinstance(expert, str) and expert != SHARED):
        raise ValueError(f"expert={expert!r} is not a selection. Give an int, a list of ints, or {SHARED!r} alone.")
    if routed not in held and expert is not None:
        raise ValueError(
            f"This cache has no weights of experts for {site.name!r}. Leave {argument('expert')} out, or if the model "
            "has experts, record it with no prompts."
        )
    if isinstance(expert, str) and shared not in held:
        raise ValueError(f"This cache's layers have no shared expert. Give {argument('expert')} a number, or none.")
    name = dense if routed not in held else shared if isinstance(expert, str) else routed
    if dense in held and routed in held:
        default = held[name] if expert is not None else np.concatenate([held[dense], held[routed]])
        wanted = default if layer is None else selectors.resolve("layer", layer, cache.attrs["n_layers"])
        if expert is None and not np.isin(wanted, held[routed]).any():
            name = dense
        elif np.isin(wanted, held[dense]).any():
            raise ValueError(
                f"{site.name!r} has experts in layer {summarise(held[routed])} and none in layer "
                f"{summarise(held[dense])}, so their weights cannot be in one array. Select one kind with "
                f"{argument('layer')}, and give {argument('expert')} only for the first."
            )
    return layout.site_node(cache, "weights", name)


def sizes_of(cache: xr.DataTree, site: Site, w: xr.DataArray) -> dict[str, int] | None:
    """The model's own sizes for weights with these labels, if the cache has them."""
    name = site.name
    if "expert" in w.coords and site in NEURON_SITES:
        name = expert_rows(site)[SHARED in w["expert"].values.ravel().tolist()].name
    node = _nodes(cache).get(name)
    return None if node is None else {str(dim): size for dim, size in node.sizes.items()}


def _nodes(cache: xr.DataTree) -> dict[str, Any]:
    return {name: cache.children["weights"].children[name] for name in layout.recorded(cache, "weights")}
