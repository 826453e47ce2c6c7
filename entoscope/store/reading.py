"""Opening stores, lazily or as dask arrays."""

import functools
import math
import threading
import uuid
from collections.abc import Mapping
from typing import Any

import xarray as xr

from entoscope.hashing import digest
from entoscope.store.format import is_ours, require_cache
from entoscope.store.location import ROOT, Location, Store, StoreError, is_finished, root_checksum
from entoscope.store.numbering import numbered_tree, require_whole

Chunks = int | str | Mapping[str, Any] | None

_CHUNK_BYTES = 2**26
_opening = threading.Lock()


def open_cache(store: Store, *, chunks: Chunks = None) -> xr.DataTree:
    """Open a stored cache. Nothing large is read until it is needed, and no model is.

    With `chunks` (as in xarray: `{}`, `"auto"`, or sizes such as `{"prompt": 100}`), arrays are dask arrays and
    lenses are lazy.

    Example:
        >>> _ = es.record("gpt2", "Hello world", layer=0, store="hello.zarr")
        >>> dict(es.activations(es.open_cache("hello.zarr"), "resid.post").sizes)
        {'prompt': 1, 'layer': 1, 'position': 3, 'neuron': 768}
    """
    location = Location(store)
    cache = _open(location)
    cache.attrs |= {"opened_from": location.url, "opened_as": uuid.uuid4().hex, "opened_layers": _layers(cache)}
    if chunks is None:
        return cache
    known = ("prompt", "layer", "position", "head", "expert", "neuron", "key_position", "d_model")
    if isinstance(chunks, Mapping) and (unknown := [dim for dim in chunks if dim not in known]):
        raise ValueError(f"chunks names the unknown dimension {unknown[0]!r}. Use any of: {', '.join(known)}.")
    cache = cache.map_over_datasets(lambda node: node.chunk("auto", token=cache.attrs["opened_as"] + repr(node)))
    cache.attrs["opened_chunks"] = dict(chunks) if isinstance(chunks, Mapping) else chunks
    return cache


def _open(location: Location, store_id: str | None = None) -> xr.DataTree:
    from entoscope.store.guard import GuardedStore, replaced

    root = location.read_root()
    if root is None:
        if location.exists():
            raise StoreError(
                f"{location.name!r} is not an entoscope store, or has lost its {ROOT}. "
                "Give a path that record or save_cache wrote."
            )
        if location.is_local and location.beside("old").exists():
            raise StoreError(
                f"Store {location.name!r} was being replaced when its writer stopped. Run that call again, or rename "
                f"{str(location.beside('old'))!r} back for the old store."
            )
        raise FileNotFoundError(f"There is no store at {location.name!r}. Check the path, or record one there.")
    attrs = root["attributes"]
    if not is_finished(root):
        raise StoreError(
            f"Store {location.name!r} is unfinished: it is still being written, or its writer was interrupted. "
            "Make the same call again to finish it."
        )
    if attrs["store_checksum"] != root_checksum(root):
        raise location.damaged(f"its {ROOT} was altered, and fails its checksum")
    if store_id not in (None, attrs["store_id"]):
        raise replaced(location)
    guarded: Any = GuardedStore(location.zarr_store(read_only=True), location, root)
    nodes = xr.open_groups(guarded, engine="zarr", zarr_format=3, consolidated=True, decode_cf=False)
    return numbered_tree({path: node for path, node in nodes.items() if path == "/" or is_ours(path[1:], root)})


@functools.lru_cache(maxsize=2)
def _reopen(url: str, store_id: str, opened_as: str) -> xr.DataTree:
    """One lazy cache in each process for each `open_cache` call, so that its weights are read once."""
    cache = _open(Location(url), store_id)
    cache.attrs |= {"opened_from": url, "opened_as": opened_as, "opened_layers": _layers(cache)}
    return cache


def _layers(cache: xr.DataTree) -> str:
    return digest(repr([node.variables["layer"].values.tolist() for node in cache.subtree if "layer" in node.coords]))


def _address(cache: xr.DataTree) -> tuple[str, str, str]:
    return cache.attrs["opened_from"], cache.attrs["store_id"], cache.attrs["opened_as"]


def _is_chunked(cache: xr.DataTree) -> bool:
    return "opened_chunks" in cache.attrs and cache["readout"].variables["unembedding"].chunks is not None


def plain(cache: xr.DataTree) -> xr.DataTree:
    """`cache` without dask, to read from directly."""
    require_cache(cache)
    if not _is_chunked(cache):
        return cache
    for node in cache.subtree:  # the store itself is read, which would pass over a slice
        require_whole(node)
    return CacheHandle(cache).reopened()


class CacheHandle:
    """A cache that crosses between processes as its address, if it has one, and not as its weights."""

    def __init__(self, cache: xr.DataTree) -> None:
        self._cache: xr.DataTree | None = cache
        self._address = _address(cache) if "opened_from" in cache.attrs else None

    @property
    def is_stored(self) -> bool:
        return self._address is not None

    def get(self) -> xr.DataTree:
        return self.reopened() if self._cache is None else self._cache

    def reopened(self) -> xr.DataTree:
        with _opening:
            return _reopen(*self._address or ())

    def __getstate__(self) -> dict[str, Any]:
        # After `cache.sel(layer=...)`, a layer's place in the cache is no longer its place in the store.
        as_stored = self._cache is None or self._cache.attrs.get("opened_layers") == _layers(self._cache)
        return vars(self) | ({"_cache": None} if self.is_stored and as_stored else {})

    def __deepcopy__(self, memo: Any) -> "CacheHandle":
        return self


def chunk_like(x: xr.DataArray, cache: xr.DataTree) -> xr.DataArray:
    """`x` as a dask array, if `cache` was opened with `chunks=`."""
    if not _is_chunked(cache):
        return x
    asked = cache.attrs["opened_chunks"]
    sizes = asked if isinstance(asked, Mapping) else dict.fromkeys(x.dims, asked)
    return chunked(x, {dim: size for dim, size in sizes.items() if dim in x.dims and size != "auto"})


def chunked(x: xr.DataArray, sizes: Mapping[Any, Any], rows: int | None = None) -> xr.DataArray:
    """`x` over dask, its coordinates left in memory. Leading dimensions not in `sizes` are cut to leave `rows`."""
    chunks = dict(x.sizes) | dict(sizes)
    budget = _CHUNK_BYTES // x.dtype.itemsize if rows is None else rows * x.shape[-1]
    for dim in (dim for dim in x.dims[:-1] if dim not in sizes):
        others = [size if isinstance(size, int) and size > 0 else x.sizes[d] for d, size in chunks.items() if d != dim]
        chunks[dim] = max(1, budget // math.prod(others))
    return x.copy(data=x.variable.chunk(chunks, name=f"{x.name}-{uuid.uuid4().hex}").data, deep=False)
