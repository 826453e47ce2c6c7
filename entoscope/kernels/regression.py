"""Affine least squares from running sums, for every state at once."""

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.devices import float64_device, in_float64
from entoscope.kernels.product import linear

_RIDGE, _DAMPING = 0.01, 0.1  # as fractions of a typical coordinate's variance
_STRIP = 256  # rows of the Gram matrix in one product
_HUGE_AT_ONCE = 256  # rows


def with_ones(x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model+1"]:
    return functional.pad(x, (0, 1), value=1.0)


class LeastSquares:
    """Sums are kept in float64. A first position's state can dwarf the others, so it is multiplied in float64 too."""

    def __init__(self, states: int, width: int, device: torch.device) -> None:
        self._device, device = device, float64_device(device)
        self._gram = torch.zeros(states, width + 1, width + 1, dtype=torch.float64, device=device)
        self._cross = torch.zeros(states, width + 1, width, dtype=torch.float64, device=device)
        self._rows = 0
        self._huge: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(states)]

    def update(self, states: Float[Tensor, "state row d_model"], target: Float[Tensor, "row d_model"]) -> None:
        """Only the Gram matrix's lower triangle is kept up."""
        y = rearrange(target, "row column -> column row").contiguous()
        for i, (gram, cross, state) in enumerate(zip(self._gram, self._cross, states, strict=True)):
            sizes = torch.linalg.vector_norm(state, dim=1)
            is_huge = sizes > 4 * sizes.median()
            (huge,) = is_huge.nonzero(as_tuple=True)
            x = rearrange(state, "row column -> column row").clone(memory_format=torch.contiguous_format)
            x.index_fill_(1, huge, 0)
            for start in range(0, len(x), _STRIP):
                stop = min(start + _STRIP, len(x))
                gram[start:stop, :stop] += linear(x[start:stop], x[:stop]).to(gram.device)
            cross[:-1] += linear(x, y).to(cross.device)
            gram[-1, :-1] += x.sum(1).to(gram.device)
            gram[-1, -1] += len(state) - len(huge)
            cross[-1] += (y @ (~is_huge).to(y.dtype)).to(cross.device)
            if len(huge):
                self._huge[i].append((state[huge], target[huge]))
                if sum(len(rows) for rows, _ in self._huge[i]) >= _HUGE_AT_ONCE:
                    self._add_huge(i)
        self._rows += len(target)

    def _add_huge(self, state: int) -> None:
        if self._huge[state]:
            x, y = (in_float64(torch.cat(parts)) for parts in zip(*self._huge[state], strict=True))
            x, self._huge[state] = with_ones(x), []
            self._gram[state].addmm_(x.T, x)
            self._cross[state].addmm_(x.T, y)

    def solve(self) -> tuple[Float[Tensor, "state d_out d_model+1"], Float[Tensor, "state d_model+1 d_model+1"]]:
        """Affine maps shrunk towards the identity, and matrices that whiten their inputs."""
        maps, whiteners = [], []
        for state in range(len(self._gram)):
            self._add_huge(state)
            lower, cross = self._gram[state].tril() / self._rows, self._cross[state] / self._rows
            gram = lower + lower.tril(-1).T
            variance = (gram.diagonal() - gram[-1].square())[:-1].median().clamp(min=1e-12)
            penalty = variance * functional.pad(torch.ones_like(gram[0, 1:]), (0, 1)).diag()
            solution = torch.linalg.solve(gram + _RIDGE * penalty, cross + _RIDGE * penalty[:, :-1])
            maps.append(rearrange(solution, "d_in d_out -> d_out d_in").float())
            values, vectors = torch.linalg.eigh(gram + _DAMPING * penalty)
            whiteners.append((vectors * values.clamp(min=1e-9 * float(values[-1])).rsqrt()).T.float())
        return torch.stack(maps).to(self._device), torch.stack(whiteners).to(self._device)
