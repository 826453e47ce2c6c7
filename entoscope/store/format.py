"""What marks a tree as a cache, in memory or stored, and says what made it."""

import functools
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import xarray as xr

FORMAT = 1
NODES = ("activations", "readout", "states", "sublayers", "tokens", "vocabulary", "weights")


def require_cache(cache: Any) -> None:
    if not isinstance(cache, xr.DataTree) or "entoscope_format" not in cache.attrs:
        raise ValueError(f"A {type(cache).__name__} was given as the cache. Pass the result of record or open_cache.")


def is_ours(path: str) -> bool:
    return path.partition("/")[0] in NODES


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
