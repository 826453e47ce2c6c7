"""Readings as dask arrays, with one task for each chunk."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import xarray as xr

from entoscope.cache.selectors import as_slice
from entoscope.kernels.devices import Device, plain_arithmetic, resolve_device, to_tensor
from entoscope.lenses.engine.loop import Job, compute
from entoscope.lenses.engine.routes import Route, route_readout
from entoscope.store.reading import CacheHandle, chunked

_VOCAB_CHUNK, _ROW_CHUNK = 8192, 2048
_AT_ONCE = 2**22  # numbers; for fewer, and far fewer logits, a graph of tasks takes longer than they do


def compute_lazily(x: xr.DataArray, cache: xr.DataTree, job: Job) -> dict[str, Any]:
    """`engine.compute`, as dask arrays."""
    import dask.array

    data = x.variable.chunk({dim: -1 for dim in (*job.summing.parts, "d_model") if dim in x.dims}).data
    work = functools.partial(_compute_chunk, x.dims, x.coords.to_dataset().compute(), CacheHandle(cache), job)
    answers = dask.array.map_blocks(_call_on_spans, data, _shared(work), meta=np.empty((0,) * x.ndim, dtype=object))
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


def lazy_logits(x: xr.DataArray, cache: xr.DataTree, route: Route, tokens: np.ndarray, device: Device) -> Any:
    """The logits of `tokens` for vectors over `(..., d_model)`."""
    import dask.array

    work = functools.partial(_logits, CacheHandle(cache), route, device)
    if x.chunks is None and max(x.size, x.size // x.shape[-1] * len(tokens) * 16) <= _AT_ONCE:
        return dask.array.from_array(work(x.values, tokens), chunks=-1, name=False)
    x = chunked(x, {}, rows=_ROW_CHUNK) if x.chunks is None else x.chunk(d_model=-1)
    rows = [f"row {i}" for i in range(x.ndim - 1)]
    columns = _VOCAB_CHUNK * max(1, _ROW_CHUNK // math.prod(x.data.chunksize[:-1]))  # few rows take fewer, wider tasks
    return dask.array.blockwise(
        lambda values, tokens, box: box.function(values, tokens),
        (*rows, "vocab"),
        *(x.data, (*rows, "d_model")),
        *(dask.array.from_array(tokens, chunks=columns), ("vocab",)),
        *(_shared(work), None),
        concatenate=True,
        meta=np.empty((0,) * x.ndim, dtype=np.float32),
    )


def map_lazily(function: Callable[[np.ndarray], np.ndarray], data: Any) -> Any:
    """`function`, which keeps shape and dtype, on each chunk of a dask array."""
    import dask.array

    meta = np.empty((0,) * data.ndim, dtype=data.dtype)
    return dask.array.map_blocks(lambda values, box: box.function(values), data, _shared(function), meta=meta)


def _shared(value: Any) -> Any:
    """`value` as one node of the graph, so that each worker receives it once."""
    import dask

    return dask.delayed(_Box(value), pure=False, traverse=False)


class _Box:
    """Keeps dask from taking a function for a task."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def _call_on_spans(values: np.ndarray, box: _Box, block_info: Any = None) -> Any:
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


@plain_arithmetic()
def _logits(cache: CacheHandle, route: Route, device: Device, values: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    device = resolve_device(device)
    rows = to_tensor(values.reshape(-1, values.shape[-1]), device)
    finite = rows.sum(1).isfinite()
    logits = rows.new_full((len(rows), len(tokens)), torch.nan)
    if finite.any():
        columns = as_slice(tokens)
        product = route_readout(route, cache.get(), device).bind(rows if finite.all() else rows[finite])
        logits[finite] = product(columns if isinstance(columns, slice) else torch.tensor(columns, device=device))
    return logits.cpu().numpy().reshape(*values.shape[:-1], len(tokens))
