"""A module's parameters, and the three matrices inside a fused attention projection."""

import re
from typing import Any

import numpy as np
import xarray as xr
from einops import rearrange
from torch import nn

from entoscope.kernels.devices import as_array
from entoscope.kernels.storage import memory_owners

# The first pattern that is found in a parameter's name, or in the classes of the modules that hold it, gives its role.
_ROLES = {
    "norm": r"norm\w*$",
    "position embedding": r"wpe|pos\w*emb|embed_positions",
    "embedding": r"embedding$",
    "attention": r"attn|attention",
    "mlp": r"mlp|feed_?forward|ffn|expert|\b(linear|fc)[12]\b",
    "unembedding": r"lm_head|embed_out|unembed",
}


def anatomy(module: nn.Module) -> xr.Dataset:
    """The `shape`, `n_parameters` and `role` of each `parameter`. One that is tied is listed once, with `tied_to`.

    Example:
        >>> import torch
        >>> es.anatomy(torch.nn.Linear(4, 3)).n_parameters.to_series().to_dict()
        {'weight': 12, 'bias': 3}
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"A {type(module).__name__} is not a torch module. Load the model, and pass that.")
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    parameters, holders = memory_owners(list(module.parameters())), _holders(module)
    first = [names[id(parameter)][0] for parameter in parameters]
    columns: dict[str, list[Any]] = {
        "shape": [tuple(parameter.shape) for parameter in parameters],
        "role": [_role(f"{name} {holders.get(id(p))}") for name, p in zip(first, parameters, strict=True)],
        "tied_to": [", ".join(names[id(parameter)][1:]) for parameter in parameters],
    }
    variables: dict[str, Any] = {key: ("parameter", np.fromiter(items, object)) for key, items in columns.items()}
    variables["n_parameters"] = "parameter", np.array([parameter.numel() for parameter in parameters], np.int64)
    table = xr.Dataset(variables, {"parameter": np.array(first, dtype=object)})
    return table[["shape", "n_parameters", "role", "tied_to"]]


def _holders(module: nn.Module) -> dict[int, str]:
    """For each parameter, the classes of the first module that holds it and of that module's parent."""
    parents = {id(child): parent for parent in module.modules() for child in parent.children()}
    holders: dict[int, str] = {}
    for holder in module.modules():
        for parameter in holder.parameters(recurse=False):
            holders.setdefault(id(parameter), f"{type(parents.get(id(holder))).__name__} {type(holder).__name__}")
    return holders


def _role(description: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, description.lower())), "other")


def split_qkv(attention: Any) -> xr.DataArray:
    """The vectors that each head dimension reads with, over `(projection: q/k/v, head, neuron, d_model)`.

    `attention` is an `nn.MultiheadAttention` or a GPT-2 attention module. The biases are in the `bias` coordinate.

    Example:
        >>> import torch
        >>> dict(es.split_qkv(torch.nn.MultiheadAttention(embed_dim=32, num_heads=4)).sizes)
        {'projection': 3, 'head': 4, 'neuron': 8, 'd_model': 32}
    """
    if isinstance(attention, nn.MultiheadAttention) and attention.in_proj_weight is not None:
        fused, bias = attention.in_proj_weight, attention.in_proj_bias
    elif type(layer := getattr(attention, "c_attn", None)).__name__ == "Conv1D" and layer and layer.nf == 3 * layer.nx:
        fused, bias = rearrange(layer.weight, "d_model fused -> fused d_model"), layer.bias
    else:
        raise ValueError(
            f"This {type(attention).__name__} is not a kind whose fused matrix is understood. Give an "
            "nn.MultiheadAttention or a GPT-2 attention module; for other models, use weights(cache, 'attn.q')."
        )
    pattern = "(projection head neuron) ... -> projection head neuron ..."
    sizes = {"projection": 3, "head": attention.num_heads}
    weight = rearrange(as_array(fused), pattern, **sizes).copy()
    offsets = np.zeros_like(weight[..., 0]) if bias is None else rearrange(as_array(bias), pattern, **sizes).copy()
    dims = ("projection", "head", "neuron", "d_model")
    coords = {"projection": np.array(["q", "k", "v"], dtype=object), "bias": (dims[:3], offsets)}
    return xr.DataArray(weight, coords | {"head": range(weight.shape[1]), "neuron": range(weight.shape[2])}, dims)
