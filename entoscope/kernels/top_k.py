"""The exact k largest values of each row, gathered tile by tile. Ties go to the lower column."""

import math

import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor

_LOW_BITS = 2**32 - 1
_EMPTY = torch.iinfo(torch.int64).min


class RunningTopK:
    """Searches only those blocks of a tile whose maximum can enter the top k. Feed it tiles from left to right."""

    def __init__(self, rows: int, k: int, device: torch.device) -> None:
        self.k = k
        self._keys = torch.full((rows, k), _EMPTY, device=device)

    def update(self, tile: Float[Tensor, "row column"], start: int) -> Int[Tensor, "row 1"]:
        """Take in the columns from `start` on, and return where in the tile each row has its maximum."""
        peaks = block_maxima(tile, at_least=8 * self.k)
        floor = self._floor(peaks, start)
        row, block = (peaks > floor).nonzero(as_tuple=True)
        if len(row):
            column = _members(block, tile, peaks)
            values = tile[rearrange(row, "hit -> hit 1"), column.clamp(max=tile.shape[1] - 1)]
            hit, member = ((values > floor[row]) & (column < tile.shape[1])).nonzero(as_tuple=True)
            self._merge(row[hit], _pack(values[hit, member], column[hit, member] + start))
        return best_columns(tile, peaks)

    def result(self) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
        """Values and columns, best first."""
        return _values(self._keys), _LOW_BITS - (self._keys & _LOW_BITS)

    def _floor(self, peaks: Float[Tensor, "row block"], start: int) -> Float[Tensor, "row 1"]:
        """What a value must exceed to be worth keeping."""
        if start >= self.k:
            return _values(self._keys[:, -1:])
        lowest = torch.full_like(peaks[:, :1], -math.inf)
        if peaks.shape[1] < self.k:
            return lowest
        return torch.nextafter(peaks.topk(self.k).values[:, -1:], lowest)

    def _merge(self, row: Int[Tensor, " found"], keys: Int[Tensor, " found"]) -> None:
        slot = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
        found = keys.new_full((len(self._keys), int(slot.max()) + 1), _EMPTY)
        found[row, slot] = keys
        self._keys = torch.cat([self._keys, found], dim=1).topk(self.k).values


def block_maxima(tile: Float[Tensor, "row column"], at_least: int = 1) -> Float[Tensor, "row block"]:
    """Block b is the columns b, b + blocks, ...: interleaved, so that the reduction vectorises."""
    blocks = min(tile.shape[1], max(math.ceil(tile.shape[1] / 32), at_least))
    extra = tile.shape[1] % blocks
    peaks = reduce(tile[:, : tile.shape[1] - extra], "row (member block) -> row block", "max", block=blocks)
    if extra:
        peaks = torch.cat([torch.maximum(peaks[:, :extra], tile[:, -extra:]), peaks[:, extra:]], dim=1)
    return peaks


def best_columns(tile: Float[Tensor, "row column"], peaks: Float[Tensor, "row block"]) -> Int[Tensor, "row 1"]:
    """An argmax of each row, searching its best block alone."""
    column = _members(peaks.max(1).indices, tile, peaks).clamp(max=tile.shape[1] - 1)
    return column.gather(1, tile.gather(1, column).max(1, keepdim=True).indices)


def _members(block: Int[Tensor, " n"], tile: Tensor, peaks: Tensor) -> Int[Tensor, "n member"]:
    """The columns of each block. The last may lie past the tile."""
    return rearrange(block, "n -> n 1") + torch.arange(0, tile.shape[1], peaks.shape[1], device=tile.device)


def _pack(values: Float[Tensor, " n"], columns: Int[Tensor, " n"]) -> Int[Tensor, " n"]:
    """Integers that sort by value, then by lower column."""
    return _flip_negatives((values + 0.0).view(torch.int32)).long() << 32 | (_LOW_BITS - columns)  # -0.0 becomes 0.0


def _values(keys: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    values = _flip_negatives((keys >> 32).int()).view(torch.float32)
    return values.masked_fill(keys == _EMPTY, -math.inf)


def _flip_negatives(bits: Int[Tensor, "*batch"]) -> Int[Tensor, "*batch"]:
    """Makes a float's bits sort as the float does. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
