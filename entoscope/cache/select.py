"""Labelled arrays out of a cache."""

from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout, ownership, selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.origins import marked, site_attrs
from entoscope.cache.selectors import Position, Selector
from entoscope.cache.views import PaddedView, PatternView
from entoscope.errors import argument, summarise
from entoscope.internals.of_xarray import text_variable
from entoscope.sites import Site, find_site, require_readable
from entoscope.store.reading import CacheHandle, chunk_like, plain
from entoscope.text.labels import data_array

_LOAD_UP_TO = 2**26  # bytes; a larger selection of a cache in memory stays a view, so that it is not held twice


def activations(
    cache: xr.DataTree,
    site: str,
    *,
    prompt: Selector = None,
    layer: Selector = None,
    position: Position = None,
    head: Selector = None,
    neuron: Selector = None,
    per_query_head: bool = False,
) -> xr.DataArray:
    """What the model computed at `site`, over `(prompt, [layer], position, [head], neuron)`.

    An int drops its dimension, a list or range keeps it, and None takes all that was recorded. A negative `position`
    counts from each prompt's own end, and a DataArray over `prompt` gives each prompt its own. Cells past the end of
    a shorter prompt hold NaN. `per_query_head` repeats each key or value head for the query heads that use it.
    """
    source, row = plain(cache), find_site(site)
    node, tokens = layout.site_node(source, "activations", row.name), Tokens.of(source)
    labels, picks = _select_axes(source, node, row, per_query_head, layer=layer, head=head, neuron=neuron)

    prompts = selectors.resolve("prompt", prompt, len(tokens.lengths))
    coords, positions, rows = select_rows(source, tokens, np.atleast_1d(prompts), position, pairs=row.space is None)

    handle = CacheHandle(source)
    ownership.remember(source)
    if row.space is None:
        lengths = tokens.lengths[coords["prompt"].values]
        view: PaddedView = PatternView(handle, row.name, rows, picks, positions, lengths)
        labels["key_position"] = np.arange(lengths.max())
    else:
        view = PaddedView(handle, row.name, rows, picks)
    coords["run"] = xr.Variable((), layout.scalar(source.attrs["run"]))
    if row.space is None and layout.has_token_ids(source):
        keys = _token_coords(source, tokens, coords["prompt"].values, labels["key_position"])[0]["input_str_token"]
        coords["key_str_token"] = xr.Variable(("prompt", "key_position"), keys.values)
    variable = view.variable() if "position" in coords["position"].dims else view.variable().isel(position=0)
    x = _labelled(variable, source, row, coords | labels, per_query_head)
    x = x if prompts.ndim else x.isel(prompt=0)
    return x.load() if not handle.is_stored and cache is source and x.nbytes <= _LOAD_UP_TO else chunk_like(x, cache)


def weights(
    cache: xr.DataTree,
    site: str,
    *,
    layer: Selector = None,
    head: Selector = None,
    neuron: Selector = None,
    per_query_head: bool = False,
) -> xr.DataArray:
    """The vectors that `site` reads or writes with, over `(layer, [head], neuron, d_model)`."""
    source, row = plain(cache), find_site(site)
    require_readable(row, "parameter_lens")
    node = layout.site_node(source, "weights", row.name)
    labels, picks = _select_axes(source, node, row, per_query_head, layer=layer, head=head, neuron=neuron)
    variable = node.variables["weight"].isel({dim: selectors.as_slice(indices) for dim, indices in picks.items()})
    return chunk_like(_labelled(variable, source, row, labels, per_query_head), cache)


def next_tokens(cache: xr.DataTree) -> xr.DataArray:
    """The token that really came next, over `(prompt, position)`; -1 at each prompt's end. Use it as `targets=`."""
    source = plain(cache)
    tokens = Tokens.of(source)
    if not layout.has_token_ids(source):
        raise ValueError("This cache does not know its tokens. Give cache_from_arrays tokens=.")
    coords, _ = _token_coords(source, tokens, np.arange(len(tokens.lengths)), range(tokens.lengths.max()))
    following = coords["input_token"].shift(position=-1, fill_value=-1)
    return data_array("next_token", following, coords)


def _select_axes(
    cache: xr.DataTree, node: Any, site: Site, per_query_head: bool, **chosen: Selector
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """For layer, head and neuron: the labels selected, and where they lie in `node`."""
    labels, picks = {}, {}
    for axis, selector in chosen.items():
        if axis not in node.sizes:
            if selector is not None:
                raise ValueError(f"Site {site.name!r} has no {axis} axis. Leave that selection out.")
        elif axis == "layer":
            held = node.variables["layer"].values
            labels[axis] = held if selector is None else selectors.resolve(axis, selector, cache.attrs["n_layers"])
            picks[axis] = selectors.locate(axis, labels[axis], held)
        else:
            size = cache.attrs["n_heads"] if axis == "head" and per_query_head else node.sizes[axis]
            labels[axis] = selectors.resolve(axis, selector, size)
            picks[axis] = labels[axis] // (size // node.sizes[axis])
    return labels, {axis: np.atleast_1d(places) for axis, places in picks.items()}


def _labelled(
    variable: xr.Variable, cache: xr.DataTree, site: Site, coords: dict[str, Any], per_query_head: bool
) -> xr.DataArray:
    """An axis that was selected by an int is dropped."""
    dropped = {axis: 0 for axis in ("layer", "head", "neuron") if axis in coords and not coords[axis].ndim}
    if per_query_head and site.shared_heads:
        coords = coords | {"per_query_head": np.array(True)}
    coords = coords | {"model": layout.scalar(cache.attrs["fingerprint"]), "site": layout.scalar(site.name)}
    return marked(data_array(site.name, variable.isel(dropped), coords).assign_attrs(site_attrs(site)))


def select_rows(
    cache: xr.DataTree, tokens: Tokens, prompts: np.ndarray, position: Position, *, pairs: bool = False
) -> tuple[dict[str, xr.Variable], np.ndarray, np.ndarray]:
    """The coordinates of a selection; and over `[prompt, position]`, its indices into each prompt and its rows."""
    coords, positions = _token_coords(cache, tokens, prompts, position)
    index = tokens.index(prompts[:, None], positions)
    if not tokens.kept[index[index >= 0]].all():
        kept = summarise(cache.attrs.get("positions") or cache.attrs["prompt_positions"])
        raise ValueError(
            f"Position {summarise(np.unique(coords['position'].values))} was not recorded for every prompt: this cache "
            f"has position {kept}. Select among those, or record again without {argument('position')}."
        )
    return coords, positions, np.where(index < 0, -1, tokens.offsets(pairs)[index])


def _token_coords(
    cache: xr.DataTree, tokens: Tokens, prompts: np.ndarray, position: Position
) -> tuple[dict[str, xr.Variable], np.ndarray]:
    """The coordinates of a selection, and its `[prompt, position]` indices into each prompt."""
    lengths = xr.Variable("prompt", tokens.lengths[prompts])
    check = selectors.absolute_positions if position is None else selectors.checked_positions
    if position is None and "prompt_positions" in cache.attrs:
        position = xr.DataArray(cache.attrs["prompt_positions"], {"prompt": np.arange(len(tokens.lengths))})
    elif position is None:
        position = cache.attrs.get("positions") or range(lengths.values.max())
    labels = selectors.position_labels(position, xr.DataArray(prompts, dims="prompt"), len(tokens.lengths))
    positions = check(labels, lengths)
    grid = positions.values.reshape(len(prompts), -1)
    index = tokens.index(prompts[:, None], grid).reshape(positions.shape)
    ids = np.where(index < 0, -1, tokens.ids[index]).astype(np.int64)
    coords = {
        "prompt": xr.Variable("prompt", prompts),
        "prompt_length": lengths,
        "position": labels,
    }
    if layout.has_token_ids(cache):
        coords["input_token"] = positions.copy(data=ids)
        coords["input_str_token"] = text_variable(positions.dims, layout.vocabulary_of(cache).labels(ids))
    if cache.attrs.get("generate"):
        coords["generated"] = positions.copy(data=(index >= 0) & tokens.generated[index])
        coords["given_length"] = xr.Variable("prompt", tokens.given_lengths[prompts])
        coords["generate"] = xr.Variable((), cache.attrs["generate"])
    return coords, grid
