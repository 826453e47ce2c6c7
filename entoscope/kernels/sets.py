"""The total probability of sets of tokens, gathered tile by tile."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import repeat
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.product import linear

_LARGE = 1 / 128  # of the vocabulary. From here on, a product is quicker than picking out the members.
_MEMBERS_AT_ONCE = 4096


class Sets:
    """Sets that are the same for every row. Large ones are rows of a matrix, and small ones are lists."""

    def __init__(self, sets: Sequence[np.ndarray], vocab: int, device: torch.device) -> None:
        self.count, sizes = len(sets), np.array([len(members) for members in sets])
        tokens, owners = np.concatenate(list(sets)), np.repeat(np.arange(len(sets)), sizes)
        is_large = sizes >= _LARGE * vocab
        matrix = np.zeros((is_large.sum(), vocab), np.float32)
        for row, owner in zip(matrix, np.flatnonzero(is_large).tolist(), strict=True):
            row[sets[owner]] = 1
        listed = np.flatnonzero(~is_large[owners])
        listed = listed[tokens[listed].argsort(kind="stable")]
        self._sorted = tokens[listed]
        self._matrix, self._large, self._tokens, self._owners = (
            torch.from_numpy(each).to(device)
            for each in (matrix, np.flatnonzero(is_large), self._sorted, owners[listed])
        )

    def mass(self, weights: Float[Tensor, "row column"], span: slice) -> Float[Tensor, "row set"]:
        """The sum of the weights of each set's members in this span of the vocabulary."""
        if len(self._large) == self.count:
            return linear(weights, self._matrix[:, span])
        mass = weights.new_zeros(len(weights), self.count)
        if len(self._large):
            mass[:, self._large] = linear(weights, self._matrix[:, span])
        first, end = np.searchsorted(self._sorted, [span.start, span.stop]).tolist()
        for start in range(first, end, _MEMBERS_AT_ONCE):
            part = slice(start, min(start + _MEMBERS_AT_ONCE, end))
            columns, owners = (
                repeat(each, "member -> row member", row=len(weights))
                for each in (self._tokens[part] - span.start, self._owners[part])
            )
            mass.scatter_add_(1, owners, weights.gather(1, columns))
        return mass


def row_mass(weights: Float[Tensor, "row column"], columns: Int[Tensor, "row set member"]) -> Float[Tensor, "row set"]:
    """`Sets.mass` for each row's own sets. Columns outside the tile count for nothing."""
    inside = columns.clamp(0, weights.shape[1] - 1)
    return (weights.gather(1, inside.flatten(1)).view_as(columns) * (inside == columns)).sum(2)


class RunningMass:
    """One sum for all tiles, in units of the probability of the highest logit so far."""

    def __init__(self) -> None:
        self._state: tuple[Tensor, Tensor] | None = None

    def update(
        self, mass: Float[Tensor, "row set"], peak: Float[Tensor, "row 1"], of_peak: Float[Tensor, "row 1"]
    ) -> None:
        """`mass` is a sum of weights, among which the tile's highest logit, `peak`, has `of_peak`."""
        total, before = self._state or (torch.zeros_like(mass), peak)
        highest = before.maximum(peak)
        total.mul_((before - highest).exp()).addcmul_(mass, (peak - highest).exp() / of_peak)
        self._state = total, highest

    def result(self, best_probability: Float[Tensor, "row 1"]) -> Float[Tensor, "row set"]:
        assert self._state
        return self._state[0].mul_(best_probability.float())
