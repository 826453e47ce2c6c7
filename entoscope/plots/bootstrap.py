"""A mean, and how sure it is."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from einops import rearrange

_RESAMPLES = 2000


def mean_with_band(values: xr.DataArray, dims: Sequence[str]) -> xr.DataArray:
    """The mean of all that is not NaN and its 95% percentile bootstrap interval, over `bound`: mean, low, high.

    The tokens of one prompt are not independent, so whole prompts are drawn; without them, the first of `dims`.
    """
    unit, values = "prompt" if "prompt" in dims else dims[0], values.astype(float)
    parts = xr.concat([values.fillna(0), values.notnull()], "_part", coords="minimal", compat="override")
    parts = parts.sum([dim for dim in dims if dim != unit]).transpose(unit, "_part", ...)
    table = rearrange(parts.values, "unit part ... -> unit part (...)")
    if "prompt" in values.coords and values["prompt"].dims == (unit,) and unit != "prompt":
        prompts, owners = np.unique(values["prompt"].values, return_inverse=True)
        rows, table = table, np.zeros((len(prompts), *table.shape[1:]))
        np.add.at(table, owners, rows)
    table = table[table[:, 1].any(1)]
    sums, counts, units = table[:, 0], table[:, 1], len(table)
    random, bounds = np.random.default_rng(0), np.full((3, sums.shape[1]), np.nan)
    draws = (np.bincount(random.integers(units, size=units), minlength=units) for _ in range(_RESAMPLES))
    with np.errstate(invalid="ignore"):  # 0 / 0 where there are no values
        bounds[0] = sums.sum(0) / counts.sum(0)
        if (varies := ((counts > 0).sum(0) > 1) & np.isfinite(bounds[0])).any():
            means = np.array([(drawn @ sums) / (drawn @ counts) for drawn in draws])
            bounds[1:, varies] = np.nanquantile(means[:, varies], [0.025, 0.975], axis=0)
    like = parts.sum([unit, "_part"]).expand_dims(bound=3)
    return like.copy(data=bounds.reshape(like.shape)).assign_attrs(units=units)
