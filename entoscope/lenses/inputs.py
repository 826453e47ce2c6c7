"""Checks on the arrays that lenses are given."""

from typing import Any

import numpy as np
import torch
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.experts import sizes_of
from entoscope.cache.origins import mixed_sites, with_true_labels
from entoscope.kernels.devices import as_array
from entoscope.lenses.engine.routes import Route
from entoscope.lenses.summing import AXES, Groups, Summing, SumOver, choose_summing, label
from entoscope.sites import SITES, Site, find_site, require_readable
from entoscope.store.format import same_model
from entoscope.translators.lookup import Translators, translators_for_site


def site_of(x: Any, cache: xr.DataTree, *, tuned: bool = False) -> Site:
    """The site that `x` came from, which must be in this cache's model."""
    _require_array(x)
    coords = with_true_labels(x).coords.variables
    labels = {name: set(coords[name].values.flat) if name in coords else () for name in ("site", "model")}
    for name, values in labels.items():
        if len(values) != 1:
            raise ValueError(
                f"This array has no single {name!r} label, so a lens cannot tell what it holds. Pass the result of "
                "activations or weights; or take each part through to_residual before combining them, and use readout."
            )
    if not same_model(next(iter(labels["model"])), cache.attrs["fingerprint"]):
        raise ValueError(
            f"This array comes from another model than this cache's ({cache.attrs['model']!r}). Pass its own cache, "
            "or use readout to read it through this model on purpose."
        )
    site = find_site(*labels["site"])
    mixed = mixed_sites(x)
    if len({(source.through, source.tuned, source.state_offset) if tuned else source.through for source in mixed}) > 1:
        raise ValueError(
            f"This array mixes {', '.join(source.name for source in mixed)}, which are not read alike, so its label "
            f"{site.name!r} would mislead. Take each through to_residual (and translate), add those, and use readout."
        )
    return site


def _require_array(x: Any) -> None:
    if not isinstance(x, xr.DataArray):
        raise ValueError(f"A lens reads a DataArray, not a {type(x).__name__}. Get one from activations or weights.")
    if not x.size:
        raise ValueError(f"This array is empty: its sizes are {dict(x.sizes)}. Check the selection that made it.")
    if x.dtype.kind not in "fiu":
        raise ValueError(f"This array holds {x.dtype} values. A lens reads real numbers.")


def checked_activations(
    x: xr.DataArray, cache: xr.DataTree, site: Site, sum_over: SumOver, groups: Groups
) -> tuple[xr.DataArray, Summing]:
    """`x` and how to sum it. Whole vectors of the stream, which need no weights, come back over `d_model`."""
    if "d_model" in x.dims:
        raise ValueError(
            "This array is over d_model, so it holds weights or finished vectors, not activations. Read it with "
            "parameter_lens or readout."
        )
    x, sizes = with_true_labels(x), {"neuron": cache.attrs["d_model"]}
    if site.through:
        node = layout.site_node(cache, "weights", site.through)
        selectors.locate("layer", label(x, "layer").values, node.variables["layer"].values)
        sizes = {"neuron": node.sizes["neuron"], "head": cache.attrs["n_heads"]}
        _require_query_heads(x, cache, site)
    for axis in AXES:
        if axis in site.axes:
            selectors.locate(axis, label(x, axis).values, np.arange(sizes[axis]), "This model")
        elif axis in x.dims:
            raise ValueError(f"Site {site.name!r} has no {axis} axis, but this array does. Rename that dimension.")
    summing = choose_summing(x, sum_over, groups, sizes, whole_by_default=True)
    is_summed = "neuron" in summing.parts and not groups and not site.through
    if is_summed and np.array_equal(label(x, "neuron").values, np.arange(sizes["neuron"])):
        return x.drop_vars("neuron").rename(neuron="d_model"), Summing({}, {})
    return x, summing


def _require_query_heads(x: xr.DataArray, cache: xr.DataTree, site: Site) -> None:
    if site.shared_heads and not ("per_query_head" in x.coords and x["per_query_head"].all()):
        for kind in ("weights", "activations"):
            if site.name in layout.recorded(cache, kind):
                require_ungrouped(site, layout.held_units(cache[kind][site.name], "head")[1], cache.attrs["n_heads"])


def require_ungrouped(site: Site, heads: int, query_heads: int) -> None:
    if heads != query_heads:
        raise ValueError(
            f"This model has grouped-query attention: {site.name!r} has {heads} heads, and the weights that would read "
            f"it have {query_heads}. Pass per_query_head=True to activations, which repeats each for its query heads."
        )


def checked_vectors(
    vectors: Any, cache: xr.DataTree, sum_over: SumOver = None, groups: Groups = None
) -> tuple[xr.DataArray, Summing]:
    """Any vectors of the model's width, as a DataArray over `d_model`, and how to sum them."""
    width = cache.attrs["d_model"]
    vectors = as_array(vectors) if isinstance(vectors, torch.Tensor) else vectors
    if isinstance(vectors, np.ndarray) and vectors.ndim:
        vectors = xr.DataArray(vectors, dims=[*(f"dim_{i}" for i in range(vectors.ndim - 1)), "d_model"])
    _require_array(vectors)
    vectors = with_true_labels(vectors)
    if "d_model" not in vectors.dims and _is_stream(vectors):
        vectors = vectors.drop_vars("d_model", errors="ignore").rename(neuron="d_model")
    if vectors.sizes.get("d_model") != width:
        raise ValueError(
            f"These vectors have the sizes {dict(vectors.sizes)}, and need a 'd_model' dimension of {width}. "
            "Rename that dimension, or pass activations through to_residual first."
        )
    if "neuron" in vectors.dims and len(mixed := mixed_sites(vectors)) > 1 and any(s.space == "stream" for s in mixed):
        raise ValueError(
            f"This array mixes {', '.join(site.name for site in mixed)} over both neuron and d_model, as when "
            "activations are added to finished vectors. Take each part through to_residual first."
        )
    if "d_model" in vectors.coords:
        order = selectors.locate("d_model", np.arange(width), vectors["d_model"].values, "This array")
        vectors = vectors.drop_vars("d_model").isel({} if (np.diff(order) == 1).all() else {"d_model": order})
    sizes = {"head": cache.attrs["n_heads"]}
    name = vectors["site"].values.flat[0] if "site" in vectors.coords else ""
    if name in SITES and (own := sizes_of(cache, SITES[name], vectors)):
        sizes = own | sizes if "per_query_head" in vectors.coords else own
    return vectors, choose_summing(vectors, sum_over, groups, sizes, whole_by_default=False)


def checked_weights(
    w: xr.DataArray, cache: xr.DataTree, sum_over: SumOver = None, groups: Groups = None
) -> tuple[xr.DataArray, Summing]:
    require_readable(site_of(w, cache), "parameter_lens")
    if "d_model" not in w.dims:
        raise ValueError(f"This array is over {w.dims}, so it holds activations. Pass the result of weights.")
    return checked_vectors(w, cache, sum_over, groups)


def _is_stream(x: xr.DataArray) -> bool:
    """A sum of sites may have lost its label, or show only the last one's."""
    sites = [*mixed_sites(x), *(map(find_site, x["site"].values.flat) if "site" in x.coords else ())]
    return "neuron" in x.dims and bool(sites) and all(site.space == "stream" for site in sites)


def translated_route(x: xr.DataArray, cache: xr.DataTree, site: Site, translators: Translators) -> Route:
    layers = label(x, "layer").values if site.layered else None
    return Route(site.name, translators=translators_for_site(translators, cache, layers, site))
