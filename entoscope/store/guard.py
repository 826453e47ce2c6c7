"""A read-only zarr store that raises where zarr would give fill values or a nameless error."""

import time
from typing import Any

import google_crc32c
from zarr.storage import WrapperStore

from entoscope.store.format import is_ours
from entoscope.store.location import ROOT, Location, StoreError


class GuardedStore(WrapperStore):
    def __init__(self, store: Any, location: Location, store_id: str) -> None:
        super().__init__(store)
        self._location, self._store_id = location, store_id
        self._confirmed_at = 0.0

    def _with_store(self, store: Any) -> "GuardedStore":
        return GuardedStore(store, self._location, self._store_id)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if "/c/" not in key or not is_ours(key):
            return value
        await self._confirm_identity(prototype)
        if value is None:
            raise self._location.damaged(f"the chunk {key} is missing")
        data = value.as_numpy_array()
        if len(data) <= 4 or google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:].tobytes(), "little"):
            raise self._location.damaged(f"the chunk {key} is truncated or altered, and fails its checksum")
        return value

    async def _confirm_identity(self, prototype: Any) -> None:
        """Another store's chunks would pass their checksums. Over a network, look at most once a second."""
        if not self._location.is_local and time.time() < self._confirmed_at + 1:
            return
        root = await self._store.get(ROOT, prototype)
        if root is None or self._store_id.encode() not in root.to_bytes():
            raise replaced(self._location)
        self._confirmed_at = time.time()


def replaced(location: Location) -> StoreError:
    return StoreError(f"Store {location.name!r} was replaced or removed after it was opened. Open it again.")
