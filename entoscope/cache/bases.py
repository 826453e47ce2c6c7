"""The bases that a cache holds."""

import xarray as xr

from entoscope.cache import layout
from entoscope.kernels.basis import Basis, Numbers, build_basis
from entoscope.kernels.devices import Device
from entoscope.sites import Site


def basis_of(cache: xr.DataTree, site: Site, layer: int, device: Device = None) -> Basis:
    """What `site` is read through. For a query or key, that is the other side of its head, at the attention scale."""
    node = layout.site_node(cache, "weights", str(site.through))
    weight = layout.layer_slice(node, "weight", layer)
    if site.space == "match":
        return build_basis(weight, float(layout.layer_slice(node, "attention_scale", layer)), None, device)
    return build_basis(weight, cache.attrs["residual_multiplier"], sublayer_numbers(cache, site, layer), device)


def sublayer_numbers(cache: xr.DataTree, site: Site, layer: int) -> Numbers | None:
    """The output bias and post-norm of the sublayer that `site` is in, if they were kept."""
    if site.sublayer not in layout.recorded(cache, "sublayers"):
        return None
    node = cache.children["sublayers"].children[str(site.sublayer)]
    place = node.variables["layer"].values.tolist().index(layer)
    return {str(name): layout.array(node, str(name))[place] for name in node.variables if name != "layer"}, node.attrs
