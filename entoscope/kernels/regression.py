"""Affine least squares from running sums, for every state at once."""

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.devices import float64_device, in_float64
from entoscope.kernels.product import linear

_RIDGE, _DAMPING = 0.01, 0.1  # as fractions of a typical coordinate's variance


def with_ones(x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model+1"]:
    return functional.pad(x, (0, 1), value=1.0)


class LeastSquares:
    """Sums are kept in float64. A first position's state can dwarf the others, so it is multiplied in float64 too."""

    def __init__(self, states: int, width: int, device: torch.device) -> None:
        self._device, device = device, float64_device(device)
        self._gram = torch.zeros(states, width + 1, width + 1, dtype=torch.float64, device=device)
        self._cross = torch.zeros(states, width + 1, width, dtype=torch.float64, device=device)
        self._rows = 0

    def update(self, states: Float[Tensor, "state row d_model"], target: Float[Tensor, "row d_model"]) -> None:
        for gram, cross, state in zip(self._gram, self._cross, states, strict=True):
            sizes = torch.linalg.vector_norm(state, dim=1)
            huge = sizes > 4 * sizes.median()
            for rows, convert in ((huge, in_float64), (~huge, Tensor.float)):
                x, y = (rearrange(convert(m[rows]), "row column -> column row") for m in (with_ones(state), target))
                gram += linear(x, x).to(gram.device)
                cross += linear(x, y).to(cross.device)
        self._rows += len(target)

    def solve(self) -> tuple[Float[Tensor, "state d_out d_model+1"], Float[Tensor, "state d_model+1 d_model+1"]]:
        """Affine maps shrunk towards the identity, and matrices that whiten their inputs."""
        maps, whiteners = [], []
        for gram, cross in zip(self._gram / self._rows, self._cross / self._rows, strict=True):
            variance = (gram.diagonal() - gram[-1].square())[:-1].median().clamp(min=1e-12)
            penalty = variance * functional.pad(torch.ones_like(gram[0, 1:]), (0, 1)).diag()
            solution = torch.linalg.solve(gram + _RIDGE * penalty, cross + _RIDGE * penalty[:, :-1])
            maps.append(rearrange(solution, "d_in d_out -> d_out d_in").float())
            values, vectors = torch.linalg.eigh(gram + _DAMPING * penalty)
            whiteners.append((vectors * values.clamp(min=1e-9 * float(values[-1])).rsqrt()).T.float())
        return torch.stack(maps).to(self._device), torch.stack(whiteners).to(self._device)
