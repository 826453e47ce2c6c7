"""What a recording keeps of each site."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.rows import lengths_of
from entoscope.errors import summarise
from entoscope.model.interface import Model
from entoscope.sites import NEURON_SITES, SITES, Site, expert_rows, find_site

Sites = str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None


class Kept(NamedTuple):
    site: Site
    layers: list[int]
    positions: dict[str, Any]  # as `position_attrs` gives them
    units: dict[str, np.ndarray]  # the experts, heads or neurons, where they are not all kept


def asked_sites(sites: Sites, *, has_prompts: bool) -> dict[Site, Mapping[str, Any]]:
    """Each site with its own selectors. None is named for a recording of all weights."""
    if sites is None:
        return {SITES["resid.post"]: {}} if has_prompts else {}
    names = [sites] if isinstance(sites, str) or not isinstance(sites, Iterable) else list(sites)
    asked = {find_site(name): sites[name] if isinstance(sites, Mapping) else {} for name in names}
    if not asked:
        raise ValueError("sites is empty. Name at least one site, such as 'resid.post'.")
    if isinstance(sites, Mapping) and len(asked) < len(sites):
        raise ValueError(f"sites names a site twice: {summarise(sites)}. Give each one selection.")
    for site, own in asked.items():
        axes = [axis for axis in site.places if axis != "key_position" and (has_prompts or axis == "layer")]
        if not has_prompts and not site.weight:
            raise ValueError(f"Site {site.name!r} names no weight, and there are no prompts to run. Give prompts.")
        if not isinstance(own, Mapping) or set(own) - set(axes):
            raise ValueError(
                f"sites gives {site.name!r} the selection {repr(own)[:60]}. Give a dict with any of {summarise(axes)}, "
                "or {} for all of it."
            )
    return asked


def chosen_layers(model: Model, site: Site, layer: selectors.Selector) -> list[int]:
    if layer is None:
        return model.layers_with(site)
    return np.unique(selectors.resolve("layer", layer, model.n_layers)).tolist()


def selection(model: Model, site: Site, own: Mapping[str, Any], n_prompts: int, **shared: Any) -> Kept:
    """`own` selectors take the place of the `shared` ones."""
    chosen = shared | dict(own)
    layers = chosen_layers(model, site, chosen["layer"])
    model.require(site, layers)
    sizes = dict(zip(site.axes, model.site_shape(site, layers), strict=False)) if own.keys() & site.axes else {}
    units = {axis: np.unique(selectors.resolve(axis, chosen.get(axis), size)) for axis, size in sizes.items()}
    units = {axis: held for axis, held in units.items() if len(held) < sizes[axis]}
    return Kept(site, layers, selectors.position_attrs(chosen["position"], n_prompts), units)


def weight_selections(model: Model, asked: Mapping[Site, Mapping[str, Any]], layer: selectors.Selector) -> list[Kept]:
    """For a recording with no prompts. If no site is `asked`, it keeps all weights that can be read."""
    if not asked:
        model.verify()
    kept = []
    for site in asked or [site for site in SITES.values() if site.weight]:
        for row, layers in _holders(model, site, asked.get(site, {}).get("layer", layer)).items():
            if asked and row is site:
                model.require(site, layers)
            if asked or model.has(row, layers):
                kept.append(Kept(row, layers, {}, {}))
    return kept


def _holders(model: Model, site: Site, layer: selectors.Selector) -> dict[Site, list[int]]:
    """The chosen layers, by the row that holds the site's weights there: its own, or those of experts."""
    chosen = selectors.resolve("layer", layer, model.n_layers)
    rows = expert_rows(site) if site in NEURON_SITES else ()
    found = {row: [i for i in model.only_layers_with(row) if i in chosen] for row in rows}
    mixtures = set().union(*found.values())
    if not mixtures:
        return {site: chosen_layers(model, site, layer)}
    own = model.only_layers_with(site) if layer is None else sorted(set(chosen.ravel().tolist()) - mixtures)
    return {row: layers for row, layers in ({site: own} | found).items() if layers}


def shared_positions(kept: Sequence[Kept]) -> dict[str, Any] | None:
    """None if the sites differ in theirs."""
    return kept[0].positions if all(each.positions == kept[0].positions for each in kept) else None


def kept_tokens(tokens: Tokens, positions: Mapping[str, Any]) -> np.ndarray:
    """Whether each token is at one of `positions`."""
    kept, prompts = np.full(len(tokens.ids), not positions), xr.Variable("prompt", np.arange(len(tokens.lengths)))
    if positions:
        labels = selectors.position_labels(selectors.kept_position(positions), xr.DataArray(prompts))
        found = selectors.checked_positions(labels, lengths_of(tokens, prompts)).values.reshape(prompts.size, -1)
        index = tokens.index(prompts.values[:, None], found)
        kept[index[index >= 0]] = True
    return kept
