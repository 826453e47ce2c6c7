"""The exact k largest values of each row, gathered tile by tile. Ties go to the lower column."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.blocks import Blocks

_LOW_BITS = 2**32 - 1
_EMPTY = torch.iinfo(torch.int64).min


class RunningTopK:
    """Searches only those blocks of a tile whose maximum can enter the top k. Feed it tiles from left to right."""

    def __init__(self, rows: int, k: int, device: torch.device) -> None:
        self.k = k
        self._keys = torch.full((rows, k), _EMPTY, device=device)

    def update(self, tile: Float[Tensor, "row column"], start: int) -> Int[Tensor, "row 1"]:
        """Take in the columns from `start` on, and return where in the tile each row has its maximum."""
        blocks = Blocks(tile, at_least=8 * self.k)
        if start:
            row, column, values = blocks.above(_values(self._keys[:, -1:]))
        else:
            row, column, values = self._begin(tile, blocks)
        if len(row):
            self._merge(row, _pack(values, column + start))
        return blocks.best_columns()

    def result(self) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
        """Values and columns, best first."""
        return _values(self._keys), _LOW_BITS - (self._keys & _LOW_BITS)

    def _begin(self, tile: Float[Tensor, "row column"], blocks: Blocks) -> tuple[Tensor, Tensor, Tensor]:
        """Keep the first k columns, so that what only ties with them is passed over. Returns the other candidates."""
        first = tile[:, : self.k]
        keys = _pack(first, torch.arange(first.shape[1], device=tile.device))
        self._keys[:, : first.shape[1]] = keys.sort(descending=True).values
        floor = _values(self._keys[:, -1:])
        if blocks.peaks.shape[1] >= self.k:  # nothing below the k-th highest peak can enter
            least = blocks.peaks.topk(self.k).values[:, -1:]
            floor = floor.maximum(torch.nextafter(least, torch.full_like(least, -math.inf)))
        row, column, values = blocks.above(floor)
        (later,) = (column >= self.k).nonzero(as_tuple=True)
        return row[later], column[later], values[later]

    def _merge(self, row: Int[Tensor, " found"], keys: Int[Tensor, " found"]) -> None:
        slot = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
        found = keys.new_full((len(self._keys), int(slot.max()) + 1), _EMPTY)
        found[row, slot] = keys
        self._keys = torch.cat([self._keys, found], dim=1).topk(self.k).values


def _pack(values: Float[Tensor, "*batch n"], columns: Int[Tensor, " n"]) -> Int[Tensor, "*batch n"]:
    """Integers that sort by value, then by lower column."""
    return _flip_negatives((values + 0.0).view(torch.int32)).long() << 32 | (_LOW_BITS - columns)  # -0.0 becomes 0.0


def _values(keys: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    values = _flip_negatives((keys >> 32).int()).view(torch.float32)
    return values.masked_fill(keys == _EMPTY, -math.inf)


def _flip_negatives(bits: Int[Tensor, "*batch"]) -> Int[Tensor, "*batch"]:
    """Makes a float's bits sort as the float does. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
