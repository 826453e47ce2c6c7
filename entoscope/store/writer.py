"""Writing arrays into a claimed store. Only whole chunks are written, so what is there is never changed."""

import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from entoscope.store.chunks import ChunkFormat, unsharded
from entoscope.store.location import ROOT, Location, StoreError, is_finished, root_checksum
from entoscope.store.numbering import numbered_axes

_ROW_CHUNK_BYTES, _MOST_ROWS = 2**20, 256  # small, so that one prompt's share is read with little else
_OTHER_CHUNK_BYTES = 2**23


class ArrayWriter:
    """An array that is filled in order along its first axis after `layer`."""

    def __init__(self, array: Any, dims: tuple[Any, ...], files: Mapping[str, int], file_size: int) -> None:
        self._array, self.axis = array, _long_axis(dims)
        self.length, self.step = array.shape[self.axis], array.chunks[self.axis]
        self.written = self._first_missing(files, file_size)
        self._pending: np.ndarray | None = None

    def _first_missing(self, files: Mapping[str, int], size: int) -> int:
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
    """Zarr's ways of creating a node assume one writer. So its documents are made in memory, and then copied in."""

    def __init__(self, location: Location, name: str, claim_afresh: Callable[[], object] | None = None) -> None:
        """`claim_afresh` empties the store, and is given where the caller has allowed that."""
        self.name, self._location, self._claim_afresh = name, location, claim_afresh
        self._begin()

    def _begin(self) -> None:
        import zarr

        from entoscope.store.guard import GuardedStore

        self._root, self._files = self._location.read_root() or {}, self._location.files()
        self._format = ChunkFormat(self._root["attributes"])
        self._store = GuardedStore(self._location.zarr_store(read_only=False), self._location, self._root, self._files)
        self._documents: dict[str, Any] = {}
        self._outline = zarr.create_group(zarr.storage.MemoryStore(self._documents), zarr_format=3)
        self._nodes: dict[str, xr.Dataset] = {}

    def start_again(self) -> bool:
        """If allowed, drop what an earlier run left, and keep only what `write_nodes` was given."""
        if self._claim_afresh is None:
            return False
        self._claim_afresh()
        nodes, self._claim_afresh = self._nodes, None
        self._begin()
        self.write_nodes(nodes)
        return True

    def array(self, path: str, dims: tuple[Any, ...], shape: tuple[int, ...], dtype: np.dtype) -> ArrayWriter:
        """Create an array, or take up the one that an interrupted run or another writer began."""
        import zarr
        from zarr.codecs import Crc32cCodec

        def describe(chunks: tuple[int, ...]) -> str:
            self._outline.create_array(
                path,
                shape=tuple(map(int, shape)),
                dtype=dtype,
                chunks=chunks,
                shards=chunks if self._format.is_stamped else None,
                compressors=[Crc32cCodec()],
                dimension_names=dims,
                overwrite=True,
            )
            return self._documents[key].to_bytes().decode()

        key = f"{path}/{ROOT}"
        ours = describe(_chunk_shape(dims, shape, dtype.itemsize))
        if not self._files.get(key):
            self._location.write(key, ours, exclusive=True)
        try:  # the first writer's chunks may be of another shape
            held = json.loads(self._location.fs.cat_file(f"{self._location.path}/{key}"))
            chunks = tuple(held["chunk_grid"]["configuration"]["chunk_shape"])
            ours = json.loads(describe(chunks))
            if any(held[field] != ours[field] for field in ("shape", "data_type", "codecs")):
                raise ValueError(held)
        except (ValueError, KeyError, TypeError) as error:
            raise self._location.damaged(f"its {key} was altered", "Delete the store, and record it again.") from error
        place = zarr.storage.StorePath(self._store, path)
        array: Any = zarr.Array(zarr.AsyncArray(unsharded(ours), place, {"write_empty_chunks": True}))  # type: ignore[call-overload]
        return ArrayWriter(array, dims, self._files, self._format.file_size(chunks, dtype))

    def write_nodes(self, nodes: Mapping[str, xr.Dataset]) -> None:
        """Copy datasets in, a piece at a time, so that they may be lazy and larger than memory."""
        self._nodes |= nodes
        for path, node in nodes.items():
            if path := path.strip("/"):
                self._outline.require_group(path).update_attributes(node.attrs)
            for name, variable in node.drop_vars(numbered_axes(node)).variables.items():
                if variable.dtype.kind not in "biuf" or not variable.ndim or not variable.size:
                    raise ValueError(f"{path}/{name} is not an array of numbers, so a store cannot hold it. Drop it.")
                writer = self.array(f"{path}/{name}".lstrip("/"), variable.dims, variable.shape, variable.dtype)
                dim = variable.dims[writer.axis]
                for key in pieces(variable, {dim: writer.step}, writer.written):
                    writer.append(key[dim].start, variable.isel(key).values)

    def finish(self) -> None:
        """List every array in the root document, and seal that with a checksum."""
        import zarr

        root = self._location.read_root()
        if root is None or root["attributes"]["store_id"] != self._format.store_id:
            raise StoreError(f"Store {self.name!r} was replaced or removed while it was written. Make the call again.")
        if is_finished(root):  # by another writer of the same recording
            return
        for path, node in self._outline.members(max_depth=None):
            if isinstance(node, zarr.Group):
                self._location.write(f"{path}/{ROOT}", self._documents[f"{path}/{ROOT}"].to_bytes().decode())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")
            zarr.consolidate_metadata(self._outline.store, zarr_format=3)
        root["consolidated_metadata"] = json.loads(self._documents[ROOT].to_bytes())["consolidated_metadata"]
        if self._format.is_stamped:
            root["attributes"]["store_nodes"] = sorted(self._outline.keys())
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
