"""The exact k largest values of each row, gathered tile by tile. Ties go to the lower column."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.blocks import Blocks

_LOW_BITS = 2**32 - 1
_EMPTY = torch.iinfo(torch.int64).min


class RunningTopK:
    """Keeps those blocks of each tile whose maximum may be in the top k, and searches them once, at the end.

    Feed it tiles from left to right, each in blocks of these `columns`.
    """

    def __init__(self, k: int, columns: Int[Tensor, "block member"]) -> None:
        self._k, self._columns = k, columns
        self._peaks: Tensor  # k of the highest, when the bar was last raised
        self._lately: Tensor  # the highest since then, for each place that a block has in a tile
        self._to_beat: Tensor
        self._values: Tensor  # of the blocks that are kept
        self._places: Tensor  # the row and first column of each
        self._count = self._passed = 0

    def update(self, blocks: Blocks, start: int) -> None:
        if not start:
            self._begin(blocks.tile)
        peaks, lately = blocks.peaks, self._lately[:, : blocks.peaks.shape[1]]
        torch.maximum(lately, peaks, out=lately)
        wanted = peaks > self._to_beat
        self._passed += int(wanted.count_nonzero())
        if self._passed > self._peaks.numel():
            wanted &= peaks >= self._raise_bar()
        row, block = wanted.nonzero(as_tuple=True)
        self._keep(blocks.open(row, block), torch.stack([row, self._columns[block, 0] + start], 1))

    def _raise_bar(self) -> Float[Tensor, "row 1"]:
        """This costs more than opening a few blocks in vain, so it waits until about k a row have passed the bar."""
        self._peaks = torch.cat([self._peaks, self._lately], 1).topk(self._k, sorted=False).values
        self._lately.fill_(-math.inf)
        self._passed = 0
        least = self._peaks.amin(1, keepdim=True)
        self._to_beat = self._to_beat.maximum(least)  # k earlier columns reach it, and they win a tie
        return least

    def _begin(self, tile: Float[Tensor, "row column"]) -> None:
        """The first k columns are always candidates, so that a row of ties has no others."""
        self._first = tile[:, : self._k].clone()
        self._peaks = tile.new_full((len(tile), self._k), -math.inf)
        self._lately = tile.new_full((len(tile), len(self._columns)), -math.inf)
        self._to_beat = (self._first if tile.shape[1] >= self._k else self._peaks).amin(1, keepdim=True)
        room = 4 * self._k * len(tile)
        self._values, self._places = tile.new_empty(room, self._columns.shape[1]), self._columns.new_empty(room, 2)

    def _keep(self, values: Float[Tensor, "n member"], places: Int[Tensor, "n 2"]) -> None:
        """In room that was set aside: a lasting allocation for each tile would stop the heap from reusing tiles."""
        stop = self._count + len(values)
        if stop > len(self._values):
            rooms = self._values, self._places
            self._values, self._places = (torch.cat([room, room.new_empty(stop, room.shape[1])]) for room in rooms)
        self._values[self._count : stop], self._places[self._count : stop] = values, places
        self._count = stop

    def result(self) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
        """Values and columns, best first."""
        if self._passed:
            self._raise_bar()
        values, (row, start) = self._values[: self._count], self._places[: self._count].T
        floor = self._to_beat.clamp(min=torch.finfo(values.dtype).min)  # above the padding
        hit, member = (values >= floor[row]).nonzero(as_tuple=True)
        column, seen = start[hit] + self._columns[0, member], self._first.shape[1]
        keys = _pack(values[hit, member], column).masked_fill_(column < seen, _EMPTY)
        first = _pack(self._first, torch.arange(seen, device=row.device))
        best = torch.cat([first, _by_row(keys, row[hit], len(first), self._k)], 1).topk(self._k).values
        return _values(best), _LOW_BITS - (best & _LOW_BITS)


def _by_row(keys: Int[Tensor, " found"], row: Int[Tensor, " found"], rows: int, least: int) -> Int[Tensor, "row slot"]:
    row, order = row.sort()
    slot = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    table = keys.new_full((rows, max(int(slot.max()) + 1 if len(row) else 0, least)), _EMPTY)
    table[row, slot] = keys[order]
    return table


def _pack(values: Float[Tensor, "*batch n"], columns: Int[Tensor, " n"]) -> Int[Tensor, "*batch n"]:
    """Integers that sort by value, then by lower column."""
    return _flip_negatives((values + 0.0).view(torch.int32)).long() << 32 | (_LOW_BITS - columns)  # -0.0 becomes 0.0


def _values(keys: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    values = _flip_negatives((keys >> 32).int()).view(torch.float32)
    return values.masked_fill(keys == _EMPTY, -math.inf)


def _flip_negatives(bits: Int[Tensor, "*batch"]) -> Int[Tensor, "*batch"]:
    """Makes a float's bits sort as the float does. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
