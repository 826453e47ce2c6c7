"""Which heads and neurons are added into one direction."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import selectors

SumOver = str | Sequence[str] | None
Groups = Mapping[str, Mapping[str, Any]] | None

AXES = ("head", "neuron")


class Summing(NamedTuple):
    """For each axis that is summed or grouped, the places in the input that make up each part."""

    parts: dict[str, list[np.ndarray]]
    group_names: dict[str, list[Hashable]]

    def sizes(self, x: xr.DataArray) -> dict[Hashable, int]:
        """The dimensions of the result: one cell for each vector that is read."""
        sizes = {dim: len(self.parts.get(str(dim), range(size))) for dim, size in x.sizes.items() if dim != "d_model"}
        return {dim: size for dim, size in sizes.items() if dim not in self.parts or dim in self.group_names}

    def coords(self, x: xr.DataArray) -> dict[Hashable, Any]:
        consumed = {*self.parts, "d_model"}
        kept = {
            name: coord
            for name, coord in x.coords.variables.items()
            if not consumed & set(coord.dims) and not str(name).startswith("_")
        }
        return kept | {dim: np.array(names, dtype=object) for dim, names in self.group_names.items()}


def choose_summing(
    x: xr.DataArray, sum_over: SumOver, groups: Groups, sizes: Mapping[str, int], *, whole_by_default: bool
) -> Summing:
    """`sizes` are the model's own, for negative indices and to tell whether every neuron is present."""
    if groups is not None and not (isinstance(groups, Mapping) and all(map(_is_group_table, groups.values()))):
        raise ValueError(f"groups={groups!r} is not understood. Write it as {{'head': {{'name': [6, 9]}}}}.")
    groups = groups or {}
    if sum_over is None and whole_by_default and "neuron" in x.dims and "neuron" not in groups:
        if not np.array_equal(np.sort(label(x, "neuron").values), np.arange(sizes["neuron"])):
            raise ValueError(
                f"This array has {x.sizes['neuron']} of its site's {sizes['neuron']} neurons. Pass sum_over='neuron' "
                "to read what they write together, or sum_over=() to read each alone."
            )
        sum_over = "neuron"
    summed = [sum_over] if isinstance(sum_over, str) else list(sum_over or ())
    for dim in (*summed, *groups):
        if dim not in AXES:
            raise ValueError(f"A lens cannot sum over {dim!r}. Name 'head' or 'neuron', or sum after to_residual.")
        if dim not in x.dims:
            raise ValueError(f"This array has no {dim} dimension to sum over, only {x.dims}. Leave {dim!r} out.")
        if dim in summed and dim in groups:
            raise ValueError(f"{dim!r} is in both sum_over and groups. Leave it out of one.")
    parts = {dim: [np.arange(x.sizes[dim])] for dim in summed}
    for dim, table in groups.items():
        held = label(x, dim).values
        parts[dim] = [_members(dim, members, held, sizes.get(dim, held.max() + 1)) for members in table.values()]
    return Summing(parts, {dim: list(table) for dim, table in groups.items()})


def _is_group_table(table: Any) -> bool:
    return isinstance(table, Mapping) and bool(table) and all(members is not None for members in table.values())


def _members(dim: str, members: Any, held: np.ndarray, size: int) -> np.ndarray:
    return selectors.locate(dim, np.unique(selectors.resolve(dim, members, size)), held, "This array")


def label(x: xr.DataArray, name: str) -> xr.Variable:
    """The `layer`, `head` or `neuron` coordinate by which weights are found."""
    found = x.coords.variables.get(name)
    if found is None or found.dtype.kind not in "iu":
        raise ValueError(
            f"This array has no integer {name!r} label of its own, which is needed to find its weights. A sum of "
            f"different {name}s has none, even if it shows the last one's: take each through to_residual, add those, "
            f"and use readout. If one {name} is meant, give its number in .assign_coords({name}=...), and pass "
            "trust_labels=True."
        )
    return found
