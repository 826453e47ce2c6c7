"""The gradients that a recording keeps beside its activations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from entoscope.hashing import digest
from entoscope.interventions.branches import Branch, branches, require_slope
from entoscope.interventions.edits import Edit
from entoscope.interventions.metrics import read_metric
from entoscope.interventions.runs import Run
from entoscope.interventions.targets import Target
from entoscope.model.checks import Place
from entoscope.model.generation import Seen
from entoscope.model.interface import Model
from entoscope.model.taps import Batch
from entoscope.sites import SITES

_KEYS = ("target", "versus", "metric", "measure_at")


class Objective(NamedTuple):
    branches: list[Branch]
    description: str
    mark: str

    def slopes(
        self, model: Model, batch: Batch, edits: Sequence[Edit], places: Sequence[Place]
    ) -> tuple[Seen, Seen | None]:
        """The gradients at each token of `batch`; and its activations, if the metric's pass is over the same tokens.

        A token that the metric's own passes lack comes after it, or is another, and gets 0.
        """
        totals: Seen = {}
        for branch in self.branches:
            own, found = branch.slopes(model, batch.prompts, edits, places)
            if (
                len(self.branches) == 1
                and np.array_equal(own.positions, batch.positions)
                and own.tokens.equal(batch.tokens)
            ):
                return found.gradients, found.activations
            extra = batch.tokens.shape[1] - own.tokens.shape[1]
            same = (functional.pad(own.tokens, (0, extra), value=-1) == batch.tokens).cummin(1).values.to(model.device)
            for place, gradient in found.gradients.items():
                if SITES[place[0]].is_pattern:
                    keys = extra * (SITES[place[0]].keys(model.kind) != "source")
                    gradient = functional.pad(gradient.float(), (0, keys, 0, extra)) * same[:, None, :, None]
                else:
                    gradient = functional.pad(gradient.float().movedim(1, -1), (0, extra)).movedim(-1, 1)
                    gradient = torch.einsum("bp...,bp->bp...", gradient, same.float())
                totals[place] = totals[place] + gradient if place in totals else gradient
        return totals, None


def _shown(target: Target) -> str:
    return repr(target.texts[0]) if len(set(target.texts)) == 1 else f"each prompt's own ({target.texts[0]!r}, ...)"


def read_objective(model: Model, run: Run, given: Any) -> Objective:
    if not isinstance(given, Mapping) or set(given) - set(_KEYS):
        raise ValueError(
            f"gradients_of={repr(given)[:80]} is not understood. Give a dict with any of: {', '.join(_KEYS)}."
        )
    require_slope(given.get("metric"))
    if given.get("target") is None:
        raise ValueError("gradients_of has no 'target', so there is nothing to measure. Give one.")
    metric = read_metric(model, run, given.get("target"), given.get("versus"), given.get("metric"))
    found = branches(model, run, metric, given.get("measure_at"))
    parts = [part for each in metric.targets.values() for part in (each.ids, str(each.ids.shape))]
    mark = digest(metric.name, np.ascontiguousarray(found[0].ends), *parts)
    return Objective(found, f"{metric.name} of {' − '.join(map(_shown, metric.targets.values()))}", mark)
