"""The cells of a sweep: one for each prompt and each combination of the names in `over`."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.errors import is_integer, summarise
from entoscope.interventions.edits import Cells
from entoscope.interventions.labels import resolved, site_of
from entoscope.interventions.placing import POSITIONS
from entoscope.interventions.runs import Run

MOST_CELLS = 10**8

_OF_RESULTS = ("baseline", "patched", "effect", "text", "token", "str_token", "site", "prompt_length")


class Grid(NamedTuple):
    sizes: dict[Hashable, int]  # `prompt`, then those of `over`
    coords: dict[Hashable, xr.Variable]
    masks: list[xr.Variable]  # a cell is run where all are true

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    def n_wanted(self) -> int:
        return int(self.wanted().sum()) * math.prod(n for dim, n in self.sizes.items() if dim not in self.wanted().dims)

    def wanted(self) -> xr.Variable:
        wanted = xr.Variable("prompt", np.ones(self.sizes["prompt"], bool))
        for mask in self.masks:
            wanted = wanted & mask
        return wanted

    def where(self, mask: Any) -> "Grid":
        if mask is None:
            return self
        if not isinstance(mask, xr.DataArray) or mask.dtype != bool or not set(mask.dims) <= set(self.sizes):
            raise ValueError(
                f"where must be a boolean DataArray over some of {list(self.sizes)}, such as effect > 0.1."
            )
        for dim in (dim for dim in self.sizes if dim in self.coords and dim in mask.coords):
            _require_meeting(dim, mask[dim].values.ravel(), self.coords[dim].values)
        for dim in mask.dims:
            if dim in mask.indexes and dim in self.coords:
                mask = mask.reindex({dim: self.coords[dim].values}, fill_value=False)
            elif mask.sizes[dim] != self.sizes[dim]:
                raise ValueError(
                    f"where has {mask.sizes[dim]} entries along {dim}, and the edit {self.sizes[dim]}. Label both."
                )
        # A label that was selected away still says where the mask is meant.
        chosen = [
            self.coords[dim] == mask[dim].variable
            for dim in self.sizes
            if dim in self.coords and dim in mask.coords and dim not in mask.dims
        ]
        return self._replace(masks=[*self.masks, mask.variable.compute(), *chosen])

    def cells(self, prompts: np.ndarray, most: int) -> Iterator[tuple[np.ndarray, Cells]]:
        """The cells of these prompts, a layer after another: each one's place among `prompts`, and its indices."""
        order = [*sorted(list(self.sizes)[1:], key=lambda dim: dim != "layer"), "prompt"]
        sizes = {dim: self.sizes[dim] for dim in order} | {"prompt": len(prompts)}
        masks = [mask.isel(prompt=prompts, missing_dims="ignore").set_dims(sizes).values for mask in self.masks]
        total, pending = math.prod(sizes.values()), np.zeros(0, np.int64)
        for start in range(0, total, 2**20):
            found = np.arange(start, min(start + 2**20, total))
            for mask in masks:
                found = found[mask.flat[found]]
            pending = np.concatenate([pending, found])
            while len(pending) >= (most if start + 2**20 < total else 1):
                *indices, rows = np.unravel_index(pending[:most], tuple(sizes.values()))
                yield rows, dict(zip(map(str, order), indices, strict=False))
                pending = pending[most:]

    def key(self, prompts: np.ndarray, cells: Cells) -> tuple[np.ndarray, ...]:
        return prompts, *(cells[str(dim)] for dim in list(self.sizes)[1:])


def _require_meeting(dim: Hashable, labels: np.ndarray, held: np.ndarray) -> None:
    """A mask may come from a wider sweep, but not from one that counts another way."""
    missing = set(labels.tolist()) - set(held.tolist())
    from_end = dim in ("layer", "head", "neuron", "expert", *POSITIONS) and any(
        is_integer(i) and i < 0 for i in missing
    )
    if from_end or missing == set(labels.tolist()):
        raise ValueError(
            f"where has {dim} {summarise(labels)}, and the sweep {summarise(held)}. Use the sweep's labels."
        )


def names_in(over: Any) -> tuple[str, ...]:
    names = (over,) if isinstance(over, str) else tuple(over) if isinstance(over, Sequence) else None
    if names is None or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"over={over!r} is not understood. Give distinct names, such as ['layer', 'head'].")
    if "prompt" in names:
        raise ValueError("Each prompt is always measured alone. Leave 'prompt' out of over.")
    if taken := [name for name in names if name in _OF_RESULTS]:
        raise ValueError(f"over names {taken[0]!r}, which results need for themselves. Rename that dimension.")
    return names


def build_grid(arrays: Sequence[xr.DataArray], over: Sequence[str], run: Run) -> Grid:
    """`arrays` have the same labels along the dimensions that they share."""
    lengths = run.lengths
    sizes: dict[Hashable, int] = {"prompt": len(lengths)}
    coords: dict[Hashable, xr.Variable] = {"prompt": xr.Variable("prompt", np.arange(len(lengths)))}
    coords["prompt_length"], masks = xr.Variable("prompt", lengths), []
    for name in over:
        first = next(x for x in arrays if name in x.dims)
        sizes[name] = first.sizes[name]
        along = {key: coord for key, coord in first.coords.variables.items() if coord.dims == (name,)}
        coords |= {
            key: c.to_base_variable() for key, c in along.items() if not str(key).startswith(("placed_", "input_"))
        }
        if name in POSITIONS and name in site_of(first).places:
            counted = [run.along(site_of(x), name) for x in arrays if name in x.dims]
            if len({each is run for each in counted}) > 1:
                raise ValueError(
                    f"The keys of 'cross.pattern' are other tokens than those of 'attn.pattern', so over={name!r} "
                    "cannot go through both. Sweep each in a call of its own."
                )
            masks.append(resolved(coords[name], counted[0]) >= 0)
    coords = {key: coord for key, coord in coords.items() if key not in sizes or coord.dims == (key,)}
    if (count := math.prod(sizes.values())) > MOST_CELLS:
        raise ValueError(
            f"This sweep has {count:,} cells ({' x '.join(f'{n:,} {dim}' for dim, n in sizes.items())}), and the limit "
            f"is {MOST_CELLS:,}. Name fewer dimensions in over, select from the edit, or give fewer prompts at a time."
        )
    return Grid(sizes, coords, masks)


def with_same_labels(arrays: list[xr.DataArray], name: str) -> list[xr.DataArray]:
    """Those that have the dimension, in one order along it."""
    having = [x for x in arrays if name in x.dims]
    if any(x[name].ndim > 1 for x in having):
        raise ValueError(
            f"Each prompt has its own {name} labels. Rename that dimension, say to 'mark', and sweep that."
        )
    first = max(having, key=lambda x: name in x.indexes)
    labels = first[name].values

    def ordered(x: xr.DataArray) -> xr.DataArray:
        if x.sizes[name] == len(labels) and (name not in x.indexes or np.array_equal(x[name].values, labels)):
            return x.assign_coords({name: labels}) if name in first.indexes and name not in x.indexes else x
        if x.sizes[name] == len(labels) == len(set(labels) & set(x[name].values)):
            return x.sel({name: labels})
        raise ValueError(
            f"One edit has {name} {summarise(labels)}, and another {summarise(x[name].values)}, so over={name!r} "
            "cannot go through both. Select the same from each."
        )

    return [ordered(x) if name in x.dims else x for x in arrays]
