"""The engine over dask arrays: one task for each chunk, each running the same loop."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache.store.reading import CacheHandle
from entoscope.lenses.engine import Job, compute


def compute_lazily(x: xr.DataArray, cache: xr.DataTree, job: Job) -> dict[str, Any]:
    """`engine.compute`, as dask arrays."""
    import dask.array

    data = x.variable.chunk({dim: -1 for dim in (*job.summing.parts, "d_model") if dim in x.dims}).data
    work = functools.partial(_compute_chunk, x.dims, x.coords.to_dataset().compute(), CacheHandle(cache), job)
    answers = dask.array.map_blocks(_call, data, shared(work), meta=np.empty((0,) * x.ndim, dtype=object))
    sizes, arrays = job.summing.sizes(x), {}
    for name, output in job.outputs(cache).items():
        own = {f"own {dim}": size for dim, size in output.sizes.items()}
        arrays[name] = dask.array.blockwise(
            functools.partial(_pick, name),
            (*map(str, sizes), *own),
            answers,
            tuple(map(str, x.dims)),
            new_axes=own,
            adjust_chunks={dim: sizes[dim] for dim in job.summing.group_names},
            meta=np.empty((0,) * (len(sizes) + len(own)), dtype=output.blank.dtype),
        )
    return arrays


def shared(value: Any) -> Any:
    """`value` as one node of the graph, so that each worker receives it once."""
    import dask

    return dask.delayed(_Box(value), pure=False, traverse=False)


class _Box:
    """Keeps dask from taking a function for a task."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def _call(values: np.ndarray, box: _Box, block_info: Any = None) -> Any:
    return box.function(values, [slice(*span) for span in block_info[0]["array-location"]])


def _compute_chunk(
    dims: tuple[Hashable, ...], coords: xr.Dataset, cache: CacheHandle, job: Job, values: np.ndarray, spans: list[slice]
) -> dict[str, np.ndarray]:
    own = coords.isel(dict(zip(dims, spans, strict=True)), missing_dims="ignore").coords
    return compute(xr.DataArray(values, own, dims), cache.get(), job, progress=False)


def _pick(name: str, answers: Any) -> np.ndarray:
    while isinstance(answers, list):  # dask nests a list for each dimension that was summed
        (answers,) = answers
    return answers[name]
