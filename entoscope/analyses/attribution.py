"""Direct logit attribution: how much each part of the model adds to a token's logit."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from einops import rearrange, reduce
from torch import Tensor

from entoscope.cache import layout, selectors
from entoscope.cache.bases import basis_of
from entoscope.cache.layout import Tokens
from entoscope.cache.rows import select_rows
from entoscope.cache.selectors import Position
from entoscope.cache.views import read_rows
from entoscope.errors import summarise
from entoscope.kernels.attribution import dot, neuron_shares, through_norm
from entoscope.kernels.devices import plain_arithmetic, to_tensor
from entoscope.kernels.heads import has_head
from entoscope.kernels.norms import build_norm
from entoscope.kernels.readout import mean_token
from entoscope.lenses.matching import ROW_DIMS
from entoscope.lenses.targets import Targets, in_prompt_order, is_per_row, row_sets, row_tokens
from entoscope.memory import require_memory
from entoscope.sites import SITES, Site
from entoscope.store.reading import plain
from entoscope.text.labels import data_array

_ROWS = 2048  # at a time
_INSTEAD = "Measure what a part does with patch."


def attribute(
    cache: xr.DataTree,
    target: Targets,
    versus: Targets = None,
    *,
    position: Position = -1,
    neurons: bool = False,
    centre: bool = True,
) -> xr.Dataset:
    """Split `total`, the logit of `target` less that of `versus`, among the parts of the model that add up to it.

    With no `versus`, the logit is measured from the vocabulary's mean logit, since a shift that all logits share
    changes no probability. `centre=False` gives the logit itself. A difference is the same either way.

    The parts are `embedding` (with any position embedding), `attention` by layer and head, `mlp` by layer and, with
    `neurons`, by neuron, and `bias`. The scales of the final norm and any post-norms are held fixed, and `total` is
    taken before any soft cap. `target` and `versus` are one token, or a list or DataArray with one for each prompt.
    A list of lists, or `word_starts`, is a set for each prompt, whose mean logit is split.

    An encoder-decoder has the further part `cross`, by layer and head. A run with edits or your own hooks has `edits`:
    what they put into the stream past the heads and MLPs as recorded.

    The cache needs every layer of `embed`, `attn.z`, any `cross.z`, and `mlp.out`, or `mlp.post` for neurons.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has", ["embed", "attn.z", "mlp.out"])
        >>> parts = es.attribute(cache, " Paris", versus=" Rome")
        >>> parts.attention.sel(layer=9).idxmax("head").item(), round(parts.total.item())  # the top head; the sum
        (8.0, 5)
    """
    if not isinstance(centre, bool | np.bool_):
        raise ValueError(f"centre={centre!r} is not True or False. To measure from another token, give versus=.")
    cache = plain(cache)
    _require_linear(cache)
    tokens = Tokens.of(cache)
    sites = _sites_of_parts(cache, tokens, neurons)
    layout.final_states(cache, "attribute")
    position = selectors.kept_position(cache.attrs) if position is None else position
    chosen_rows = select_rows(cache, tokens, np.arange(len(tokens.lengths)), position)
    coords, dims = chosen_rows.coords, chosen_rows.positions.dims
    cells = data_array("row", xr.Variable(dims, chosen_rows.recorded(tokens, cache.attrs)), coords)
    named = {"target": target} | ({} if versus is None else {"versus": versus})
    found = {name: _members_for_each(given, cells, cache, name) for name, given in named.items()}
    ids = {name: choice for name, (choice, _) in found.items()}
    wanted = np.flatnonzero(np.all([each.values >= 0 for each in (cells.variable, *ids.values())], axis=0))
    if not len(wanted):
        raise ValueError("No row has a target: each is -1, or lies past its prompt's end. Choose another position.")

    mean = mean_token(layout.readout_arrays(cache)) if centre and versus is None else None
    results: dict[str, np.ndarray] = {}
    for start in range(0, len(wanted), _ROWS):
        part = wanted[start : start + _ROWS]
        chosen = [members[choice.values.ravel()[part]] for choice, members in found.values()]
        for name, values in _split(cache, cells.values.ravel()[part], chosen, mean, sites, neurons).items():
            if name not in results:
                require_memory(cells.size * values[0].nbytes, f"The result's {name}", "Choose fewer positions.")
                results[name] = np.full((cells.size, *values.shape[1:]), np.nan, np.float32)
            results[name][part] = values.numpy()

    inner = {
        "attention": ("layer", "head"),
        "cross": ("layer", "head"),
        "mlp": ("layer", "neuron") if neurons else ("layer",),
    }
    variables = {
        name: ((*dims, *inner.get(name, ())), values.reshape(*cells.shape, *values.shape[1:]))
        for name, values in results.items()
    }
    logit_of = " − ".join(named) if mean is None else "target − mean"
    result = xr.Dataset(variables, coords, {"model_name": cache.attrs["model"], "logit_of": logit_of})
    labels: dict[Any, Any] = {dim: np.arange(size) for dim, size in result.sizes.items() if dim not in dims}
    labels["model_name"], vocabulary = layout.scalar(cache.attrs["model"]), layout.vocabulary_of(cache)
    for name, (choice, members) in found.items():
        texts = [vocabulary.listing(each[each >= 0], ", ") for each in members]
        labels[name] = dims, np.array([*texts, ""], dtype=object)[choice.values]
    return result.assign_coords(labels)


def _require_linear(cache: xr.DataTree) -> None:
    if cache.attrs.get("normed_stream") or has_head(cache["readout"].attrs):
        cause = (
            "normalises its stream after each sublayer" if cache.attrs.get("normed_stream") else "has a non-linear head"
        )
        raise ValueError(f"{cache.attrs['model']!r} {cause}, so a logit is not a sum of parts. {_INSTEAD}")
    if layers := cache.attrs.get("layers_without_heads"):
        raise ValueError(
            f"{cache.attrs['model']!r} has no attention heads to read in layer {summarise(layers)}, as in a hybrid, so "
            f"a logit cannot be split among heads and MLPs. {_INSTEAD}"
        )


def _sites_of_parts(cache: xr.DataTree, tokens: Tokens, neurons: bool) -> dict[str, Site]:
    """Without an MLP's neurons, a bias cannot be followed through a post-norm."""
    held = layout.recorded(cache, "activations")
    node = cache["sublayers"].children.get("mlp") if "sublayers" in cache.children else None
    hides_bias = (
        node and node.attrs["norm"] != "none" and any(layout.array(node, n).any() for n in ("bias", "norm_bias"))
    )
    site = "mlp.post" if neurons or hides_bias or ("mlp.out" not in held and "mlp.post" in held) else "mlp.out"
    parts = {"attention": "attn.z"} | ({"cross": "cross.z"} if layout.kind_of(cache) == "encoder-decoder" else {})
    needed = ["embed", *parts.values(), site]
    if lacking := [name for name in needed if name not in held or not _is_whole(cache, tokens, name)]:
        raise ValueError(
            f"attribute needs every layer of {', '.join(needed)}, whole and at the same positions, and this cache "
            f"lacks some or all of {', '.join(lacking)}. Use record(model, prompts, sites={needed})."
        )
    return {part: SITES[name] for part, name in (parts | {"mlp": site}).items()}


def _is_whole(cache: xr.DataTree, tokens: Tokens, site: str) -> bool:
    node, depth = cache["activations"].children[site], cache.attrs["n_layers"]
    has_parts = "sublayers" in cache.children and not any(str(name).startswith("whole_") for name in node.attrs)
    rows = tokens.of_node(node).kept == tokens.kept
    return has_parts and node.sizes.get("layer", depth) == depth and bool(rows.all())


def _members_for_each(given: Any, cells: xr.DataArray, cache: xr.DataTree, name: str) -> tuple[xr.Variable, np.ndarray]:
    """Each cell's choice, or -1; and the tokens of each choice, padded with -1."""
    has_members = not isinstance(given, xr.DataArray) or set(given.dims) - set(ROW_DIMS)
    if has_members and is_per_row(given, cells):
        choice, members = row_sets({name: given}, cells, cache)
        is_empty = members.max((1, 2))[choice.values] < 0
        return choice.where(~is_empty, -1).set_dims(cells.sizes), members[:, 0]
    ids = _token_for_each(given, cells, cache, name)
    distinct, index = np.unique(ids.values, return_inverse=True)
    return ids.copy(data=np.where(ids.values < 0, -1, index.reshape(ids.shape))), distinct[:, None]


def _token_for_each(given: Targets, cells: xr.DataArray, cache: xr.DataTree, name: str) -> xr.Variable:
    if not (isinstance(given, xr.DataArray) and given.ndim):
        items = in_prompt_order(given, name)
        for item in items:  # an error here names the token as it was given
            layout.vocabulary_of(cache).token_id(item, layout.vocab_size(cache))
        one = np.ndim(np.asarray(given)) == 0
        given = xr.DataArray(np.array(items * cells.sizes["prompt"] if one else items, dtype=object), dims="prompt")
    return row_tokens(given, cells, cache, name).set_dims(cells.sizes)


@plain_arithmetic()
def _split(
    cache: xr.DataTree,
    rows: np.ndarray,
    tokens: list[np.ndarray],
    mean: dict[str, Tensor] | None,
    sites: dict[str, Site],
    neurons: bool,
) -> dict[str, Tensor]:
    readout, arrays = cache["readout"], layout.readout_arrays(cache)

    def difference(name: str) -> Tensor:
        target, *versus = (_mean_of(arrays[name], members) for members in tokens)
        return (target - (versus[0] if versus else mean[name] if mean else 0)) * readout.attrs["logit_scale"]

    def read(path: str, **layer: np.ndarray) -> Tensor:
        node, _, name = path.rpartition("/")
        return to_tensor(read_rows(cache[node].variables[name], rows, **layer))

    final, norm = read("states/final"), build_norm(arrays, readout.attrs)
    asked, bias = difference("unembedding"), difference("unembedding_bias")
    total = dot(norm(final) if norm else final, asked) + bias
    direction, from_norm = through_norm(asked, norm, final)
    bias = bias + from_norm
    shares: dict[Site, list[Tensor]] = {site: [] for site in sites.values()}
    for layer in range(cache.attrs["n_layers"]):
        for site, found in shares.items():
            x = read(f"activations/{site.name}/activation", layer=np.array([layer]))[0]
            if site.writes:
                basis = basis_of(cache, site, layer)
                each, from_bias = neuron_shares(direction, x.view(len(x), *basis.weight.shape[:2]), basis)
                kept = "head" if "head" in site.axes else "neuron" if neurons else ""
                found.append(reduce(each, f"row head neuron -> row {kept}", "sum"))
            else:
                own_bias = to_tensor(layout.layer_slice(cache["sublayers"][str(site.sublayer)], "bias", layer))
                from_bias = dot(own_bias * cache.attrs["residual_multiplier"], direction)
                found.append(dot(x, direction) - from_bias)
            bias = bias + from_bias
    parts = {"embedding": dot(read("states/initial"), direction)}
    parts |= {name: rearrange(shares[site], "layer row ... -> row layer ...") for name, site in sites.items()}
    parts["bias"] = bias
    rest = total - sum(reduce(part, "row ... -> row", "sum") for part in parts.values())
    if cache.attrs.keys() & {"edits", "hooks"}:
        return {"total": total} | parts | {"edits": rest}
    _require_little(rest, direction.norm(dim=1) * final.norm(dim=1) / final.shape[1] ** 0.5, parts, cache)
    return {"total": total} | parts


def _mean_of(table: Any, members: np.ndarray) -> Tensor:
    """A member at a time, since a set may be large."""
    total: Any = 0
    for column in members.T:
        rows = to_tensor(table[column.clip(min=0)])
        total = total + rows.masked_fill(torch.tensor(column < 0).view(-1, *[1] * (rows.ndim - 1)), 0)
    return total / to_tensor((members >= 0).sum(1)).view(-1, *[1] * (total.ndim - 1))


def _require_little(rest: Tensor, usual: Tensor, parts: dict[str, Tensor], cache: xr.DataTree) -> None:
    """What the parts leave over must be rounding. `usual` is the size of a logit that is no higher than chance."""
    size = usual + sum(reduce(part.abs(), "row ... -> row", "sum") for part in parts.values())
    is_half = {cache.attrs["dtype"], cache.attrs["model_dtype"]} & {"float16", "bfloat16"}
    if (rest.abs() > (3e-2 if is_half else 2e-3) * size).any():
        raise ValueError(
            f"In {cache.attrs['model']!r}, the heads and MLPs miss a logit by {rest.abs().nan_to_num().max():.3g}: "
            f"something else writes to its stream. {_INSTEAD}"
        )
