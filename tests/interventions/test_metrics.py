"""What `patch` measures, and in which cells."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.interventions import patching
from tests import tiny
from tests.edit_oracle import EditOracle, added
from tests.oracle import assert_close

PROMPTS = tiny.prompts(6, 9, 3)
VECTOR = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))
STEER = es.place(VECTOR, "resid.pre")


@pytest.fixture(params=["resumed", "whole"])
def either_path(request, monkeypatch):
    if request.param == "whole":
        monkeypatch.setattr(patching, "can_resume", lambda *_: False)


@functools.cache
def logits_of(family, ids, position=None):
    """[baseline and then each layer, position, vocab]"""
    oracle, index = EditOracle(tiny.shared(family)), slice(None) if position is None else position
    edits = [[], *([("resid.pre", layer, added(index, VECTOR))] for layer in range(tiny.LAYERS))]
    return torch.stack([oracle.run(ids, each).logits for each in edits])


def assert_measures(result, expected):
    expected = torch.stack(list(expected))
    assert_close(result.baseline, expected[:, 0], 2e-5)
    assert_close(result.patched, expected[:, 1:], 2e-5 if result.metric != "probability" else 1e-8)
    assert_close(result.effect, expected[:, 1:] - expected[:, :1], 2e-5)


@pytest.mark.parametrize("family", ["GPT-2", "GPT-J", "Gemma-2", "Cohere", "Granite"])
def test_each_metric_of_single_tokens(family):
    logits = torch.stack([logits_of(family, tuple(ids))[:, -1] for ids in PROMPTS])
    patch = functools.partial(es.patch, tiny.shared(family), PROMPTS, add=STEER, over="layer")
    logs, target = logits.log_softmax(2), [7, 8, 299]
    scores = {"logit": logits - logits.mean(2, keepdim=True), "log_probability": logs, "probability": logs.exp()}
    for metric, score in scores.items():
        assert_measures(patch(target=target, metric=metric), score[range(3), :, target])
        assert_measures(patch(target=target, versus=9, metric=metric), score[range(3), :, target] - score[..., 9])
    assert_measures(patch(metric="kl"), (logs[:, :1].exp() * (logs[:, :1] - logs)).sum(2))


@pytest.mark.parametrize("metric", ["log_probability", "probability"])
def test_a_sets_probabilities_are_added(metric):
    sets, others = [[7, 8, 9], [10], [11, 11, 12]], [[3], [4, 5], [6]]
    result = es.patch(tiny.shared(), PROMPTS, add=STEER, over="layer", target=sets, versus=others, metric=metric)

    def score(ids, members):
        total = logits_of("GPT-2", tuple(ids))[:, -1].softmax(1)[:, list(set(members))].sum(1)
        return total if metric == "probability" else total.log()

    assert_measures(result, (score(ids, a) - score(ids, b) for ids, a, b in zip(PROMPTS, sets, others, strict=True)))


@pytest.mark.parametrize("position", [None, -1])
@pytest.mark.parametrize("metric", ["log_probability", "probability"])
def test_strings_of_several_tokens_are_scored_whole(metric, position, either_path):
    """An edit of all positions reaches the answer's tokens, and one at -1 stays at the end of the prompt."""
    tokenizer, target, versus = tiny.tokenizer(), ["xy", " cat", "wxyzv"], ["q", "qrs", "zz"]
    asked = {"target": target, "versus": versus, "metric": metric, "tokenizer": tokenizer}
    x = es.place(VECTOR, "resid.pre", position=position)
    result = es.patch(tiny.shared("Mistral"), PROMPTS, add=x, over="layer", **asked)

    def score(ids, text):
        answer = tokenizer.encode(text, add_special_tokens=False)
        logs = logits_of("Mistral", (*ids, *answer), position and len(ids) - 1).log_softmax(2)
        total = sum(logs[:, len(ids) - 1 + step, token] for step, token in enumerate(answer))
        return total.exp() if metric == "probability" else total

    assert_measures(result, (score(ids, a) - score(ids, b) for ids, a, b in zip(PROMPTS, target, versus, strict=True)))


@pytest.mark.parametrize("at", [0, 2, -2, [4, -9, -1]])
@pytest.mark.parametrize("position", [None, -2])
def test_measuring_at_another_position(at, position, either_path):
    measure_at = xr.DataArray(at, dims="prompt") if isinstance(at, list) else at
    x = es.place(VECTOR, "resid.pre", position=position)
    result = es.patch(tiny.shared("Mistral"), PROMPTS, add=x, over="layer", target=7, measure_at=measure_at)
    logs = [logits_of("Mistral", tuple(ids), position).log_softmax(2) for ids in PROMPTS]
    assert_measures(result, (each[:, own, 7] for each, own in zip(logs, np.broadcast_to(at, 3), strict=True)))


def test_where_leaves_the_chosen_cells_as_they_were(either_path):
    patch = functools.partial(es.patch, tiny.shared(), PROMPTS, add=STEER, over=["position", "layer"], target=7)
    whole = patch()
    for where in (whole.effect > 0, whole.layer == 1, whole.prompt == 2, whole.effect > 1e9):
        result = patch(where=where)
        xr.testing.assert_allclose(result.effect, whole.effect.where(where), atol=2e-5)
        assert_close(result.baseline, whole.baseline)
