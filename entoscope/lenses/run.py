"""Running a job at once or lazily, as the array asks, and labelling the answer."""

from typing import Any

import xarray as xr

from entoscope.cache import ownership
from entoscope.cache.layout import scalar
from entoscope.cache.origins import marked
from entoscope.internals.of_xarray import text_variable
from entoscope.kernels.devices import Device
from entoscope.lenses.engine.lazy import compute_lazily
from entoscope.lenses.engine.loop import Job, compute
from entoscope.lenses.engine.routes import Route
from entoscope.lenses.report import Measures, TokenSets, ask
from entoscope.lenses.summing import Summing
from entoscope.lenses.targets import Targets
from entoscope.lenses.top1 import top1
from entoscope.sites import SITES
from entoscope.store.reading import CacheHandle


def read_vocabulary(
    x: xr.DataArray,
    cache: xr.DataTree,
    route: Route,
    summing: Summing,
    lens: str,
    top_k: int,
    targets: Targets,
    token_sets: TokenSets,
    measures: Measures,
    reference: xr.DataTree | None,
    where: xr.DataArray | None,
    device: Device,
) -> xr.Dataset:
    x, report = ask(x, cache, top_k, targets, token_sets, measures, reference)
    if where is not None:
        x = x.assign_coords(_where=_checked_mask(where, x, summing))
    result = _run(x, cache, Job(route, summing, report, device), model_name=scalar(cache.attrs["model"]))
    result.attrs = {"lens": lens, "model_name": cache.attrs["model"]}
    return result


def read_vectors(x: xr.DataArray, cache: xr.DataTree, route: Route, summing: Summing, device: Device) -> xr.DataArray:
    vectors = _run(x, cache, Job(route, summing, None, device))["vectors"]
    return marked(vectors.rename(x.name).assign_attrs(x.attrs))


def _run(x: xr.DataArray, cache: xr.DataTree, job: Job, **labels: Any) -> xr.Dataset:
    site = SITES.get(str(job.route.site))
    if site and site.through and not (job.route.trusts_labels or ownership.is_unread(x, cache, site)):
        x = ownership.with_prompt_indices(x)
        job = job._replace(sources=list(map(CacheHandle, ownership.sources_of(x, cache, site))))
    stacked = [dim for dim, index in x.indexes.items() if dim in x.dims and index.nlevels > 1]
    levels = {dim: list(x.indexes[dim].names) for dim in stacked}
    x = x.reset_index(stacked) if stacked else x
    arrays: dict[str, Any] = compute(x, cache, job) if x.chunks is None else compute_lazily(x, cache, job)
    dims, outputs = tuple(job.summing.sizes(x)), job.outputs(cache)
    variables = {name: text_variable((*dims, *output.sizes), arrays[name]) for name, output in outputs.items()}
    if job.report and job.report.reference and "top1" in job.report.measures:
        variables["top1"] = top1(variables["token"].isel(top=0), x, job.report.reference, job.device)
    taken = {*variables, *(dim for output in outputs.values() for dim in output.sizes)}
    coords = {name: coord for name, coord in job.summing.coords(x).items() if name not in taken}
    result = xr.Dataset(variables, coords | (job.report.coords if job.report else {}) | labels)
    return result.set_index(levels) if levels else result


def _checked_mask(where: xr.DataArray, x: xr.DataArray, summing: Summing) -> xr.Variable:
    free = [dim for dim in summing.sizes(x) if dim not in summing.parts]
    if not isinstance(where, xr.DataArray) or where.dtype != bool or not set(where.dims) <= set(free):
        raise ValueError(f"where must be a boolean DataArray over some of {free}, such as x['head'] == 3.")
    for name in ("prompt", "position"):
        is_packed = all(name in each.coords and each[name].dims == ("row",) for each in (x, where))
        if is_packed and not x[name].variable.equals(where[name].variable):
            raise ValueError(f"where has other {name}s along row than this array. Select and order both alike.")
    return xr.align(x, where, join="left", fill_value=False, copy=False)[1].variable.compute()
