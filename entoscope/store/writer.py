"""Writing arrays into a claimed store. Only whole chunks are written, so what is there is never changed."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from entoscope.store.location import Location, root_checksum

_ROW_CHUNK_BYTES, _MOST_ROWS = 2**20, 256  # small, so that one prompt's share is read with little else
_OTHER_CHUNK_BYTES = 2**23
_CHECKSUM_BYTES = 4


class ArrayWriter:
    """An array that is filled in order along its first axis after `layer`."""

    def __init__(self, array: Any, dims: tuple[Any, ...], files: Mapping[str, int]) -> None:
        self._array, self.axis = array, _long_axis(dims)
        self.length, self.step = array.shape[self.axis], array.chunks[self.axis]
        self.written = self._first_missing(files)
        self._pending: np.ndarray | None = None

    def _first_missing(self, files: Mapping[str, int]) -> int:
        size = math.prod(self._array.chunks) * self._array.dtype.itemsize + _CHECKSUM_BYTES
        for index in range(self._array.cdata_shape[self.axis]):
            grid: list[Any] = [range(count) for count in self._array.cdata_shape]
            grid[self.axis] = [index]
            keys = ("/".join([self._array.path, "c", *map(str, chunk)]) for chunk in itertools.product(*grid))
            if any(files.get(key) != size for key in keys):
                return index * self.step
        return self.length

    def read(self, rows: slice) -> np.ndarray:
        return self._array[self._span(rows.start, rows.stop)]

    def append(self, start: int, values: np.ndarray) -> None:
        """Take the rows from `start` on. Those already written are passed over, and a part of a chunk is held back."""
        values = values[self._span(max(self.written - start, 0), None)]
        if self._pending is not None:
            missing = self.step - self._pending.shape[self.axis]
            head, self._pending = np.concatenate([self._pending, values[self._span(0, missing)]], self.axis), None
            self._write(head)
            values = values[self._span(missing, None)]
        self._write(values)

    def _write(self, values: np.ndarray) -> None:
        count = values.shape[self.axis]
        whole = count if self.written + count == self.length else count - count % self.step
        if whole:
            self._array[self._span(self.written, self.written + whole)] = values[self._span(0, whole)]
            self.written += whole
        if whole < count:
            self._pending = values[self._span(whole, None)].copy()

    def _span(self, start: int, stop: int | None) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(start, stop),)


class StoreWriter:
    def __init__(self, location: Location, name: str) -> None:
        import zarr

        self.name, self._location, self._files = name, location, location.files()
        self._store = location.zarr_store(read_only=False)
        self._root = zarr.open_group(self._store, mode="r+", zarr_format=3, use_consolidated=False)

    def array(self, path: str, dims: tuple[Any, ...], shape: tuple[int, ...], dtype: np.dtype) -> ArrayWriter:
        """Create an array, or take up the one that an interrupted run began."""
        from zarr.codecs import Crc32cCodec

        array = self._root.require_array(
            path,
            shape=tuple(map(int, shape)),
            dtype=dtype,
            chunks=_chunk_shape(dims, shape, dtype.itemsize),
            compressors=[Crc32cCodec()],
            dimension_names=dims,
        )
        return ArrayWriter(array.with_config({"write_empty_chunks": True}), dims, self._files)

    def write_nodes(self, nodes: Mapping[str, xr.Dataset]) -> None:
        """Copy datasets in, a piece at a time, so that they may be lazy and larger than memory."""
        for path, node in nodes.items():
            if path := path.strip("/"):
                group = self._root.require_group(path)
                if node.attrs:
                    group.update_attributes(node.attrs)
            for name, variable in node.variables.items():
                if variable.dtype.kind not in "biuf" or not variable.ndim or not variable.size:
                    raise ValueError(f"{path}/{name} is not an array of numbers, so a store cannot hold it. Drop it.")
                writer = self.array(f"{path}/{name}".lstrip("/"), variable.dims, variable.shape, variable.dtype)
                dim = variable.dims[writer.axis]
                for key in pieces(variable, {dim: writer.step}, writer.written):
                    writer.append(key[dim].start, variable.isel(key).values)

    def finish(self) -> None:
        """List every array in the root document, and seal that with a checksum."""
        import zarr

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")
            zarr.consolidate_metadata(self._store, zarr_format=3)
        root = self._location.read_root() or {}
        root["attributes"]["store_checksum"] = root_checksum(root)
        self._location.write_root(root)


def pieces(variable: xr.Variable, chunks: Mapping[Any, int], start: int = 0) -> Iterator[dict[Any, slice]]:
    """Selections of whole chunks along the long axis, each of about 64 MB."""
    dim = variable.dims[_long_axis(variable.dims)]
    length, step = variable.sizes[dim], chunks[dim]
    stride = step * max(1, 2**26 * length // (step * variable.nbytes))
    return ({dim: slice(first, first + stride)} for first in range(start, length, stride))


def _long_axis(dims: tuple[Any, ...]) -> int:
    return int(dims[0] == "layer" and len(dims) > 1)


def _chunk_shape(dims: tuple[Any, ...], shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    axis = _long_axis(dims)
    row_bytes = math.prod(shape[axis + 1 :]) * itemsize
    most = max(1, (_ROW_CHUNK_BYTES if dims[axis] in ("row", "pair") else _OTHER_CHUNK_BYTES) // row_bytes)
    most = min(most, _MOST_ROWS) if dims[axis] == "row" else most
    step = math.ceil(shape[axis] / math.ceil(shape[axis] / most))  # even, since the last chunk is padded to full size
    return (1,) * axis + (step, *map(int, shape[axis + 1 :]))
