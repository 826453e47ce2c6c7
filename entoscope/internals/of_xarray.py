"""xarray's private names."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray


class LazyArray(BackendArray, abc.ABC):
    """An array that is read only when and where it is indexed."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]

    @abc.abstractmethod
    def read(self, chosen: dict[str, np.ndarray]) -> np.ndarray:
        """The values at these indices along each dimension, none of them empty."""

    def variable(self) -> xr.Variable:
        """Without xarray's lazy wrappers, it is read at once."""
        try:
            from xarray.core import indexing

            data = indexing.MemoryCachedArray(indexing.CopyOnWriteArray(indexing.LazilyIndexedArray(self)))
        except (ImportError, AttributeError):
            data = self._get((slice(None),) * len(self.shape))
        return xr.Variable(self.dims, data)

    def __getitem__(self, key: Any) -> np.ndarray:
        from xarray.core import indexing

        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._get)

    def indices(self, key: tuple[Any, ...]) -> dict[str, np.ndarray]:
        return {dim: np.arange(size)[part] for dim, size, part in zip(self.dims, self.shape, key, strict=True)}

    def _get(self, key: tuple[Any, ...]) -> np.ndarray:
        chosen = self.indices(key)
        shape = [len(indices) for indices in chosen.values() if indices.ndim]
        if not all(shape):
            return np.empty(shape, self.dtype)
        return self.read({dim: np.atleast_1d(indices) for dim, indices in chosen.items()}).reshape(shape)


def unread_selection(variable: xr.Variable) -> tuple[LazyArray, dict[str, np.ndarray]] | None:
    """The lazy array that `variable` is selected from, and the indices along each of its axes, if that is known."""
    with contextlib.suppress(AttributeError, ImportError):
        from xarray.core import indexing

        data: Any = variable._data
        while type(data) in (indexing.MemoryCachedArray, indexing.CopyOnWriteArray):
            data = data.array
        if type(data) is indexing.LazilyIndexedArray and isinstance(data.array, LazyArray):
            return data.array, data.array.indices(data.key.tuple)
    return None


def unread_source(variable: xr.Variable) -> LazyArray | None:
    """The lazy array that `variable` is the whole of, if that can be told."""
    source, chosen = unread_selection(variable) or (None, {})
    if source is None or (source.dims, source.shape) != (variable.dims, variable.shape):
        return None
    return source if all(np.array_equal(each, np.arange(len(each))) for each in chosen.values()) else None


def text_variable(dims: Sequence[Any], values: Any) -> xr.Variable:
    """A variable of labels, which xarray would otherwise search whole for dates."""
    try:
        return xr.Variable(dims, values, fastpath=True)
    except TypeError:
        return xr.Variable(dims, values)
