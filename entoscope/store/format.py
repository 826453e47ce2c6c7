"""What marks a tree as a cache, in memory or stored, and says what made it."""

import functools
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import xarray as xr

FORMAT = 2
_NODES_OF_FORMAT_1 = ("activations", "readout", "states", "sublayers", "tokens", "vocabulary", "weights")
# What a recording may write. A finished store lists its own in `store_nodes`, so a name added here changes none.
NODES = (*_NODES_OF_FORMAT_1, "edits", "gradients")


def require_cache(cache: Any) -> None:
    if not isinstance(cache, xr.DataTree) or "entoscope_format" not in cache.attrs:
        raise ValueError(f"A {type(cache).__name__} was given as the cache. Pass the result of record or open_cache.")


def is_ours(path: str, root: Mapping[str, Any]) -> bool:
    """Whether `path` is in a node that entoscope wrote to the store of this root document, and not one of a user's."""
    attrs = root["attributes"]
    nodes = _NODES_OF_FORMAT_1 if attrs["entoscope_format"] == 1 else attrs.get("store_nodes", NODES)
    return path.partition("/")[0] in nodes


@functools.cache
def library_versions() -> dict[str, str]:
    def installed(name: str) -> str:
        try:
            return version(name)
        except PackageNotFoundError:
            return "unknown"

    libraries = ("entoscope", "torch", "transformers", "transformer_lens", "xarray", "zarr")
    return {f"{name}_version": installed(name) for name in libraries}


def same_model(a: Any, b: Any) -> bool:
    """Whether two fingerprints agree. One is a hash of weights, then one of settings, which format 1 did not keep."""
    return all(x == y for x, y in zip(str(a).split("-", 1), str(b).split("-", 1), strict=False))
