"""Labelled arrays out of a cache."""

from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout, ownership, selectors
from entoscope.cache.experts import weights_node
from entoscope.cache.layout import Tokens
from entoscope.cache.origins import marked, site_attrs
from entoscope.cache.rows import select_rows
from entoscope.cache.selectors import Position, Selector
from entoscope.cache.views import PaddedView, PatternView
from entoscope.errors import argument, require_flag
from entoscope.sites import NEURON_SITES, SHARED, Site, find_site, require_readable
from entoscope.store.numbering import UNIT_AXES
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
    expert: Selector = None,
    per_query_head: bool = False,
    packed: bool = False,
) -> xr.DataArray:
    """What the model computed at `site`, over `(prompt, [layer], position, [head], neuron)`, or `expert` last.

    An int drops its dimension, a list or range keeps it, and None takes all that was recorded. A negative `position`
    counts from each prompt's own end, and a DataArray over `prompt` gives each prompt its own. Cells past the end of
    a shorter prompt hold NaN. `per_query_head` repeats each key or value head for the query heads that use it.

    A dict of positions gives a `mark` dimension with its keys as labels. `packed=True` gives one `row` dimension in
    place of `prompt` and `position`, with no padding.

    Example:
        >>> cache = es.record("gpt2", ["Hello world", "Hi"], "attn.z")
        >>> dict(es.activations(cache, "attn.z", layer=9, position=-1).sizes)
        {'prompt': 2, 'head': 12, 'neuron': 64}
    """
    units = {"layer": layer, "expert": expert, "head": head, "neuron": neuron}
    return _selected(cache, "activations", site, prompt, position, units, packed, per_query_head)


def gradients(
    cache: xr.DataTree,
    site: str,
    *,
    prompt: Selector = None,
    layer: Selector = None,
    position: Position = None,
    head: Selector = None,
    neuron: Selector = None,
    expert: Selector = None,
    packed: bool = False,
) -> xr.DataArray:
    """The gradient of each prompt's own metric at `site`, from `record(gradients_of=)`, labelled as activations are.

    The other arguments select as in `activations`.

    Example:
        >>> cache = es.record("gpt2", "France has", "attn.z", layer=11, gradients_of={"target": " Paris"})
        >>> dict(es.gradients(cache, "attn.z", layer=11, position=-1).sizes)
        {'prompt': 1, 'head': 12, 'neuron': 64}
    """
    units = {"layer": layer, "expert": expert, "head": head, "neuron": neuron}
    return _selected(cache, "gradients", site, prompt, position, units, packed, False)


def _selected(
    cache: xr.DataTree,
    kind: str,
    site: str,
    prompt: Selector,
    position: Position,
    units: dict[str, Selector],
    packed: bool,
    per_query_head: bool,
) -> xr.DataArray:
    source, row = plain(cache), find_site(site)
    node, tokens = layout.site_node(source, kind, row.name), Tokens.of(source, row.name)
    labels, picks = _select_axes(source, node, row, per_query_head, **units)
    if require_flag("packed", packed) and row.is_pattern:
        raise ValueError(f"The keys of {row.name!r} differ from row to row, so it cannot be packed. Leave packed out.")

    prompts, kept = selectors.resolve("prompt", prompt, len(tokens.lengths)), layout.position_attrs(source, node)
    position = selectors.kept_position(kept) if position is None else position
    chosen = select_rows(source, tokens, np.atleast_1d(prompts), position, packed=packed)
    if kind == "gradients" and source.attrs["generate"]:
        selectors.require_from_start(chosen.coords["position"].values)
    coords, along = chosen.coords, [dim for dim in chosen.positions.dims if dim != "prompt"]
    rows = chosen.recorded(tokens, kept, row).reshape(1 if packed else prompts.size, -1)

    handle = CacheHandle(source)
    ownership.remember(source)
    if row.is_pattern:
        lengths = tokens.keys_of(row).lengths[coords["prompt"].values]
        counts = np.where(rows < 0, 0, tokens.key_counts(row)[chosen.places.reshape(rows.shape)])
        view: PaddedView = PatternView(handle, f"{kind}/{row.name}", rows, picks, counts, lengths)
        labels["key_position"] = np.arange(lengths.max())
        coords |= {"source_length": xr.Variable("prompt", lengths)} if row.keys(tokens.kind) == "source" else {}
    else:
        view = PaddedView(handle, f"{kind}/{row.name}", rows, picks)
    coords["run"] = layout.scalar(source.attrs["run"])
    if row.is_pattern and layout.has_token_ids(source):
        keys = select_rows(source, tokens.keys_of(row), coords["prompt"].values, None).coords["input_str_token"]
        coords["key_str_token"] = xr.Variable(("prompt", "key_position"), keys.values, keys.attrs)
    variable = view.variable().isel(({"prompt": 0} if packed else {}) | ({} if along else {"position": 0}))
    variable.dims = [along[0] if dim == "position" else dim for dim in variable.dims]
    x = _labelled(variable, source, row, coords | labels, per_query_head)
    x = x if prompts.ndim or packed else x.isel(prompt=0)
    return x.load() if not handle.is_stored and cache is source and x.nbytes <= _LOAD_UP_TO else chunk_like(x, cache)


def weights(
    cache: xr.DataTree,
    site: str,
    *,
    layer: Selector = None,
    head: Selector = None,
    neuron: Selector = None,
    expert: Selector | str = None,
    per_query_head: bool = False,
) -> xr.DataArray:
    """The vectors that `site` reads or writes with, over `(layer, [expert or head], neuron, d_model)`.

    In a mixture of experts, the routed ones are numbered as in `mlp.router`. `expert="shared"` gives the one that
    every token goes through, which has a width of its own. The other arguments select as in `activations`.

    Example:
        >>> cache = es.record("gpt2", sites="attn.z", layer=9)
        >>> dict(es.weights(cache, "attn.z", layer=9).sizes)
        {'head': 12, 'neuron': 64, 'd_model': 768}
    """
    source, row = plain(cache), find_site(site)
    require_readable(row, "parameter_lens")
    node, units = weights_node(source, row, layer, expert), {"layer": layer, "head": head, "neuron": neuron}
    is_shared = isinstance(expert, str) and row in NEURON_SITES
    labels, picks = _select_axes(source, node, row, per_query_head, expert=None if is_shared else expert, **units)
    variable = node.variables["weight"].isel({dim: selectors.as_slice(indices) for dim, indices in picks.items()})
    shared = {"expert": layout.scalar(SHARED)} if is_shared else {}
    return chunk_like(_labelled(variable, source, row, labels | shared, per_query_head), cache)


def next_tokens(cache: xr.DataTree, *, packed: bool = False) -> xr.DataArray:
    """The token that really came next, over `(prompt, position)`; -1 at each prompt's end. Use it as `targets=`.

    `packed` is as in `activations`.

    Example:
        >>> cache = es.record("gpt2", "Hello world", layer=0)
        >>> es.next_tokens(cache).values.tolist()  # after the BOS token, "Hello" and " world"
        [[15496, 995, -1]]
    """
    source = plain(cache)
    return _following(source, Tokens.of(source), None, packed).rename("next_token")


def answer_tokens(cache: xr.DataTree, *, packed: bool = False) -> xr.DataArray:
    """`next_tokens` where the next token is part of the answer that was recorded, and -1 elsewhere.

    `packed` is as in `activations`.

    Example:
        >>> cache = es.record("gpt2", "France has", answers=" Paris", layer=0)
        >>> es.answer_tokens(cache).values.tolist()  # " has" is followed by " Paris"
        [[-1, -1, 6342, -1]]
    """
    source = plain(cache)
    tokens = Tokens.of(source)
    if tokens.answer is None and tokens.kind != "masked":  # which has a reason of its own
        raise ValueError("This cache has no answers. Record it with answers=, or use next_tokens.")
    if tokens.answer is not None and not tokens.kept[np.roll(tokens.answer, -1)].all():
        raise ValueError(
            "This cache lacks some positions that predict an answer's tokens, so a sum over them would score only part "
            f"of it. Record it without {argument('position')}, or use next_tokens for the positions that it has."
        )
    return _following(source, tokens, tokens.answer, packed).rename("answer_token")


def _following(cache: xr.DataTree, tokens: Tokens, wanted: np.ndarray | None, packed: bool) -> xr.DataArray:
    if tokens.kind == "masked":
        raise ValueError("A masked model guesses the token at each position, not the next. Give targets= by name.")
    if not layout.has_token_ids(cache):
        raise ValueError("This cache does not know its tokens. Give cache_from_arrays tokens=.")
    following = np.roll(tokens.ids if wanted is None else np.where(wanted, tokens.ids, -1), -1).astype(np.int64)
    following[tokens.starts[1:] - 1] = -1
    rows = select_rows(cache, tokens, np.arange(len(tokens.lengths)), None, packed=require_flag("packed", packed))
    return data_array("token", xr.Variable(rows.positions.dims, following[rows.places]), rows.coords)


def _select_axes(
    cache: xr.DataTree, node: Any, site: Site, per_query_head: bool, **chosen: Any
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """For each axis: the labels selected, and where they lie in `node`."""
    along = [dim for each in chosen.values() if isinstance(each, xr.DataArray) for dim in each.dims]
    if shared := [dim for dim in along if along.count(dim) > 1]:
        raise ValueError(
            f"Two selections are DataArrays over {shared[0]!r}, which pairs them, and here they would give every "
            "combination. Select afterwards, as in .sel(layer=layers, head=heads); or give lists."
        )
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
            held, whole = layout.held_units(node, axis)
            group = cache.attrs["n_heads"] // whole if axis == "head" and per_query_head else 1
            everything = (held[:, None] * group + np.arange(group)).ravel()
            labels[axis] = everything if selector is None else selectors.resolve(axis, selector, whole * group)
            picks[axis] = labels[axis] // group
            picks[axis] = picks[axis] if len(held) == whole else selectors.locate(axis, picks[axis], held)
    return labels, {axis: np.atleast_1d(places) for axis, places in picks.items()}


def _labelled(
    variable: xr.Variable, cache: xr.DataTree, site: Site, coords: dict[str, Any], per_query_head: bool
) -> xr.DataArray:
    """An axis that was selected by an int is dropped."""
    dropped = {axis: 0 for axis in ("layer", *UNIT_AXES) if axis in variable.dims and not coords[axis].ndim}
    if per_query_head and site.shared_heads:
        coords = coords | {"per_query_head": np.array(True)}
    coords = coords | {"model": layout.scalar(cache.attrs["fingerprint"]), "site": layout.scalar(site.name)}
    return marked(data_array(site.name, variable.isel(dropped), coords).assign_attrs(site_attrs(site)))
