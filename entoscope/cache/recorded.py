"""What a cache recorded at an array's labels, or what the array would be if it were a plain mean."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.views import read_rows
from entoscope.sites import Site

_NUMBERS_AT_ONCE = 2**22

Labels = Mapping[str, np.ndarray]  # each has a block's dimensions, with length 1 where it does not vary


class Recorded:
    def __init__(self, cache: xr.DataTree, site: Site) -> None:
        node = layout.site_node(cache, "activations", site.name)
        self._packed, self._layers = node.variables["activation"], node.variables["layer"].values
        self._axes, self._tokens = (
            {axis: layout.held_units(node, axis) for axis in site.axes},
            Tokens.of(cache, site.name),
        )
        self._offsets = self._tokens.offsets()
        self._group = cache.attrs["n_heads"] // self._axes["head"][1] if site.shared_heads else 1
        self.width = math.prod(self._packed.shape[2:])

    def candidates(self, labels: Labels, values: np.ndarray) -> Iterator[np.ndarray]:
        """What a block of one layer may rightly hold. A missing prompt or position was averaged, or dropped."""
        layer = int(selectors.find(labels["layer"].flat[0], self._layers))
        units = {axis: labels[axis] // (self._group if axis == "head" else 1) for axis in self._axes}
        units |= {axis: selectors.find(units[axis], held) for axis, (held, n) in self._axes.items() if len(held) < n}
        if layer < 0 or any((each < 0).any() for each in units.values()):
            return
        if "prompt" in labels and "position" in labels:
            yield self._at(layer, units, labels["prompt"], labels["position"])
            return
        tokens = np.flatnonzero(self._tokens.kept)
        prompts = np.searchsorted(self._tokens.starts, tokens, side="right") - 1
        positions = tokens - self._tokens.starts[prompts]
        from_end = positions - self._tokens.prompt_lengths[prompts]
        from_end = np.where(from_end < 0, from_end, positions)  # an answer has no negative positions
        if "prompt" in labels:
            yield self._mean(layer, units, labels["prompt"], prompts)
        elif "position" in labels:
            for own in (positions,) * bool(labels["position"].max() >= 0) + (from_end,) * bool(
                labels["position"].min() < 0
            ):
                yield self._mean(layer, units, labels["position"], own)
        else:
            everything = np.zeros((1,) * values.ndim, np.int64)
            for first in (0 * prompts, prompts, positions, from_end):  # at once, or as a mean of means
                _, group, sizes = np.unique(first, return_inverse=True, return_counts=True)
                yield self._mean(layer, units, everything, 0 * prompts, 1 / sizes[group])
        for row in self._rows_holding(layer, units, values):
            for position in [labels["position"]] if "position" in labels else (positions[row], from_end[row]):
                prompt = labels.get("prompt", prompts[row])
                yield self._at(layer, units, *(np.array(each, ndmin=values.ndim) for each in (prompt, position)))

    def _at(self, layer: int, units: Labels, prompts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        tokens = self._tokens
        known = (prompts >= 0) & (prompts < len(tokens.lengths))
        prompts = prompts * known
        index = tokens.index(prompts, np.where(known, tokens.absolute(prompts, positions), -1))
        rows = np.where((index >= 0) & tokens.kept[index], self._offsets[index], -1)
        distinct = np.unique(rows.clip(min=0))
        table = read_rows(self._packed, distinct, layer=np.array([layer]))[0]
        found = _gathered(table, np.searchsorted(distinct, rows), units)
        return found if (rows >= 0).all() else np.where(rows < 0, np.nan, found)

    def _mean(
        self, layer: int, units: Labels, wanted: np.ndarray, own: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """For each of `wanted`, the mean of the rows whose `own` label it is."""
        distinct = np.unique(wanted)
        group = selectors.find(own, distinct)
        weights = np.ones(len(own)) if weights is None else weights
        sums = np.zeros((len(distinct), *self._packed.shape[2:]))
        for rows, values in self._pieces(layer, np.flatnonzero(group >= 0)):
            for each in np.unique(group[rows]):
                inside = group[rows] == each
                sums[each] += np.tensordot(weights[rows[inside]], values[inside], 1)
        totals = np.bincount(group[group >= 0], weights[group >= 0], len(distinct))
        means = (sums.T / np.where(totals > 0, totals, np.nan)).T
        return _gathered(means.astype(np.float32), np.searchsorted(distinct, wanted), units)

    def _rows_holding(self, layer: int, units: Labels, values: np.ndarray) -> Iterator[int]:
        """Some of the rows in which the block's largest number is its unit's."""
        place = np.unravel_index(np.abs(np.nan_to_num(values)).argmax(), values.shape)
        unit = tuple(np.broadcast_to(each, values.shape)[place] for each in units.values())
        for rows, held in self._pieces(layer, np.arange(self._offsets[-1])):
            yield from rows[np.moveaxis(held, 0, -1)[unit] == values[place]][:64].tolist()

    def _pieces(self, layer: int, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        step = max(_NUMBERS_AT_ONCE // self.width, 1)
        for part in (rows[start : start + step] for start in range(0, len(rows), step)):
            yield part, read_rows(self._packed, part, layer=np.array([layer]))[0]


def _gathered(table: np.ndarray, rows: np.ndarray, units: Labels) -> np.ndarray:
    """`table[rows, *units]`, a vector at a time where that is the same."""
    *others, neurons = rows, *units.values()
    is_last = neurons.ndim and neurons.size == neurons.shape[-1] and all(each.shape[-1] == 1 for each in others)
    if not is_last:
        return table[*others, neurons]
    return table[..., selectors.as_slice(neurons.ravel())][*(each[..., 0] for each in others)]
