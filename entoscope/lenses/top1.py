"""Whether a lens's best token is the model's."""

import functools
from typing import Any

import numpy as np
import xarray as xr

from entoscope.kernels.devices import Device, plain_arithmetic, resolve_device
from entoscope.kernels.reducer import Query
from entoscope.kernels.repeats import reduce_distinct
from entoscope.lenses.engine.lazy import map_lazily
from entoscope.lenses.engine.routes import model_readout
from entoscope.lenses.reference import final_states
from entoscope.store.reading import CacheHandle

_STATES_AT_ONCE = 2048


def top1(token: xr.Variable, x: xr.DataArray, reference: CacheHandle, device: Device) -> xr.Variable:
    """Whether the lens's best `token` is the reference's, which is found once for all layers, heads and chunks."""
    rows = x["_final_row"].variable
    if "_where" in x.coords:
        wanted = x["_where"].variable
        rows = rows.where(wanted.any([dim for dim in wanted.dims if dim not in rows.dims]), -1)
    find = functools.partial(_best_tokens, reference, device)
    if token.chunks is None:
        best: Any = find(rows.values)
    else:
        best = map_lazily(find, rows.chunk({dim: token.chunksizes[dim] for dim in rows.dims}).data)
    best = xr.Variable(rows.dims, best)
    return (token == best).astype(np.float32).where((token >= 0) & (best >= 0))


@plain_arithmetic()
def _best_tokens(reference: CacheHandle, device: Device, rows: np.ndarray) -> np.ndarray:
    cache, device = reference.get(), resolve_device(device)
    distinct, index = np.unique(rows, return_inverse=True)
    readout, best = model_readout(cache, device), np.empty(len(distinct), np.int64)
    for start in range(0, len(distinct), _STATES_AT_ONCE):
        part = slice(start, start + _STATES_AT_ONCE)
        found = reduce_distinct(final_states(cache, distinct[part], device), readout, Query(1))
        best[part] = found["token"][:, 0].cpu().numpy()
    return best[index.ravel()].reshape(np.shape(rows))
