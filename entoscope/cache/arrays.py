"""A cache from arrays that came from somewhere else."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
import xarray as xr

from entoscope.cache import layout
from entoscope.cache.layout import Tokens
from entoscope.errors import require_count
from entoscope.hashing import digest
from entoscope.kernels.agreement import agrees
from entoscope.kernels.devices import as_array, plain_arithmetic, to_tensor
from entoscope.kernels.readout import build_readout
from entoscope.sites import SITES, Site, find_site, require_readable
from entoscope.store.format import FORMAT, library_versions
from entoscope.store.numbering import UNIT_AXES, numbered_tree
from entoscope.text.prompts import as_ids, split_prompts

_CHECKED_AT_ONCE = 128  # rows of logits


def cache_from_arrays(
    activations: Mapping[str, xr.DataArray],
    *,
    unembedding: Any,
    unembedding_bias: Any = None,
    norm: torch.nn.Module | None = None,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    labels: Sequence[str] | None = None,
    weights: Mapping[str, xr.DataArray] | None = None,
    embedding: Any = None,
    tokens: Any = None,
    final_state: xr.DataArray | None = None,
    logits: Any = None,
    n_layers: int | None = None,
    attention_scale: float | None = None,
) -> xr.DataTree:
    """A cache of copies of these arrays, for the lenses to read.

    Args:
        activations: By site, over `([prompt], [layer], position, [head], neuron)`. Padding holds NaN, unless `tokens`
            marks it.
        unembedding: `[d_model, vocab]`.
        unembedding_bias: `[vocab]`. An entry of -inf masks its token.
        norm: The final `torch.nn.LayerNorm` or `RMSNorm`, if the model has one.
        logit_scale: The factor on the logits, bias included. T5's, with tied weights, is `d_model ** -0.5`.
        soft_cap: The scaled logits become `soft_cap * tanh(logits / soft_cap)`, as in Gemma-2.
        labels: The text of each token.
        weights: By site, over `(layer, [head], neuron, d_model)`. Heads and neurons are read through them.
        embedding: `[vocab, d_model]`, for queries, keys and `projection="embedding"`.
        tokens: The input ids over `(prompt, position)`, with -1 for padding, or the result of `tokenize`.
        final_state: The stream before the final norm, over `([prompt], position, d_model)`, for `kl`.
        logits: The model's own, over `([prompt], position, vocab)`. Reading `final_state` must then give them.
        n_layers: The model's depth; by default one more than the last layer given.
        attention_scale: The factor on q·k; by default one over the root of the head's width.

    Example:
        >>> import numpy as np, xarray as xr
        >>> states = xr.DataArray([[[0.0, 2.0], [3.0, 1.0]]], dims=("layer", "position", "neuron"))
        >>> cache = es.cache_from_arrays({"resid.post": states}, unembedding=np.eye(2), labels=["yes", "no"])
        >>> es.logit_lens(es.activations(cache, "resid.post"), cache, top_k=1).str_token.values.ravel().tolist()
        ['no', 'yes']
    """
    arrays, settings = _readout(unembedding, unembedding_bias, norm, embedding)
    settings["logit_scale"] = _positive("logit_scale", logit_scale)
    settings["soft_cap"] = 0.0 if soft_cap is None else _positive("soft_cap", soft_cap)
    if logits is not None and final_state is None:
        raise ValueError("logits= is checked against a reading of final_state=, which is missing. Give both.")
    vocab, width = arrays["unembedding"].shape
    if labels is not None and len(labels := list(map(str, np.asarray(labels, dtype=object)))) != vocab:
        raise ValueError(f"There are {len(labels)} labels, and the unembedding has {vocab} tokens. Give one for each.")
    nodes = {"readout": layout.readout_node(arrays, settings), "vocabulary": layout.vocabulary_node(labels=labels)}
    for name, w in (weights or {}).items():
        nodes[f"weights/{find_site(name).name}"] = _weight_node(find_site(name), w, width, attention_scale)
    identity = [*arrays.values(), repr(settings), *(n["weight"].values for n in nodes.values() if "weight" in n)]
    attrs = {
        "entoscope_format": FORMAT,
        "model": "arrays",
        "fingerprint": digest(*identity),
        **library_versions(),
    }
    attrs |= {"revision": "", "tokenizer": "", "model_dtype": "float32", "dtype": "float32", "d_model": width}
    attrs |= {"compatibility_mode": False, "prepend_bos": False, "residual_multiplier": 1.0, "from_arrays": True}

    given = {find_site(name): _ordered(find_site(name), x, width) for name, x in activations.items()}
    states = {} if final_state is None else {"final": _ordered(SITES["embed"], final_state, width, "final_state")}
    if everything := [*given.values(), *states.values()]:
        real, ids = _real_tokens(everything, tokens, vocab)
        flags = np.ones(len(ids), dtype=bool)
        nodes["tokens"] = Tokens(ids, real.sum(1), flags, ~flags).node()
        for site, x in given.items():
            nodes[f"activations/{site.name}"] = _activation_node(site, x, real)
        if states:
            nodes["states"] = xr.Dataset({"final": (("row", "d_model"), _copy(states["final"].values[real]))})
        if logits is not None:
            _require_logits(arrays, settings, nodes["states"]["final"].values, _logits(logits, real, vocab), real)
        packed = [node["activation"].values for node in nodes.values() if "activation" in node]
        attrs |= {"run": digest(ids, real.sum(1), *packed), "has_tokens": tokens is not None}
    _require_matching_sizes(nodes)
    depth = max((int(node["layer"].max()) + 1 for node in nodes.values() if "layer" in node.coords), default=1)
    attrs["n_layers"] = depth if n_layers is None else require_count("n_layers", n_layers, depth)
    attrs["n_heads"] = max(node.sizes.get("head", 1) for node in nodes.values())
    return numbered_tree({"/": xr.Dataset(attrs=attrs), **nodes})


def _copy(values: Any, name: str = "", shape: tuple[int, ...] | None = None) -> np.ndarray:
    values = as_array(values)
    if shape is not None and values.shape != shape:
        raise ValueError(
            f"{name} has the shape {values.shape}, and a [d_model, vocab] unembedding implies {shape}. Check both."
        )
    copy = np.array(values, dtype=np.result_type(values.dtype, np.float32), order="C")
    copy.flags.writeable = False
    return copy


def _positive(name: str, value: Any) -> float:
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is out of range. Give a finite number above 0, or leave it out.")
    return float(value)


def _logits(logits: Any, real: np.ndarray, vocab: int) -> np.ndarray:
    """Over `[prompt, position, vocab]`."""
    if isinstance(logits, xr.DataArray):
        logits = _with_dims(logits, "logits", ("prompt", "position", "vocab"))
    values = as_array(logits)
    if values.dtype.kind != "f" or (values[None] if values.ndim == 2 else values).shape != (*real.shape, vocab):
        raise ValueError(
            f"logits holds {values.dtype} in the shape {values.shape}. Give floats over (prompt, position, vocab), "
            f"which are {(*real.shape, vocab)} here."
        )
    return values.reshape(*real.shape, vocab)


@plain_arithmetic()
def _require_logits(
    arrays: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
    final: np.ndarray,
    logits: np.ndarray,
    real: np.ndarray,
) -> None:
    readout, cells = build_readout(arrays, settings, torch.device("cpu")), np.argwhere(real)
    for start in range(0, len(final), _CHECKED_AT_ONCE):
        part = slice(start, start + _CHECKED_AT_ONCE)
        ours, theirs = readout.bind(to_tensor(final[part]))(slice(None)), to_tensor(logits[tuple(cells[part].T)])
        if agrees(ours, theirs):
            continue
        factor = float((theirs / ours).nanmedian())
        remedy = "Check norm=, unembedding_bias=, logit_scale= and soft_cap=, and that final_state is before the norm."
        if factor > 0 and not readout.cap and agrees(ours * factor, theirs):
            remedy = f"They differ by a factor: pass logit_scale={factor * readout.scale:.6g}."
        gap = torch.where(ours == theirs, 0, ours - theirs).abs().max()
        raise ValueError(
            f"Reading final_state gives logits that differ from the model's by {gap:.3g}, so a lens would be wrong. "
            + remedy
        )


def _readout(unembedding: Any, bias: Any, norm: Any, embedding: Any) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if isinstance(unembedding, xr.DataArray) and set(unembedding.dims) == {"d_model", "vocab"}:
        unembedding = unembedding.transpose("d_model", "vocab")
    if (matrix := as_array(unembedding)).ndim != 2:
        raise ValueError(f"unembedding has the shape {matrix.shape}. Give a matrix of [d_model, vocab].")
    width, vocab = matrix.shape
    arrays = {"unembedding": _copy(matrix.T)}
    arrays["unembedding_bias"] = _copy(
        np.zeros(vocab, np.float32) if bias is None else bias, "unembedding_bias", (vocab,)
    )
    if embedding is not None and not np.array_equal(table := _copy(embedding, "embedding", (vocab, width)), matrix.T):
        arrays["embedding"] = table
    settings = {"norm": "none", "norm_eps": 0.0, "logit_scale": 1.0, "soft_cap": 0.0}
    settings["has_embedding"] = embedding is not None
    if norm is None:
        return arrays, settings
    if type(norm).forward not in (torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward):
        raise ValueError(
            f"A {type(norm).__name__} is not a norm that is understood. Give a torch.nn.LayerNorm or RMSNorm."
        )
    for name, value, default in (("norm_gain", norm.weight, 1.0), ("norm_bias", getattr(norm, "bias", None), 0.0)):
        value = np.full(norm.normalized_shape, default, np.float32) if value is None else value
        arrays[name] = _copy(value, "norm", (width,))
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    return arrays, settings | {"norm": "layer" if isinstance(norm, torch.nn.LayerNorm) else "rms", "norm_eps": eps}


def _with_dims(x: Any, name: str, dims: Sequence[str]) -> xr.DataArray:
    """`x` over `dims`, in that order, with its layers, heads and neurons sorted by label."""
    if isinstance(x, xr.DataArray):
        x = x.expand_dims([d for d in dims if d not in x.dims and (d == "prompt" or (d == "layer" and d in x.coords))])
    if not isinstance(x, xr.DataArray) or set(x.dims) != set(dims) or not x.size:
        found = dict(x.sizes) if isinstance(x, xr.DataArray) else f"a {type(x).__name__}"
        raise ValueError(f"{name} is {found}. Give a DataArray with the dimensions {tuple(dims)}.")
    for dim in (dim for dim in ("layer", *UNIT_AXES) if dim in x.indexes):
        x = x if x.indexes[dim].is_monotonic_increasing else x.sortby(dim)
        index = x.indexes[dim]
        are_indices = index.dtype.kind in "iu" and index.is_unique and index[0] >= 0
        if not are_indices or (dim != "layer" and index[-1] >= len(index)):
            raise ValueError(
                f"{name} has the {dim} labels {index.tolist()[:8]}. Label them 0, 1, ...; only layers may skip."
            )
    return x.transpose(*dims)


def _ordered(site: Site, x: Any, width: int, name: str = "") -> xr.DataArray:
    name = name or f"Site {site.name!r}"
    if site.is_pattern and site.keys("decoder") == "source":
        raise ValueError(f"{name} attends to an encoder's tokens, which arrays do not give. Leave it out.")
    if isinstance(x, xr.DataArray) and "d_model" in x.dims:
        x = x.rename(d_model="neuron")
    dims = ["layer"] * site.layered + ["prompt", "position"] + list(site.axes[::-1] if site.is_pattern else site.axes)
    x = _with_dims(x, name, dims)
    if site.space == "stream" and x.sizes["neuron"] != width:
        raise ValueError(
            f"{name} is {x.sizes['neuron']} wide, and the unembedding takes {width}. Give it as [d_model, vocab]."
        )
    return x


def _weight_node(site: Site, w: Any, width: int, attention_scale: float | None) -> xr.Dataset:
    require_readable(site, "parameter_lens")
    w = _with_dims(w, f"The weight of {site.name!r}", ["layer", *site.axes, "d_model"])
    variables = {"weight": (w.dims, _copy(w, f"The weight of {site.name!r}", (*w.shape[:-1], width)))}
    if site.space == "match":
        scale = w.sizes["neuron"] ** -0.5 if attention_scale is None else attention_scale
        variables["attention_scale"] = ("layer",), np.full(w.sizes["layer"], float(scale))
    return xr.Dataset(variables, {"layer": w["layer"].values}, layout.axis_sizes(site, w.shape[1:]))


def _real_tokens(arrays: list[xr.DataArray], tokens: Any, vocab: int) -> tuple[np.ndarray, np.ndarray]:
    """Which cells of `[prompt, position]` are not padding, and their ids."""
    shapes = {(x.sizes["prompt"], x.sizes["position"]) for x in arrays}
    if tokens is None:
        filled = [x.notnull().any([d for d in x.dims if d not in ("prompt", "position")]).values for x in arrays]
        real = np.any(filled, axis=0) if len(shapes) == 1 else filled[0]
        ids = np.zeros(real.shape, np.int32)
    else:
        if isinstance(tokens, xr.Dataset):
            tokens = tokens["token"].where(tokens["attention_mask"], -1).drop_vars("prompt_length", errors="ignore")
        rows = [as_ids(row) for row in split_prompts(tokens)]
        longest = max(map(len, rows), default=0)
        ids = np.array([np.pad(row, (0, longest - len(row)), constant_values=-1) for row in rows], ndmin=2)
        real = ids != -1
        if (outside := ids[(ids < -1) | (ids >= vocab)]).size:
            raise ValueError(f"tokens has the id {outside[0]}. Use 0 to {vocab - 1}, or -1 for padding.")
    if shapes != {real.shape} or not real.any(1).all():
        raise ValueError(
            f"The arrays have {sorted({*shapes, real.shape})} prompts and positions. Give all of them the same, "
            "with at least one position in each prompt that is not padding."
        )
    return real, ids[real].astype(np.int32)


def _activation_node(site: Site, x: xr.DataArray, real: np.ndarray) -> xr.Dataset:
    if site.is_pattern:
        real = real[:, :, None] & real[:, None, :] & np.tri(real.shape[1], dtype=bool)
        if x.shape[1:4] != real.shape or np.nan_to_num(np.triu(x.transpose(..., "position", "key_position"), 1)).any():
            raise ValueError(
                "attn.pattern attends to later positions, or is not square. Give a causal self-attention's."
            )
    layers = x.values if site.layered else x.values[None]
    values = np.empty((len(layers), int(real.sum()), *layers.shape[1 + real.ndim :]), np.float32)
    for packed, layer in zip(values, layers, strict=True):  # so that no second whole copy is held
        packed[:] = layer[real]
    values.flags.writeable = False
    coords = {"layer": x["layer"].values} if site.layered else {}
    variables = {"activation": (layout.activation_dims(site), values if site.layered else values[0])}
    return xr.Dataset(variables, coords, layout.axis_sizes(site, values.shape[2:]))


def _require_matching_sizes(nodes: Mapping[str, xr.Dataset]) -> None:
    for site in SITES.values():
        x, w = nodes.get(f"activations/{site.name}"), nodes.get(f"weights/{site.through}")
        if x is not None and w is not None:
            heads = sorted((x.sizes.get("head", 1), w.sizes.get("head", 1)))
            if x.sizes["neuron"] != w.sizes["neuron"] or heads[1] % heads[0]:
                raise ValueError(
                    f"{site.name!r} has the sizes {dict(x.sizes)}, and the weight that reads it has {dict(w.sizes)}. "
                    "Give them the same heads and neurons."
                )
