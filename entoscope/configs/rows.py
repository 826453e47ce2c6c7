"""The rows that a locator names, given the sizes of a model and a prompt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from entoscope.cache import selectors
from entoscope.configs.locator import ModelLocatorConfig, Term

MOST_ROWS = 10_000_000

Choice = int | tuple[int, ...]  # an index, or indices that are summed


class Extent(NamedTuple):
    """An axis's size, and the indices along it that can be read."""

    size: int
    held: np.ndarray


@dataclass(frozen=True)
class Rows:
    """For each axis that is not wholly summed: the choices along it, and which of them each row takes."""

    choices: dict[str, list[Choice]]
    codes: dict[str, np.ndarray]
    location: list[str]

    def __len__(self) -> int:
        return len(next(iter(self.codes.values())))

    def labels(self, axis: str) -> np.ndarray:
        """A label for each choice: its index, or the list as text."""
        choices = self.choices[axis]
        if not self.sums(axis):
            return np.array(choices)
        return np.array([str(list(c) if isinstance(c, tuple) else c) for c in choices], dtype=object)

    def sums(self, axis: str) -> bool:
        return any(isinstance(choice, tuple) for choice in self.choices[axis])

    def index(self) -> pd.DataFrame:
        columns = {axis: self.labels(axis)[self.codes[axis]] for axis in self.location}
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self)))


def find_rows(source: ModelLocatorConfig, extents: Mapping[str, Extent]) -> Rows:
    location = list(map(str, source.location))
    if source.coordinates is not None:
        return _listed_rows(source.coordinates, extents, location)
    groups = {str(axis): _choice(str(axis), value, extents) for axis, value in (source.group or {}).items()}
    free = [axis for axis in location if axis not in groups]
    pinned = [axis for axis in ("layer", "position") if axis in extents and axis not in (*location, *groups)]
    columns = _matching(source.terms or [{}], free, pinned, extents)
    count = len(next(iter(columns.values()))) if columns else 1
    choices: dict[str, list[Choice]] = {axis: [choice] for axis, choice in groups.items()}
    codes = {axis: np.zeros(count, dtype=np.int64) for axis in groups}
    for axis, column in columns.items():
        codes[axis], unique = pd.factorize(column, sort=True)
        choices[axis] = unique.tolist()
    return Rows(choices, codes, location)


def _listed_rows(places: list[Any], extents: Mapping[str, Extent], location: list[str]) -> Rows:
    choices, codes = {}, {}
    for axis in (axis for axis in extents if any(axis in place for place in places)):
        taken = [_choice(axis, place.get(axis, {"range": [0, -1]}), extents) for place in places]
        choices[axis] = list(dict.fromkeys(taken))
        numbers = {choice: i for i, choice in enumerate(choices[axis])}
        codes[axis] = np.array([numbers[choice] for choice in taken])
    return Rows(choices, codes, location)


def _choice(axis: str, value: Any, extents: Mapping[str, Extent]) -> Choice:
    members = _held_indices(axis, value, extents[axis]).tolist()
    return members[0] if len(members) == 1 else tuple(members)


def _indices(axis: str, value: Any, size: int) -> np.ndarray:
    if not isinstance(value, Mapping):
        return np.unique(selectors.resolve(axis, value, size))
    first, last = selectors.resolve(axis, value["range"], size)
    if first > last:
        raise ValueError(f"The {axis} range {value['range']} is empty, so it matches no row. Put the lower end first.")
    return np.arange(first, last + 1)


def _held_indices(axis: str, value: Any, extent: Extent) -> np.ndarray:
    indices = _indices(axis, value, extent.size)
    if len(extent.held) < extent.size:
        selectors.locate(axis, indices, extent.held)
    return indices


def _matching(
    terms: list[Term], free: list[str], pinned: list[str], extents: Mapping[str, Extent]
) -> dict[str, np.ndarray]:
    """The index along each axis of every row that matches a term, in order."""
    axes = [*free, *pinned]
    if not axes:
        return {}
    shape = [extents[axis].size for axis in axes]
    found: list[np.ndarray] = []
    for term in terms:
        box = [_held_indices(a, term[a], extents[a]) if a in term else extents[a].held for a in axes]
        count = math.prod(map(len, box))
        _require_few(count, MOST_ROWS * (50 if "not" in term else 1))
        kept = _matches(term, dict(zip(axes, np.ix_(*box), strict=True)), extents)
        kept = np.broadcast_to(kept, tuple(map(len, box)))
        _require_few(int(np.count_nonzero(kept)), MOST_ROWS)
        found.append(np.ravel_multi_index([side[i] for side, i in zip(box, kept.nonzero(), strict=True)], shape))
        if sum(map(len, found)) > MOST_ROWS:
            found = [_union(found)]
            _require_few(len(found[0]), MOST_ROWS)
    flat = _union(found)
    if not len(flat):
        raise ValueError(f"The filter {terms} matches no row. Loosen it.")
    if not np.diff(flat // math.prod(shape[len(free) :])).all():
        raise ValueError(
            f"The filter gives one row several values of {' or '.join(pinned)}, and a lens reads one. "
            "Put that axis in location."
        )
    return dict(zip(axes, np.unravel_index(flat, shape), strict=True))


def _union(sorted_parts: list[np.ndarray]) -> np.ndarray:
    merged = np.sort(np.concatenate(sorted_parts), kind="stable")
    return merged[np.diff(merged, prepend=-1) > 0]


def _matches(term: Term, grid: Mapping[str, np.ndarray], extents: Mapping[str, Extent]) -> np.ndarray:
    kept = np.array(True)
    for key, value in term.items():
        if key == "not":
            kept = kept & ~_matches(value, grid, extents)
        else:
            kept = kept & np.isin(grid[key], _indices(key, value, extents[key].size))
    return kept


def _require_few(count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"This run covers {count:,} rows, and the limit is {MOST_ROWS:,}. Narrow it with a filter.")
