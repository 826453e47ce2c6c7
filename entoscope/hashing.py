"""Short hashes."""

from typing import Any

import xxhash


def digest(*parts: Any) -> str:
    """A short hash of strings and contiguous buffers."""
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(xxhash.xxh3_128_digest(part.encode() if isinstance(part, str) else part))
    return state.hexdigest()
