"""A metric as the passes that it takes. A target of several tokens needs sequences of its own."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from torch import Tensor

from entoscope.cache import selectors
from entoscope.errors import argument
from entoscope.interventions.editor import Editor
from entoscope.interventions.edits import Edit
from entoscope.interventions.engine import last_states
from entoscope.interventions.labels import shown
from entoscope.interventions.metrics import Metric, Scorer
from entoscope.interventions.runs import Run
from entoscope.interventions.targets import Target
from entoscope.model.checks import Place
from entoscope.model.gradients import Slopes, slopes
from entoscope.model.interface import Model
from entoscope.model.taps import Batch


class Branch(NamedTuple):
    sequences: list[np.ndarray]  # each prompt, and any tokens of its target but the last
    ends: np.ndarray  # one past the last position that is measured
    steps: np.ndarray  # how many positions are
    score: Scorer

    @property
    def lengths(self) -> np.ndarray:
        return np.array(list(map(len, self.sequences)))

    def slopes(
        self, model: Model, prompts: np.ndarray, edits: Sequence[Edit], places: Iterable[Place]
    ) -> tuple[Batch, Slopes]:
        def measure(final: Tensor) -> Tensor:
            return self.score(last_states(final, self.ends[prompts], int(self.steps[prompts].max())), prompts)

        batch = Batch.of([self.sequences[i] for i in prompts], prompts)
        return batch, slopes(model, batch, Editor(model, edits, prompts).taps(), places, measure)


def branches(model: Model, run: Run, metric: Metric, measure_at: Any) -> list[Branch]:
    ends, found = _measured_ends(model, run, measure_at, list(metric.targets.values())), []
    for terms in metric.branches():
        tails = [terms[0][1].tail(prompt) if terms else ids[:0] for prompt, ids in enumerate(run.inputs)]
        sequences, extra = (
            list(map(np.concatenate, zip(run.inputs, tails, strict=True))),
            np.array(list(map(len, tails))),
        )
        found.append(Branch(sequences, ends + extra, extra + 1, Scorer(model, metric.name, terms)))
    return found


def require_slope(metric: Any) -> None:
    if metric == "kl":
        raise ValueError(f"The gradient of 'kl' is zero at the baseline. Give {argument('target')} and another metric.")


def _mask_positions(run: Run) -> xr.DataArray:
    found = [np.flatnonzero(ids == run.mask_token) for ids in run.inputs]
    remedy = f"say which position is measured with {argument('measure_at')}."
    if run.mask_token is None:
        raise ValueError(
            f"A masked model is measured at its mask token, and none is known. Give a tokenizer with one, or {remedy}"
        )
    for prompt, positions in enumerate(found):
        if len(positions) != 1:
            raise ValueError(
                f"A masked model is measured at its mask token, and prompt {prompt} has {len(positions) or 'none'}: "
                f"{shown(run.vocabulary.labels(run.inputs[prompt]))}. Put one "
                f"{run.vocabulary.label(run.mask_token)} in each prompt, or {remedy}"
            )
    return xr.DataArray(np.concatenate(found), dims="prompt")


def _measured_ends(model: Model, run: Run, measure_at: Any, targets: Sequence[Target]) -> np.ndarray:
    """For each prompt, one past the position that is measured."""
    lengths = xr.Variable("prompt", run.lengths)
    if measure_at is None:
        measure_at = _mask_positions(run) if run.kind == "masked" else -1
    labels = selectors.position_labels(measure_at, xr.DataArray(np.arange(lengths.size), dims="prompt"))
    if set(labels.dims) - {"prompt"}:
        raise ValueError(
            f"{argument('measure_at', measure_at)} is not one position. Give an int, or a DataArray over prompt."
        )
    ends = selectors.checked_positions(labels.set_dims(lengths.sizes), selectors.Lengths(lengths, lengths)).values + 1
    for target in targets:
        tails = (target.ids[:, :-1, 0] >= 0).sum(1)
        if (bad := (tails > 0) & ((ends < lengths.values) | (ends + tails > model.context))).any():
            raise ValueError(
                f"{target.texts[bad][0]!r} is several tokens, so it must follow the end of prompt {bad.argmax()}, "
                f"within the context of {model.context}. Measure at -1, shorten the prompt, or give one token."
            )
    return ends
