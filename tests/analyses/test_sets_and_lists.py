"""Sets of tokens and lists of heads, where one token or every combination could be taken for them."""

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from tests import tiny
from tests.oracle import assert_close

PROMPTS = tiny.prompts(5, 3)


@pytest.mark.parametrize("labelled", [False, True])
def test_attribute_splits_the_mean_logit_of_a_set(labelled):
    model, good, bad = tiny.shared("GPT-J"), [[5, 6, 7], [8]], [[9], [10, 11]]
    cache = es.record(model, PROMPTS, ["embed", "attn.z", "mlp.out"])
    given = xr.DataArray([[8, -1, -1], [5, 6, 7]], {"prompt": [1, 0]}, ("prompt", "member")) if labelled else good
    parts = es.attribute(cache, given, bad)
    for i, ids in enumerate(PROMPTS):
        logits = model(torch.tensor([ids])).logits[0, -1]
        assert_close(parts.total[i], logits[good[i]].mean() - logits[bad[i]].mean())
    alone = [es.attribute(cache, token, 9).attention[0] for token in good[0]]
    assert_close(parts.attention[0], np.mean(alone, axis=0))
    assert parts.target.values.tolist() == ["<5>, <6>, <7>", "<8>"]


def test_paired_selections_are_not_taken_for_every_combination(cache):
    layers, heads = (xr.DataArray(each, dims="mover") for each in ([0, 2], [1, 3]))
    for select in (es.activations, es.weights):
        with pytest.raises(ValueError, match="over 'mover', which pairs them"):
            select(cache, "attn.z", layer=layers, head=heads)


def test_part_of_an_answer_is_not_scored_as_the_whole():
    record = lambda answers: es.record(tiny.shared(), PROMPTS, answers=answers, position=-1)  # noqa: E731
    assert es.at_position(es.answer_tokens(record([[7], [8]])), -1).values.tolist() == [7, 8]
    with pytest.raises(ValueError, match="only part of it"):
        es.answer_tokens(record([[7], [8, 9]]))


def test_a_target_that_is_its_versus_is_refused():
    with pytest.raises(ValueError, match="target and versus are the same"):
        es.patch(tiny.shared(), PROMPTS, add=es.place(1, "embed"), target=[[5, 6], [7, 8]], versus=[[5, 6], [8, 7]])


def test_an_edit_cannot_take_in_another_and_keep_its_own_place():
    first, second = (es.place(1.0, "attn.z", layer=layer, head=1) for layer in (0, 2))
    with pytest.raises(ValueError, match="read-only"):
        first += second
    values = np.ones(tiny.WIDTH, np.float32)
    es.place(xr.DataArray(values, dims="d_model"), "resid.post")
    assert values.flags.writeable
