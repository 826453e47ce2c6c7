"""A zarr store that stamps the chunks it writes, and raises where zarr would give fill values or a nameless error."""

import contextlib
import json
import time
from collections.abc import Container
from typing import Any

from zarr.storage import WrapperStore

from entoscope.store.chunks import ChunkFormat, unsharded
from entoscope.store.format import is_ours
from entoscope.store.location import ROOT, Location, Root, StoreError


class GuardedStore(WrapperStore):
    def __init__(self, store: Any, location: Location, root: Root, existing: Container[str] = ()) -> None:
        """`existing` are the files that a writer found when it began."""
        super().__init__(store)
        self._location, self._root, self._existing = location, root, existing
        self._format = ChunkFormat(root["attributes"])
        self._confirmed_at = 0.0

    def _with_store(self, store: Any) -> "GuardedStore":
        return GuardedStore(store, self._location, self._root, self._existing)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key == ROOT:  # the one that passed its checksum
            return prototype.buffer.from_bytes(json.dumps(self._unsharded_root()).encode())
        with self._location.reaching():
            value = await self._store.get(key, prototype, byte_range)
        if "/c/" not in key or not is_ours(key, self._root):
            return value
        fault = "is missing" if value is None else self._format.fault(key, value.as_numpy_array())
        # Without stamps, a replacement's chunks would pass. Over a network, look for one at most once a second.
        is_due = self._location.is_local or time.time() > self._confirmed_at + 1
        if fault or (is_due and not self._format.is_stamped):
            await self._confirm_identity(prototype)
        if fault:
            raise self._location.damaged(f"the chunk {key} {fault}")
        return value[: len(value) - self._format.trailer_bytes]

    async def set(self, key: str, value: Any) -> None:
        if trailer := self._format.trailer(key, value.as_numpy_array()):
            value += value.from_bytes(trailer)
        if not self._location.is_local and key not in self._existing:
            # Of two writers the first wins, so that values never change under a reader. A bucket may also refuse a
            # conditional write that overlaps another, and then either chunk will do.
            with contextlib.suppress(OSError):
                with contextlib.suppress(FileExistsError):
                    await self._store.fs._pipe_file(f"{self._store.path}/{key}", value.to_bytes(), mode="create")
                return
        await self._store.set(key, value)

    def _unsharded_root(self) -> Root:
        listing = self._root["consolidated_metadata"]
        nodes = {
            path: unsharded(node) if is_ours(path, self._root) else node for path, node in listing["metadata"].items()
        }
        return self._root | {"consolidated_metadata": listing | {"metadata": nodes}}

    async def _confirm_identity(self, prototype: Any) -> None:
        with self._location.reaching():
            root = await self._store.get(ROOT, prototype)
        if root is None or self._format.store_id.encode() not in root.to_bytes():
            raise replaced(self._location)
        self._confirmed_at = time.time()


def replaced(location: Location) -> StoreError:
    return StoreError(f"Store {location.name!r} was replaced or removed after it was opened. Open it again.")
