"""The one loop behind every lens: blocks of cells, through a route, into the kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from einops import rearrange, repeat
from torch import Tensor

from entoscope.cache import layout
from entoscope.cache.ownership import require_own_values
from entoscope.kernels.devices import Device, plain_arithmetic, resolve_device, sized_for
from entoscope.kernels.heads import has_head
from entoscope.kernels.projections import join
from entoscope.kernels.readout import Readout, factoring_pays
from entoscope.kernels.reducer import Query, Reference, reduce_vocabulary
from entoscope.kernels.repeats import reduce_distinct
from entoscope.kernels.sets import Sets
from entoscope.lenses.engine.cells import Cells, Slab
from entoscope.lenses.engine.routes import Projector, Route, model_readout, route_readout
from entoscope.lenses.reference import final_states
from entoscope.lenses.report import Output, Report
from entoscope.lenses.summing import Summing
from entoscope.memory import keep_freed_memory, release_freed_memory, require_memory
from entoscope.progress import progress_bar
from entoscope.sites import SITES
from entoscope.store.reading import CacheHandle

BLOCK_NUMBERS = {"cpu": 2**22, "cuda": 2**25}


class Job(NamedTuple):
    """A reading of the vocabulary or, with no report, the vectors that would be read."""

    route: Route
    summing: Summing
    report: Report | None
    device: Device
    sources: list[CacheHandle] | None = None  # if given, the values must be those that these recorded

    def outputs(self, cache: xr.DataTree) -> dict[str, Output]:
        return self.report.outputs() if self.report else {"vectors": Output({"d_model": cache.attrs["d_model"]})}


def compute(x: xr.DataArray, cache: xr.DataTree, job: Job, progress: bool | None = None) -> dict[str, np.ndarray]:
    """Each of the job's outputs, over the cells' dimensions and then its own."""
    device = resolve_device(job.device)
    outputs, count = job.outputs(cache), math.prod(job.summing.sizes(x).values())
    require_memory(
        count * sum(math.prod(output.sizes.values()) * output.blank.itemsize for output in outputs.values()),
        f"A result of {count:,} rows",
        "Select less, lower top_k, or open a store with chunks= and write the lazy result with to_zarr.",
    )
    keep_freed_memory()
    if job.sources is not None:
        require_own_values(x, [source.get() for source in job.sources], SITES[str(job.route.site)])
    by_weights = "d_model" not in x.dims or job.route.translators is not None
    cells = Cells(x, job.summing, device, by_weights=by_weights)
    flat = {name: np.full((cells.count, *out.sizes.values()), out.blank) for name, out in outputs.items()}
    reader, vocabulary = _Reader(x, cache, job, cells, device), job.report and layout.vocabulary_of(cache)
    bar = progress_bar(progress, "Reading", int(cells.wanted.sum()), " rows")
    with bar, plain_arithmetic():
        for places, answers in reader.answers():
            for name, values in answers.items():
                flat[name][places] = values.cpu().numpy().reshape(len(places), *flat[name].shape[1:])
            if vocabulary:
                flat["str_token"][places] = vocabulary.labels(flat["token"][places])
            bar.update(len(places))
    return {name: values.reshape((*cells.sizes.values(), *values.shape[1:])) for name, values in flat.items()}


class _Reader:
    def __init__(self, x: xr.DataArray, cache: xr.DataTree, job: Job, cells: Cells, device: torch.device) -> None:
        self._cache, self._job, self._cells, self._device = cache, job, cells, device
        self._projector = Projector(job.route, cache, device, cells.parts("head"), cells.parts("neuron"))
        self._kl = bool(job.report and "kl" in job.report.measures)
        affine = job.route.translators is not None and SITES[str(job.route.site)].tuned == "state"
        # KL needs a full product for the final state in any case, and only the plain route shares it between heads.
        self._may_factor = bool(job.report) and "d_model" not in x.dims and not affine and not self._kl
        self._may_factor &= not (job.route.norm and has_head(cache["readout"].attrs))
        self._reduce = (
            reduce_distinct if max(x.sizes.get(dim, 1) for dim in ("prompt", "row")) > 1 else reduce_vocabulary
        )
        self._sets = Sets(job.report.sets, layout.vocab_size(cache), device) if job.report and job.report.sets else None

    def answers(self) -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
        """Flat cell indices, with the outputs for those cells."""
        report, width = self._job.report, self._cache.attrs["d_model"]
        readout = report and route_readout(self._job.route, self._cache, self._device)
        budget = sized_for(self._device, BLOCK_NUMBERS)
        # A cell's answers count too, since a large top_k can outweigh its vector.
        answers = sum(math.prod(output.sizes.values()) for output in self._job.outputs(self._cache).values())
        answers += 0 if report is None or report.row_sets is None else report.row_sets[0].size
        cell_width = max(self._cells.rank if self._factoring_pays(self._cells.rows) else width, answers)
        # With KL a block takes few positions and many layers, which then share each final prediction.
        most_rows = budget // 2**15 if self._kl else budget // 2**10
        for count, block in enumerate(self._cells.blocks(cell_width=cell_width, budget=budget, most_rows=most_rows)):
            if count % 4 == 3:
                release_freed_memory()
            for places, vectors, through in self._rows(block, readout, budget // max(width, answers)):
                if report and through:
                    yield places, self._reduce(vectors, through, self._query(report, places))
                else:
                    yield places, {"vectors": vectors}

    def _factoring_pays(self, rows: int) -> bool:
        return self._may_factor and factoring_pays(rows, self._cells.rank, self._cache.attrs["d_model"])

    def _rows(
        self, block: list[Slab], readout: Readout | None, most: int
    ) -> Iterator[tuple[np.ndarray, Tensor, Readout | None]]:
        """Cells, their rows and the readout for them, by the cheaper of the two routes."""
        places: list[np.ndarray] = []
        vectors: list[Tensor] = []
        for slab in block:
            if readout and self._factoring_pays(len(slab.values)):
                for cells, coefficients, basis in self._projector.subspaces(slab):
                    yield cells, *readout.factored(coefficients, basis)
                continue
            cells = slab.cells.ravel()
            rows = rearrange(self._projector.vectors(slab), "row head neuron d_model -> (row head neuron) d_model")
            places.append(cells[cells >= 0])
            vectors.append(rows if (cells >= 0).all() else rows[torch.from_numpy(cells >= 0)])
            if sum(map(len, places)) >= most:
                yield np.concatenate(places), join(vectors), readout
                places, vectors = [], []
        if places:
            yield np.concatenate(places), join(vectors), readout

    def _query(self, report: Report, places: np.ndarray) -> Query:
        targets = reference = None
        if report.row_targets:
            targets = rearrange(self._ids(self._cells.per_cell("_target", places)), "row -> row 1")
        elif report.targets is not None:
            targets = repeat(self._ids(report.targets), "target -> row target", row=len(places))
        if self._kl and report.reference:
            source = report.reference.get()
            rows, index = np.unique(self._cells.per_cell("_final_row", places), return_inverse=True)
            states = final_states(source, rows, self._device)
            reference = Reference(model_readout(source, self._device), states, self._ids(index))
        row_sets = (
            None if report.row_sets is None else self._ids(report.row_sets[self._cells.per_cell("_sets", places)])
        )
        return Query(report.top_k, targets, self._sets, "entropy" in report.measures, reference, row_sets)

    def _ids(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
