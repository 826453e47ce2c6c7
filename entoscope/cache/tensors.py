"""A model's weights as variables of a cache, with no copy. Half precision is widened only as it is read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache.selectors import as_slice
from entoscope.internals.of_xarray import LazyArray, unread_source

Tensor = Any  # of torch, which opening a store does not import


class _TensorView(LazyArray):
    def __init__(self, dims: Sequence[str], tensors: Tensor | list[Tensor]) -> None:
        self.dims, self.tensors = tuple(dims), tensors
        self.shape = (len(tensors), *tensors[0].shape)
        self.dtype = np.dtype(np.float64 if tensors[0].itemsize == 8 else np.float32)

    def read(self, chosen: dict[str, np.ndarray]) -> np.ndarray:
        spans = list(map(as_slice, chosen.values()))
        if not isinstance(self.tensors, list):
            return _taken(self.tensors, spans)
        layers = [_taken(self.tensors[layer], spans[1:]) for layer in chosen[self.dims[0]]]
        return layers[0][None] if len(layers) == 1 else np.stack(layers)

    def __deepcopy__(self, memo: Any) -> "_TensorView":
        return self


def _taken(tensor: Tensor, spans: Sequence[slice | np.ndarray]) -> np.ndarray:
    for axis, span in enumerate(spans):
        tensor = tensor[(slice(None),) * axis + (span,)]
    values = (tensor.float() if tensor.itemsize < 4 else tensor).numpy(force=True)
    values.flags.writeable = False
    return values


def tensor_variable(dims: Sequence[str], tensors: Tensor | list[Tensor]) -> xr.Variable:
    """A variable over a tensor, or over a list of them as if stacked. They must never change."""
    if not isinstance(tensors, list) and tensors.is_cpu and tensors.itemsize >= 4:
        return xr.Variable(dims, _taken(tensors, ()))
    return _TensorView(dims, tensors).variable()


def tensors_of(variable: xr.Variable) -> Tensor | list[Tensor] | None:
    """What `tensor_variable` was given for this very variable, unless it has been read into memory."""
    source = unread_source(variable)
    return source.tensors if isinstance(source, _TensorView) else None
