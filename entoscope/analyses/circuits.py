"""What a head does, from its weights: its OV and QK circuits."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from einops import rearrange

from entoscope.cache import layout
from entoscope.cache.select import weights
from entoscope.errors import is_integer, require_count
from entoscope.kernels.devices import Device, plain_arithmetic, resolve_device, to_tensor
from entoscope.kernels.pairs import singular_pairs, top_pairs
from entoscope.kernels.readout import shared_matrix
from entoscope.store.reading import plain

# For each side of a circuit: the site whose weight it is, and the matrix that takes it to tokens.
_CIRCUITS = {
    "ov": (("attn.v", "embedding"), ("attn.z", "unembedding")),
    "qk": (("attn.q", "embedding"), ("attn.k", "embedding")),
}
_MOST_PAIRS = 100_000


@plain_arithmetic()
def token_pairs(
    cache: xr.DataTree, circuit: str, *, layer: int, head: int, top_k: int = 20, device: Device = None
) -> xr.Dataset:
    """The `top_k` largest entries of a head's token-to-token table, exactly, without building it.

    For "ov", `W_E W_V W_O W_U`: the row is the token attended to, and the column the token written. For "qk",
    `W_E W_Q W_K^T W_E^T`: the row is the query, and the column the key. Norms, biases, the attention scale and rotary
    positions are left out. `device` is as in `logit_lens`.

    Example:
        >>> pairs = es.token_pairs(es.record("gpt2", layer=9), "ov", layer=9, head=8, top_k=1)
        >>> pairs.row_str_token.item(), pairs.column_str_token.item()  # this head copies
        ('Italy', 'Italy')
    """
    cache, device = plain(cache), resolve_device(device)
    sides, coords = _sides(cache, circuit, layer, head)
    top_k = require_count("top_k", top_k, 1, min(layout.vocab_size(cache) ** 2, _MOST_PAIRS))
    factors = [
        shared_matrix(layout.token_matrix(cache, projection), device).bind(to_tensor(side, device))(slice(None))
        for side, (_, projection) in zip(sides, _CIRCUITS[circuit.lower()], strict=True)
    ]
    left, right = (rearrange(factor, "rank vocab -> vocab rank").contiguous() for factor in factors)
    rows, columns, scores = (found.cpu().numpy() for found in top_pairs(left, right, top_k))
    vocabulary = layout.vocabulary_of(cache)
    found = {"row_token": rows, "column_token": columns, "row_str_token": vocabulary.labels(rows)}
    found |= {"column_str_token": vocabulary.labels(columns), "score": scores}
    return xr.Dataset({name: ("top", values) for name, values in found.items()}, coords | {"top": np.arange(top_k)})


def singular_vectors(cache: xr.DataTree, circuit: str, *, layer: int, head: int) -> xr.DataArray:
    """The main directions of a head's "ov" or "qk" matrix, over `(side, component, d_model)`, ready for `readout`.

    The matrix is the sum over components of `singular_value * outer(input, output)`. The query is the input of "qk".

    Example:
        >>> cache = es.record("gpt2", layer=9)
        >>> dict(es.singular_vectors(cache, "ov", layer=9, head=8).sizes)
        {'side': 2, 'component': 64, 'd_model': 768}
    """
    sides, coords = _sides(plain(cache), circuit, layer, head)
    left, right = (rearrange(to_tensor(side), "neuron d_model -> d_model neuron") for side in sides)
    inputs, values, outputs = singular_pairs(left, right)
    coords |= {"side": np.array(["input", "output"], dtype=object), "component": np.arange(len(values))}
    coords["singular_value"] = "component", values.numpy()
    return xr.DataArray(torch.stack([inputs, outputs]).numpy(), coords, ("side", "component", "d_model"))


def _sides(cache: xr.DataTree, circuit: str, layer: int, head: int) -> tuple[list[np.ndarray], dict[str, Any]]:
    """The head's two `[neuron, d_model]` matrices, and their labels."""
    if not isinstance(circuit, str) or circuit.lower() not in _CIRCUITS:
        raise ValueError(f"Circuit {circuit!r} is unknown. Use 'ov' or 'qk'.")
    if not (is_integer(layer) and is_integer(head)):
        raise ValueError(f"layer={layer!r} and head={head!r} do not name one head. Give an int for each.")
    sides = [
        weights(cache, site, layer=layer, head=head, per_query_head=True) for site, _ in _CIRCUITS[circuit.lower()]
    ]
    if not all(np.isfinite(side.values).all() for side in sides):
        raise ValueError(f"Head {head} of layer {layer} has weights that are not finite. Check the model.")
    coords: dict[str, Any] = {name: sides[0][name].variable for name in ("layer", "head", "model")}
    return [side.values for side in sides], coords | {"circuit": layout.scalar(circuit.lower())}
