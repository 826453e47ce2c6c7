"""Rows, as calls of a lens."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache.select import activations, weights
from entoscope.configs.config import LensConfig
from entoscope.configs.rows import Rows
from entoscope.kernels.devices import Device
from entoscope.lenses import lenses

_RESULTS = ("token", "str_token", "logit", "probability")


def read_rows(config: LensConfig, rows: Rows, cache: xr.DataTree, prompt: int, device: Device) -> xr.Dataset:
    """The lens's result over `row` and `top`. It takes one call, unless the rows are scattered thinly."""
    parts = list(_compact_parts(rows, np.lexsort([rows.codes[a] for a in reversed(config.axes) if a in rows.codes])))
    results = [_read_box(config, rows, part, cache, prompt, device) for part in parts]
    order = np.argsort(np.concatenate(parts))
    variables = {name: (("row", "top"), np.concatenate([r[name].values for r in results])[order]) for name in _RESULTS}
    coords: dict[str, Any] = {"top": results[0]["top"].variable, "site": results[0]["site"].variable}
    for name in ("input_token", "input_str_token") if "position" in rows.codes else ():
        coords[name] = "row", np.concatenate([result[name].values for result in results])[order]
    coords |= {axis: ("row", rows.labels(axis)[codes]) for axis, codes in rows.codes.items()}
    return xr.Dataset(variables, coords, results[0].attrs)


def as_grid(result: xr.Dataset, rows: Rows) -> xr.Dataset:
    """`result` over the axes of the location, with blank cells where there is no row; unless most would be blank."""
    shape = [len(rows.choices[axis]) for axis in rows.location]
    cells = np.ravel_multi_index([rows.codes[axis] for axis in rows.location], shape) if shape else np.zeros(1, int)
    if not _is_compact(math.prod(shape), len(rows), 2**18) or len(np.unique(cells)) < len(rows):
        return result
    row = np.full(math.prod(shape), -1)
    row[cells] = np.arange(len(rows))
    place = xr.Variable(rows.location, row.reshape(shape))
    blanks = {"token": -1, "str_token": ""}
    variables = {name: result[name].variable[place].where(place >= 0, blanks.get(name, np.nan)) for name in _RESULTS}
    coords: dict[Any, Any] = {axis: rows.labels(axis) for axis in rows.location}
    for name, coord in result.coords.items():
        if "row" not in coord.dims:
            coords[name] = coord.variable
        elif str(name).startswith("input_") and "position" in rows.location:
            coords[name] = "position", coord.values[np.unique(rows.codes["position"], return_index=True)[1]]
        elif name not in rows.location and (coord.values == coord.values[0]).all():
            coords[name] = coord.variable[0]
    return xr.Dataset(variables, coords, result.attrs)


def _is_compact(cells: int, rows: int, small: int) -> bool:
    return cells <= max(4 * rows, small)


def _compact_parts(rows: Rows, part: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of rows whose bounding box is not much larger than they are."""
    cells = math.prod(len(np.unique(codes[part])) for codes in rows.codes.values())
    # A blank cell costs only its place in the result, but every group in a box is computed.
    if _is_compact(cells, len(part), 2**10 if any(map(rows.sums, rows.codes)) else 2**18):
        yield part
    else:
        for half in np.array_split(part, 2):
            yield from _compact_parts(rows, half)


def _read_box(
    config: LensConfig, rows: Rows, part: np.ndarray, cache: xr.DataTree, prompt: int, device: Device
) -> xr.Dataset:
    selection: dict[str, Any] = {}
    groups, places, sizes = {}, {}, {}
    for axis, codes in rows.codes.items():
        used, places[axis] = np.unique(codes[part], return_inverse=True)
        choices: list[Any] = [rows.choices[axis][code] for code in used]
        if rows.sums(axis):
            groups[axis] = dict(zip(rows.labels(axis)[used], choices, strict=True))
            selection[axis] = np.unique(np.hstack(choices))
        else:
            selection[axis], sizes[axis] = choices, len(used)
    wanted = np.zeros(tuple(sizes.values()), dtype=bool)
    wanted[tuple(places[axis] for axis in sizes)] = True
    if config.reads_weights:
        x = weights(cache, config.site.name, **selection)
    else:
        x = activations(cache, config.site.name, prompt=prompt, **selection)
    settings = {name: value for name, value in vars(config.method).items() if name != "type"}
    result = getattr(lenses, config.method.type)(
        x,
        cache,
        top_k=config.top_k,
        sum_over=[axis for axis in config.site.axes if axis not in rows.codes],
        groups=groups,
        where=xr.DataArray(wanted, dims=list(sizes)),
        device=device,
        **settings,
    )
    return result.isel({axis: xr.Variable("row", place) for axis, place in places.items()})
