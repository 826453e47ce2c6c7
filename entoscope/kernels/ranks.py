"""The rank of chosen tokens in each row, counted tile by tile or found by a sort. Ties go to the lower token."""

import math

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.product import Product

MANY_TARGETS = 256  # from here on, one sort of the vocabulary is quicker than a count for each target


class RunningRanks:
    def __init__(self, logits: Product, targets: Int[Tensor, "row target"]) -> None:
        self._targets = targets
        tokens, index = targets.unique(return_inverse=True)
        # A product of very few columns rounds differently, which would break exact ties.
        self._logits = logits(functional.pad(tokens, (0, -len(tokens) % 64))).gather(1, index)
        self._just_below = torch.nextafter(self._logits, torch.full_like(self._logits, -math.inf))
        self._ranks = torch.zeros_like(self._logits)

    def update(self, tile: Float[Tensor, "row column"], start: int) -> None:
        """Count the tokens of this tile that come before each target."""
        width = tile.shape[1]
        column = self._targets - start
        inside = (column >= 0) & (column < width)
        row, target = inside.nonzero(as_tuple=True)
        tile[row, column[row, target]] = self._logits[row, target]  # one value for a token, however it was rounded
        bar = torch.where(column >= width, self._just_below, self._logits)
        ahead = torch.empty_like(tile)  # summing floats is several times faster than summing booleans
        for i, straddles in enumerate(inside.any(0).tolist()):
            self._ranks[:, i] += torch.gt(tile, bar[:, i : i + 1], out=ahead).sum(1)
            if straddles:
                self._count_ties(tile, column[:, i], inside[:, i], i, ahead)

    def result(self) -> tuple[Float[Tensor, "row target"], Float[Tensor, "row target"]]:
        """The targets' logits and ranks."""
        return self._logits, self._ranks

    def _count_ties(self, tile: Tensor, column: Tensor, inside: Tensor, target: int, scratch: Tensor) -> None:
        equal = torch.eq(tile, self._logits[:, target : target + 1], out=scratch)
        (row,) = (inside & (equal.sum(1) > 1)).nonzero(as_tuple=True)
        if len(row):
            earlier = torch.arange(tile.shape[1], device=tile.device) < rearrange(column[row], "row -> row 1")
            self._ranks[row, target] += (equal[row] * earlier).sum(1)


class SortedRanks:
    """`RunningRanks` for many targets. It holds all the logits of its rows, so give it few."""

    def __init__(self, vocab: int, targets: Int[Tensor, "row target"]) -> None:
        self._targets = targets
        self._logits = torch.empty(len(targets), vocab, dtype=torch.float32, device=targets.device)

    def update(self, tile: Float[Tensor, "row column"], start: int) -> None:
        self._logits[:, start : start + tile.shape[1]] = tile + 0.0  # -0.0 ties with 0.0

    def result(self) -> tuple[Float[Tensor, "row target"], Float[Tensor, "row target"]]:
        order = self._logits.argsort(dim=1, descending=True, stable=True)
        places = torch.arange(order.shape[1], dtype=torch.float32, device=order.device).expand_as(order)
        ranks = torch.empty_like(self._logits).scatter_(1, order, places)
        return self._logits.gather(1, self._targets), ranks.gather(1, self._targets)
