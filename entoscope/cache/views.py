"""Packed activations seen as padded arrays, read only when and where they are indexed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from einops import rearrange

from entoscope.internals.of_xarray import LazyArray
from entoscope.store.reading import CacheHandle


def read_rows(packed: xr.Variable, rows: np.ndarray, **others: np.ndarray) -> np.ndarray:
    """`packed.isel(row=rows, **others)`, by slices where that reads little more. Never write to the result."""
    spans: dict[Any, Any] = {}
    picks: dict[int, np.ndarray] = {}
    for axis, dim in enumerate(packed.dims):
        indices = rows if dim in ("row", "pair") else others.get(str(dim))
        if indices is None:
            continue
        first, last = int(indices.min()), int(indices.max())
        if last - first + 1 == len(indices) and (np.diff(indices) == 1).all():
            spans[dim] = slice(first, last + 1)
        elif dim != "layer" and last - first < 2 * len(indices):
            spans[dim], picks[axis] = slice(first, last + 1), indices - first
        else:
            spans[dim] = indices
    values = packed.isel(spans).values
    for axis, indices in picks.items():
        values = values.take(indices, axis)
    return values


class PaddedView(LazyArray):
    """`(prompt, [layer], position, [head], neuron)` over a packed array."""

    dtype = np.dtype(np.float32)

    def __init__(self, cache: CacheHandle, path: str, rows: np.ndarray, picks: Mapping[str, np.ndarray]) -> None:
        """`rows[prompt, position]` is -1 for a cell that holds NaN; `picks` are indices along the other axes."""
        self._cache, self._path, self.rows, self._picks = cache, path, rows, dict(picks)
        sizes = dict(zip(("prompt", "position"), rows.shape, strict=True)) | {k: len(v) for k, v in picks.items()}
        self.dims = self._order(sizes)
        self.shape = tuple(sizes[dim] for dim in self.dims)

    def _order(self, dims: Mapping[str, int]) -> tuple[str, ...]:
        return tuple(dim for dim in ("prompt", "layer", "position", "expert", "head", "neuron") if dim in dims)

    def units(self, chosen: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The node's path, and the labels of the layers, heads and neurons that these indices reach in the cache."""
        node = self._cache.get()[self._path]
        found = {axis: picks[chosen[axis]] for axis, picks in self._picks.items()}
        held = {axis: node.variables[axis].values[found[axis]] for axis in found if axis in node.variables}
        return found | held | {"path": self._path}

    def gather(self, rows: np.ndarray, chosen: Mapping[str, np.ndarray]) -> np.ndarray:
        """`[layer, *rows.shape, ...]`, with one layer if the site has none."""
        packed = self._cache.get()[self._path].variables["activation"]
        picks = {dim: self._picks[dim][chosen[dim]] for dim in packed.dims if dim in self._picks}
        inner = [len(indices) for dim, indices in picks.items() if dim != "layer"]
        values = np.empty((len(picks.get("layer", [0])), rows.size, *inner), self.dtype)
        present = rows.ravel() >= 0
        if present.all():
            values[:] = read_rows(packed, rows.ravel(), **picks)
        else:
            values[:, ~present] = np.nan
            if present.any():
                values[:, present] = read_rows(packed, rows.ravel()[present], **picks)
        return values.reshape(len(values), *rows.shape, *inner)

    def read(self, chosen: Mapping[str, np.ndarray]) -> np.ndarray:
        values = self.gather(self.rows[np.ix_(chosen["prompt"], chosen["position"])], chosen)
        return rearrange(values, "layer prompt position ... -> prompt layer position ...")


class PatternView(PaddedView):
    """`(prompt, layer, head, position, key_position)` over packed attention patterns."""

    def __init__(
        self,
        cache: CacheHandle,
        path: str,
        rows: np.ndarray,
        picks: Mapping[str, np.ndarray],
        counts: np.ndarray,
        lengths: np.ndarray,
    ) -> None:
        """Each cell has `counts` keys in its rows, of its prompt's `lengths`."""
        super().__init__(cache, path, rows, {**picks, "key_position": np.arange(lengths.max())})
        self._counts, self._lengths = counts, lengths

    def _order(self, dims: Mapping[str, int]) -> tuple[str, ...]:
        return "prompt", "layer", "head", "position", "key_position"

    def read(self, chosen: Mapping[str, np.ndarray]) -> np.ndarray:
        cells, key = np.ix_(chosen["prompt"], chosen["position"]), chosen["key_position"]
        first, count = (rearrange(x[cells], "prompt query -> prompt query 1") for x in (self.rows, self._counts))
        length = rearrange(self._lengths[chosen["prompt"]], "prompt -> prompt 1 1")
        values = self.gather(np.where(key < count, first + key, -1), chosen)
        values[:, (count > 0) & (key >= count) & (key < length)] = 0.0
        return rearrange(values, "layer prompt query key head -> prompt layer head query key")
