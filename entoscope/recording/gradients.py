"""The gradients that a recording keeps beside its activations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from entoscope.cache import selectors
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
from entoscope.recording.selection import Kept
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


def require_gradients(model: Model, kept: Sequence[Kept], answered_length: int, generate: int) -> None:
    """Refuse those that would not belong to the activations. `answered_length` is the longest with an answer, or 0."""
    if answered_length and model.may_look_ahead(answered_length):
        raise ValueError(
            "With your own hooks, or a long-context rotary embedding, an answer can change the activations of its "
            f"prompt, and the gradients are taken without it. Record {model.name!r} with answers or with gradients_of."
        )
    for each in kept:
        model.verify_writes(each.site, each.layers)
        if generate and each.positions:
            selectors.require_from_start(selectors.kept_position(each.positions))
