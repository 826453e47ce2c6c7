"""Noticing `cache.isel(...)`. A cache's axes are read by place, so a slice or another order would be misread.

Each such axis gets the coordinate 0, 1, 2, ..., which takes no memory, is never stored, and is sliced with the rest.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

TOKEN_AXES = ("prompt_index", "token_index", "source_index", "row", "pair")
UNIT_AXES = ("expert", "head", "neuron")
READOUT_AXES = ("vocab", "d_model")

_SIZE = "whole_size"


def numbered(node: xr.Dataset) -> xr.Dataset:
    axes = READOUT_AXES if "unembedding" in node else TOKEN_AXES + UNIT_AXES
    sizes = {dim: node.sizes[dim] for dim in axes if dim in node.sizes and dim not in node.coords}
    return node.assign_coords(_numbers(tuple(sizes.items()))) if sizes else node


@functools.lru_cache(maxsize=64)
def _numbers(sizes: tuple[tuple[str, int], ...]) -> xr.Coordinates:
    """With no index, which a tree would spend longer on than a short recording takes."""
    return xr.Coordinates({dim: xr.Variable(dim, pd.RangeIndex(n), {_SIZE: n}) for dim, n in sizes}, indexes={})


def numbered_tree(nodes: dict[str, xr.Dataset]) -> xr.DataTree:
    return xr.DataTree.from_dict({path: numbered(node) for path, node in nodes.items()})


def numbered_axes(node: Any) -> list[str]:
    return [str(name) for name, variable in node.variables.items() if _SIZE in variable.attrs]


def require_whole(node: Any, axes: Collection[str] = TOKEN_AXES + UNIT_AXES + READOUT_AXES) -> None:
    for dim, numbers in node.variables.items():
        size = numbers.attrs.get(_SIZE) if dim in axes else None
        if size is not None and not (numbers.shape == (size,) and _rises(numbers)):
            raise sliced(dim)


def _rises(numbers: xr.Variable) -> bool:
    if numbers.size > 2**16:  # slower to set up, but it builds no array
        return numbers.to_index().equals(pd.RangeIndex(numbers.size))
    return bool((numbers.values == np.arange(numbers.size)).all())


def sliced(*dims: str) -> ValueError:
    names = " or ".join(map(repr, dims))
    return ValueError(
        f"The dimension {names} was sliced inside the cache, which parts its values from their labels. Keep the cache "
        "whole, and select from it, as in activations(cache, site, prompt=[1])."
    )
