"""From final states to the number that `patch` reports, computing no more logits than that needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.errors import argument
from entoscope.interventions.engine import States
from entoscope.interventions.runs import Run
from entoscope.interventions.targets import Target, read_target
from entoscope.kernels.devices import to_tensor
from entoscope.kernels.heads import build_head
from entoscope.kernels.norms import build_norm
from entoscope.kernels.product import tracked_linear
from entoscope.kernels.readout import mean_token, normed
from entoscope.model.interface import Model

METRICS = ("logit", "log_probability", "probability", "kl")

_LOGITS_AT_ONCE = 2**23


class Metric(NamedTuple):
    name: str
    targets: dict[str, Target]  # "target", then any "versus"

    def branches(self) -> list[list[tuple[float, Target]]]:
        """The signed targets that share a pass. Those of several tokens each need their own."""
        terms = list(zip((1.0, -1.0), self.targets.values(), strict=False))
        return [[term] for term in terms] if any(target.ids.shape[1] > 1 for _, target in terms) else [terms]


def read_metric(model: Model, run: Run, target: Any, versus: Any, metric: Any) -> Metric:
    if metric is not None and metric not in METRICS:
        raise ValueError(f"{argument('metric', metric)} is unknown. Use one of: {', '.join(METRICS)}.")
    given = {name: tokens for name, tokens in (("target", target), ("versus", versus)) if tokens is not None}
    if metric == "kl" and given:
        raise ValueError(f"The metric 'kl' compares whole predictions. Leave {argument(next(iter(given)))} out.")
    if metric != "kl" and target is None:
        raise ValueError(f"There is nothing to measure. Give {argument('target')}, or {argument('metric', 'kl')}.")
    targets = {name: read_target(tokens, name, run, model.vocab) for name, tokens in given.items()}
    if versus is not None and np.array_equal(targets["target"].ids, targets["versus"].ids):
        raise ValueError(
            f"target and versus are the same tokens ({targets['target'].texts[0]!r}), so every effect would be 0. Give "
            "answers that differ; for words that start alike, give their whole strings."
        )
    are_single = all(each.is_single for each in targets.values())
    if metric == "logit" and not are_single:
        raise ValueError(
            f"A set of tokens, or a string of several, has no logit. Use {argument('metric', 'log_probability')}."
        )
    return Metric(metric or ("logit" if are_single and versus is not None else "log_probability"), targets)


class Scorer:
    """One branch of a metric. It keeps gradients where they are on."""

    @torch.inference_mode(False)  # whose tensors could take no part in a gradient
    def __init__(self, model: Model, name: str, terms: Sequence[tuple[float, Target]]) -> None:
        arrays, settings = model.readout_numbers()
        self._model, self.name, self._terms = model, name, terms
        self._norm, self._head = build_norm(arrays, settings, model.device), build_head(arrays, settings, model.device)
        self._table = model.once("unembedding", lambda: _on(arrays["unembedding"], model.device))
        self._bias = to_tensor(arrays["unembedding_bias"], model.device)
        self._scale, self._cap = settings["logit_scale"], settings["soft_cap"]

    def __call__(self, states: States, prompts: np.ndarray, baseline: Tensor | None = None) -> Float[Tensor, " row"]:
        """`baseline` is each row's log-probabilities without the edit, for KL."""
        ids = [torch.tensor(target.ids[prompts, -states.shape[1] :], device=states.device) for _, target in self._terms]
        x = self._normed(states)
        is_difference = len(ids) == 2 and self.name != "probability" and all(t.is_single for _, t in self._terms)
        if is_difference:
            return (self._logits(x, ids[0]) - self._logits(x, ids[1])).flatten()
        if self.name == "logit" and not self._cap:
            mean = self._model.once("mean token", lambda: mean_token(self._model.readout_numbers()[0]))
            row, bias = (mean[name].to(x.device) for name in ("unembedding", "unembedding_bias"))
            return self._logits(x, ids[0]).flatten() - (x[:, 0] @ row.clone() + bias) * self._scale
        logits = self._capped(tracked_linear(x, self._table, self._bias))
        if self.name == "logit":
            return logits.gather(2, ids[0]).flatten() - logits.mean(2).flatten()
        logs = logits.log_softmax(2)
        if baseline is not None:
            return (baseline.exp() * (baseline - logs[:, 0])).sum(1).clamp(min=0)
        total = x.new_zeros(len(x))
        for (sign, _), own in zip(self._terms, ids, strict=True):
            members = logs.gather(2, own.clamp(min=0)).masked_fill((own < 0) & (own[..., :1] >= 0), -torch.inf)
            log = members.logsumexp(2).masked_fill(own[..., 0] < 0, 0.0).sum(1)
            total = total + sign * (log.exp() if self.name == "probability" else log)
        return total

    def most_rows(self, steps: int) -> int:
        return max(_LOGITS_AT_ONCE // (steps * len(self._table)), 1)

    def log_probabilities(self, states: States) -> Float[Tensor, "row vocab"]:
        return self._capped(tracked_linear(self._normed(states[:, 0]), self._table, self._bias)).log_softmax(1)

    def _normed(self, states: Tensor) -> Tensor:
        return normed(states.float(), self._norm, self._head)

    def _logits(self, x: States, ids: Int[Tensor, "row step 1"]) -> Float[Tensor, "row step"]:
        ids = rearrange(ids, "row step 1 -> row step")
        raw = einsum(x, self._table[ids].float(), "row step d_model, row step d_model -> row step")
        return self._capped(raw + self._bias[ids])

    def _capped(self, raw: Tensor) -> Tensor:
        raw = raw if self._scale == 1.0 else raw * self._scale
        return self._cap * torch.tanh(raw / self._cap) if self._cap else raw


def _on(table: Any, device: torch.device) -> Tensor:
    return table.detach().to(device) if isinstance(table, Tensor) else to_tensor(table, device)
