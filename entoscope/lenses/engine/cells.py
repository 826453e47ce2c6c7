"""Walking an array of any shape in blocks of bounded size. A cell is one vector to be read."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr

from entoscope.cache.selectors import as_slice
from entoscope.kernels.devices import to_tensor
from entoscope.kernels.projections import Parts
from entoscope.lenses.summing import AXES, Summing

Box = dict[Hashable, slice]


class Slab(NamedTuple):
    """Rows that share their weights."""

    values: torch.Tensor  # [row, head, neuron], then d_model if the array has it
    cells: np.ndarray  # [row, head part, neuron part]: flat indices into the result, -1 where none is wanted
    labels: dict[str, np.ndarray]  # of the layer, heads and neurons, where the array has them


class Cells:
    """Splits the dimensions into outer ones (along which the weights change), rows, and head and neuron."""

    def __init__(self, x: xr.DataArray, summing: Summing, device: torch.device, *, by_weights: bool) -> None:
        self._x, self._summing, self._device = x, summing, device
        self.sizes = summing.sizes(x)
        self.count = math.prod(self.sizes.values())
        coords = x.coords.variables
        self._labels = {name: coords[name] for name in ("layer", *AXES) if by_weights and name in coords}
        for name, label in self._labels.items():
            if crossed := [dim for dim in label.dims if dim in AXES and dim != name]:
                raise ValueError(
                    f"This array's {name} changes along {crossed[0]}, so its {crossed[0]}s do not share their weights. "
                    f"Give that dimension another name, as in .swap_dims({crossed[0]}='unit')."
                )
        varying = {"layer", "expert", *(dim for label in self._labels.values() for dim in label.dims)}
        free = [dim for dim in self.sizes if dim not in AXES]
        self._outer, self._rows = [dim for dim in free if dim in varying], [dim for dim in free if dim not in varying]
        self._by_weights = by_weights
        self.wanted = np.ones(tuple(self.sizes.values()), dtype=bool)
        for name, keep in (("input_token", lambda token: token >= 0), ("_where", lambda where: where)):
            if name in coords and set(coords[name].dims) <= set(self.sizes):
                self.wanted &= keep(coords[name]).set_dims(self.sizes).values

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[dim] for dim in self._rows)

    @property
    def rank(self) -> int:
        """How many of the input's numbers make up a cell, at most."""
        return math.prod(max(map(len, parts)) for parts in self._summing.parts.values())

    def parts(self, axis: str) -> Parts:
        if axis not in self._summing.parts:
            return None
        spans = map(as_slice, self._summing.parts[axis])
        return [span if isinstance(span, slice) else torch.from_numpy(span).to(self._device) for span in spans]

    def per_cell(self, name: str, cells: np.ndarray) -> np.ndarray:
        """The value of one of the input's coordinates at each of `cells`."""
        values = self._x[name].variable.set_dims(self.sizes).values
        return values[np.unravel_index(cells, values.shape)] if self.sizes else np.full(len(cells), values)

    def blocks(self, *, cell_width: int, budget: int, most_rows: int) -> Iterator[list[Slab]]:
        """Blocks that hold at most about `budget` numbers, going in or coming out."""
        whole = {dim: slice(0, size) for dim, size in self.sizes.items()}
        for box in self._split(whole, cell_width, budget, most_rows):
            yield list(self._slabs(box))

    def _split(self, box: Box, cell_width: int, budget: int, most_rows: int) -> Iterator[Box]:
        """Shrink the box around its wanted cells, so that padding is not even read, and halve it until it fits."""
        wanted = self.wanted[tuple(box.values())]
        if not wanted.any():
            return
        for axis, (dim, span) in enumerate(list(box.items())):
            used = np.flatnonzero(wanted.any(tuple(other for other in range(wanted.ndim) if other != axis)))
            box = box | {dim: slice(span.start + int(used[0]), span.start + int(used[-1]) + 1)}
        sizes = {dim: span.stop - span.start for dim, span in box.items()}
        numbers_in = math.prod(size if dim not in self._cuttable else sizes[dim] for dim, size in self._x.sizes.items())
        too_big = max(numbers_in, math.prod(sizes.values()) * cell_width) > budget
        long = math.prod(sizes[dim] for dim in self._rows) > most_rows
        order = self._rows if long else self._cuttable
        cut = next((dim for dim in order if sizes[dim] > 1), None) if too_big else None
        if cut is None:
            yield box
            return
        middle = box[cut].start + sizes[cut] // 2
        for half in (slice(box[cut].start, middle), slice(middle, box[cut].stop)):
            yield from self._split(box | {cut: half}, cell_width, budget, most_rows)

    @property
    def _cuttable(self) -> list[Hashable]:
        kept = [axis for axis in AXES if axis in self.sizes and axis not in self._summing.parts]
        return [*self._outer, *kept, *self._rows]

    def _slabs(self, box: Box) -> Iterator[Slab]:
        spans = {dim: box[dim] for dim in self._cuttable}
        tail = (*AXES, "d_model") if "d_model" in self._x.dims else AXES
        piece = self._x.variable.isel(spans)
        values = self._fold(piece.values, piece.dims, tail)
        grids = np.ix_(*(np.arange(span.start, span.stop) for span in box.values()))
        flat = np.ravel_multi_index(grids, self.wanted.shape) if box else 0
        cells = self._fold(np.where(self.wanted[tuple(box.values())], flat, -1), list(box), AXES)
        outer_sizes = {dim: piece.sizes[dim] for dim in self._outer}
        labels = {
            name: label.isel(spans, missing_dims="ignore")
            .set_dims(outer_sizes | ({name: piece.sizes[name]} if name in AXES and name in piece.dims else {}))
            .values.reshape(len(values), -1)
            for name, label in self._labels.items()
        }
        for i in range(len(values)):
            rows = np.flatnonzero((cells[i] >= 0).any((1, 2)))
            if len(rows):
                span, here = as_slice(rows), {name: label[i].copy() for name, label in labels.items()}
                yield Slab(to_tensor(values[i][span], self._device), cells[i][span], here)

    def _fold(self, values: np.ndarray, dims: Sequence[Hashable], tail: Sequence[str]) -> np.ndarray:
        """`[outer, row, *tail]`. The axes are known only at run time, so einops cannot name them."""
        groups: list[list[Any]] = [self._outer, self._rows, *([dim] if dim in dims else [] for dim in tail)]
        if not self._by_weights:
            groups[:2] = [[], [dim for dim in dims if dim not in tail]]
        sizes = dict(zip(dims, values.shape, strict=True))
        values = values.transpose([list(dims).index(dim) for group in groups for dim in group])
        return values.reshape([math.prod(sizes[dim] for dim in group) for group in groups])
