"""The rank of chosen tokens in each row, counted tile by tile. Ties go to the lower token."""

import math

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.product import Product


class RunningRanks:
    def __init__(self, logits: Product, targets: Int[Tensor, "row target"]) -> None:
        self._targets = targets
        tokens, index = targets.unique(return_inverse=True)
        # A product of very few columns rounds differently, which would break exact ties.
        self.logits = logits(functional.pad(tokens, (0, -len(tokens) % 64))).gather(1, index)
        self._just_below = torch.nextafter(self.logits, torch.full_like(self.logits, -math.inf))
        self.ranks = torch.zeros_like(self.logits)

    def update(self, tile: Float[Tensor, "row column"], start: int) -> None:
        """Count the tokens of this tile that come before each target."""
        width = tile.shape[1]
        column = self._targets - start
        inside = (column >= 0) & (column < width)
        row, target = inside.nonzero(as_tuple=True)
        tile[row, column[row, target]] = self.logits[row, target]  # one value for a token, however it was rounded
        bar = torch.where(column >= width, self._just_below, self.logits)
        ahead = torch.empty_like(tile)  # summing floats is several times faster than summing booleans
        for i, straddles in enumerate(inside.any(0).tolist()):
            self.ranks[:, i] += torch.gt(tile, bar[:, i : i + 1], out=ahead).sum(1)
            if straddles:
                self._count_ties(tile, column[:, i], inside[:, i], i, ahead)

    def _count_ties(self, tile: Tensor, column: Tensor, inside: Tensor, target: int, scratch: Tensor) -> None:
        equal = torch.eq(tile, self.logits[:, target : target + 1], out=scratch)
        (row,) = (inside & (equal.sum(1) > 1)).nonzero(as_tuple=True)
        if len(row):
            earlier = torch.arange(tile.shape[1], device=tile.device) < rearrange(column[row], "row -> row 1")
            self.ranks[row, target] += (equal[row] * earlier).sum(1)
