"""A softmax over the whole vocabulary, from one over each tile."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.blocks import Blocks
from entoscope.kernels.devices import has_float64


class Weights(NamedTuple):
    """A tile's softmax, times a factor near 1 for each row."""

    values: Float[Tensor, "row column"]
    peak: Float[Tensor, "row 1"]  # the highest logit
    of_peak: Float[Tensor, "row 1"]  # its weight
    total: Float[Tensor, "row 1"]
    below_peak: Float[Tensor, "row column"] | None  # the logits less the peak, if they were kept
    log_sum: Float[Tensor, "row 1"]  # of their exponentials

    def expected_log(self, under: "Weights", rows: Int[Tensor, " row"] | None = None) -> Float[Tensor, "row 1"]:
        """The mean log of this softmax under those weights, which it overwrites, or under a copy of their `rows`."""
        assert self.below_peak is not None
        values, total = (x if rows is None else x.index_select(0, rows) for x in (under.values, under.total))
        return values.mul_(self.below_peak).sum(1, keepdim=True) / total - self.log_sum


class RunningSoftmax:
    """torch's softmax is its fastest way to a log-sum-exp, but it returns only weights, and the peak's is hard to find.

    So the first column is lent to a copy of the peak. Its weight gives the sum, which is then corrected for the loan.
    """

    def __init__(self) -> None:
        self._peaks: list[Tensor] = []
        self._log_sums: list[Tensor] = []
        self._room: Tensor | None = None

    def update(self, blocks: Blocks, *, keep_tile: bool) -> Weights:
        """The weights take the tile's place, where they stay in cache, unless it is kept for `expected_log`."""
        tile, peak = blocks.tile, blocks.peaks.amax(1, keepdim=True)
        first, values = tile[:, :1] - peak, self._room_for(tile) if keep_tile else tile
        tile[:, :1] = peak
        torch.softmax(tile, 1, out=values)
        of_peak, share = values[:, :1].clone(), first.exp()
        values[:, :1] = of_peak * share
        in_peaks = of_peak.reciprocal().sub_(1).add_(share).clamp_(min=1)
        self._peaks.append(peak)
        self._log_sums.append(in_peaks.log())
        if keep_tile:
            tile.sub_(peak)[:, :1] = first
        return Weights(values, peak, of_peak, of_peak * in_peaks, tile if keep_tile else None, self._log_sums[-1])

    def _room_for(self, tile: Float[Tensor, "row column"]) -> Float[Tensor, "row column"]:
        """The same for each, since fresh memory is slow to touch. No tile is larger than the first."""
        self._room = tile.new_empty(tile.numel()) if self._room is None else self._room
        return self._room[: tile.numel()].view(tile.shape)

    def result(self) -> tuple[Float[Tensor, "tile row 1"], Callable[[Tensor], Tensor]]:
        """The log of each tile's share of the probability, and a function from logits to log-probabilities."""
        peaks = torch.stack(self._peaks)
        peaks = peaks.double() if has_float64(peaks.device) else peaks  # which saves only the last digit
        highest = peaks.amax(0)
        log_mass = (peaks - highest) + torch.stack(self._log_sums)
        log_total = log_mass.logsumexp(0)
        return log_mass - log_total, lambda logit: (logit - highest) - log_total


def expectation(log_share: Float[Tensor, "tile row 1"], value: Float[Tensor, "tile row n"]) -> Float[Tensor, "row n"]:
    return reduce(log_share.exp() * value, "tile row n -> row n", "sum")
