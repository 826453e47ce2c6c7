"""A tile seen as small blocks with their maxima, so that a search need open only a few of them."""

import math

import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

# A block's members lie this far apart, so that neighbouring blocks are reduced together in vector registers. With
# more lanes, torch would share each row between threads.
_LANES = 64
_MOST_MEMBERS = 32


class Blocks:
    def __init__(self, tile: Float[Tensor, "row column"], at_least: int = 1) -> None:
        """There are `at_least` that many blocks, if the tile has that many columns."""
        self._members = min(2 ** int(math.log2(max(tile.shape[1] // at_least, 1))), _MOST_MEMBERS)
        if missing := -tile.shape[1] % (self._members * _LANES):
            tile = functional.pad(tile, (0, missing), value=-math.inf)
        pattern = "row (stretch member lane) -> row stretch member lane"
        self._values = rearrange(tile, pattern, member=self._members, lane=_LANES)
        self.peaks = reduce(self._values, "row stretch member lane -> row (stretch lane)", "max")

    def above(self, floor: Float[Tensor, "row 1"]) -> tuple[Int[Tensor, " n"], Int[Tensor, " n"], Float[Tensor, " n"]]:
        """The row, column and value of all that exceeds its row's `floor`, row after row."""
        row, block = (self.peaks > floor).nonzero(as_tuple=True)
        values, first = self._open(row, block)
        hit, member = (values > floor[row]).nonzero(as_tuple=True)
        return row[hit], first[hit].add_(member, alpha=_LANES), values[hit, member]

    def best_columns(self) -> Int[Tensor, "row 1"]:
        """Where each row has its maximum."""
        block = self.peaks.argmax(1)
        values, first = self._open(torch.arange(len(block), device=block.device), block)
        return rearrange(first.add_(values.argmax(1), alpha=_LANES), "row -> row 1")

    def _open(self, row: Tensor, block: Tensor) -> tuple[Float[Tensor, "n member"], Int[Tensor, " n"]]:
        """The values in these blocks, and the first column of each."""
        stretch, lane = block // _LANES, block % _LANES
        return self._values[row, stretch, :, lane], lane.add(stretch, alpha=self._members * _LANES)
