"""Natural-gradient steps on KL(final prediction || lens), for affine maps that least squares has started."""

from typing import NamedTuple

import torch
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.devices import in_float64
from entoscope.kernels.product import linear
from entoscope.kernels.readout import Readout, normed
from entoscope.kernels.regression import with_ones

_SAMPLED_TOKENS = 4096
_FISHER_STEPS, _FISHER_DAMPING = 8, 0.5
_MOST_INFLUENCE = 4.0  # of a row on a step, against the mean


class _Sample(NamedTuple):
    """Part of the vocabulary, weighted to stand for all of it."""

    vectors: Float[Tensor, "token d_model"]
    bias: Float[Tensor, " token"] | None
    log_weight: Float[Tensor, " token"]
    teacher: Float[Tensor, "row token"]


class Refiner:
    """The curvature is taken as a product of two matrices: the inputs' second moments, and the outputs' Fisher."""

    def __init__(
        self,
        maps: Float[Tensor, "state d_out d_in"],
        whiteners: Float[Tensor, "state d_in d_in"],
        readout: Readout,
        unembedding: Float[Tensor, "vocab d_model"],
        seed: int,
    ) -> None:
        self._whiteners, self._readout, self._unembedding = whiteners, readout, unembedding
        # The maps are held as maps of whitened inputs, where a step needs no further product.
        solved = [
            torch.linalg.solve(in_float64(w), in_float64(m), left=False) for w, m in zip(whiteners, maps, strict=True)
        ]
        self._maps = torch.stack([each.to(maps.dtype) for each in solved]).to(maps.device).contiguous()
        self._generator = torch.Generator().manual_seed(seed)
        self._fishers = maps.new_zeros(len(maps), maps.shape[1], maps.shape[1])
        self._inverses = torch.zeros_like(self._fishers)
        self._steps = 0

    @property
    def maps(self) -> Float[Tensor, "state d_out d_in"]:
        return torch.stack([linear(m, w.T) for m, w in zip(self._maps, self._whiteners, strict=True)])

    def step(
        self, states: Float[Tensor, "state row d_model"], final: Float[Tensor, "row d_model"], left: float
    ) -> None:
        """`left` is the fraction of the refinement still to come, with which the step shrinks."""
        self._steps += 1
        # A step moves its own rows' predictions by about rate * d_model**2 / rows, which must stay small.
        rate = min(4.6 * len(final) / final.shape[1] ** 2, 0.1) * min(self._steps / 4, 1) * left
        sample = self._sample(final)
        for i, state in enumerate(states):
            white = linear(with_ones(state), self._whiteners[i])
            z = linear(white, self._maps[i])
            student, slope = self._predict(z, sample)
            if self._steps <= _FISHER_STEPS:
                self._learn_fisher(i, self._pull_back(z, self._less_a_draw(student), slope, sample))
            gradient = self._pull_back(z, student.sub_(sample.teacher), slope, sample)
            natural = linear(gradient, self._inverses[i])
            influence = (_row_dot(white, white) * _row_dot(natural, gradient)).abs().sqrt()
            natural *= (_MOST_INFLUENCE * influence.mean() / influence.clamp(min=1e-30)).clamp(max=1)
            self._maps[i].sub_(linear(natural.T, white.T), alpha=rate / len(white))

    def _sample(self, final: Float[Tensor, "row d_model"]) -> _Sample:
        """Tokens that the batch's predictions favour are certain to be taken; the rest, by chance."""
        teacher = self._readout.bind(final)(slice(None))
        mass = torch.softmax(teacher, 1, out=teacher).mean(0)
        chance = mass + mass.sqrt() / mass.sqrt().sum() + 0.1 / len(mass)
        for _ in range(8):
            chance = (chance * _SAMPLED_TOKENS / chance.sum()).clamp(max=1)
        tokens: Int[Tensor, " token"] = (self._uniform(len(mass)) < chance).nonzero()[:, 0]
        teacher = teacher.gather(1, tokens.expand(len(teacher), -1)).div_(chance[tokens])
        scale, bias = self._readout.scale, self._readout.bias
        return _Sample(
            self._unembedding[tokens] * scale,
            None if bias is None else bias[tokens] * scale,
            -chance[tokens].log(),
            teacher / teacher.sum(1, keepdim=True),
        )

    def _predict(self, z: Tensor, sample: _Sample) -> tuple[Float[Tensor, "row token"], Tensor | None]:
        """The lens's probabilities, and the slope of any soft cap."""
        rows, cap, slope = normed(z, self._readout.norm, self._readout.head), self._readout.cap, None
        if cap:
            logits = linear(rows, sample.vectors, sample.bias)
            slope = 1 - logits.div_(cap).tanh_().square()
            logits.mul_(cap).add_(sample.log_weight)
        else:
            bias = sample.log_weight if sample.bias is None else sample.bias + sample.log_weight
            logits = linear(rows, sample.vectors, bias)
        return torch.softmax(logits, 1, out=logits), slope

    def _pull_back(self, z: Tensor, by_logit: Tensor, slope: Tensor | None, sample: _Sample) -> Tensor:
        """A gradient by the logits, as a gradient by `z`."""
        gradient = linear(by_logit if slope is None else by_logit * slope, sample.vectors.T)
        norm, head = self._readout.norm, self._readout.head
        gradient = head.pull_back(norm(z) if norm else z, gradient) if head else gradient
        return norm.pull_back(z, gradient) if norm else gradient

    def _less_a_draw(self, probabilities: Float[Tensor, "row token"]) -> Float[Tensor, "row token"]:
        """Each row less a token that is drawn from it, one-hot."""
        totals = probabilities.cumsum(1)
        drawn = torch.searchsorted(totals, self._uniform(len(totals), 1)).clamp(max=totals.shape[1] - 1)
        return totals.copy_(probabilities).scatter_(1, drawn, probabilities.gather(1, drawn) - 1)

    def _learn_fisher(self, state: int, scores: Float[Tensor, "row d_model"]) -> None:
        fisher = self._fishers[state].lerp_(linear(scores.T, scores.T) / len(scores), 1 / self._steps)
        damping = (_FISHER_DAMPING + 1 / self._steps**2) * fisher.diagonal().mean() + 1e-30
        self._inverses[state] = torch.linalg.inv(fisher + damping * torch.ones_like(fisher[0]).diag())

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32).to(self._maps.device)


def _row_dot(a: Float[Tensor, "row n"], b: Float[Tensor, "row n"]) -> Float[Tensor, "row 1"]:
    return reduce(a * b, "row n -> row 1", "sum")
