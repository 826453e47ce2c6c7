"""The bytes of a chunk's file.

In format 1 they are the values and their CRC-32C. Format 2 adds a stamp, which ties them to one place in one store.
Zarr has no codec for that, but a shard may hold bytes that its index does not point to. So each file is declared a
shard of one chunk, and any zarr reader passes over the stamp. entoscope itself takes off the stamp and the index, and
reads the chunk as it is, which is quicker than reading a shard.
"""

import math
import struct
from collections.abc import Mapping
from typing import Any

import google_crc32c
import numpy as np

from entoscope.hashing import digest

_CRC_BYTES, _STAMP_BYTES, _INDEX_BYTES = 4, 8, 20


class ChunkFormat:
    def __init__(self, attrs: Mapping[Any, Any]) -> None:
        """`attrs` are those of the store's root."""
        self.store_id, self.is_stamped = attrs["store_id"], attrs["entoscope_format"] > 1
        self.trailer_bytes = (_STAMP_BYTES + _INDEX_BYTES) * self.is_stamped

    def file_size(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        return math.prod(shape) * dtype.itemsize + _CRC_BYTES + self.trailer_bytes

    def trailer(self, key: str, chunk: np.ndarray) -> bytes:
        """What follows `chunk`, which ends with its checksum."""
        if not self.is_stamped:
            return b""
        stamp, index = digest(self.store_id, key, chunk[-_CRC_BYTES:]), struct.pack("<QQ", 0, len(chunk))
        return bytes.fromhex(stamp) + index + _crc(index)

    def fault(self, key: str, file: np.ndarray) -> str | None:
        """What is wrong with these bytes as the chunk `key`."""
        end = len(file) - self.trailer_bytes
        if end > _CRC_BYTES and _has_its_crc(file[:end]):
            if file[end:].tobytes() == self.trailer(key, file[:end]):
                return None
            return "belongs to another store or another place in this one, or its stamp was altered"
        return "is truncated or altered, and fails its checksum"


def unsharded(node: dict[str, Any]) -> dict[str, Any]:
    """A node's zarr document, as it is for chunks that have lost their trailers."""
    codec = node.get("codecs", [{}])[0]
    return node | {"codecs": codec["configuration"]["codecs"]} if codec.get("name") == "sharding_indexed" else node


def _has_its_crc(chunk: np.ndarray) -> bool:
    return _crc(chunk[:-_CRC_BYTES]) == chunk[-_CRC_BYTES:].tobytes()


def _crc(data: Any) -> bytes:
    return google_crc32c.value(data).to_bytes(_CRC_BYTES, "little")
