"""Blocks that no tap looks into run without their bridge, and on long prompts with fused attention."""

import itertools

import numpy as np
import pytest
import torch

import entoscope as es
from entoscope.model import interface
from entoscope.model.forms import as_model
from tests import other_kinds, tiny
from tests.edit_oracle import EditOracle, added
from tests.model import test_more_decoders as more
from tests.oracle import assert_close
from tests.sampling import sample

FAMILIES = tiny.FAMILIES | tiny.VARIANTS | {name: row[:2] for name, row in more.FAMILIES.items()}
PROMPTS = tiny.prompts(23, 9, 17)


@pytest.fixture
def fused_calls(monkeypatch):
    calls, attention = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(interface, "LEAST_FUSED", 8)
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, *args, **options: calls.append(query.shape[2]) or attention(query, *args, **options),
    )
    return calls


@pytest.mark.parametrize("family", sample(FAMILIES, ["GPT-2", "Gemma-2", "Mistral", "gpt-oss"]))
def test_long_prompts_give_the_plain_models_states_and_continuations(family, fused_calls):
    model = tiny.build(*FAMILIES[family])
    sites = [site for site in ("resid.post", "mlp.in") if as_model(model).has(es.SITES[site], [0, 1, 2])]
    for asked in (sites[:1], sites):
        cache = es.record(model, PROMPTS, asked, generate=2)
        states, tokens = es.activations(cache, "resid.post"), es.next_tokens(cache).values
        for prompt, ids in enumerate(PROMPTS):
            expected, logits = more.plain_run(model, ids)
            assert_close(states[prompt, :, : len(ids)], expected)
            assert tokens[prompt, len(ids) - 1] == logits[-1].argmax()


@pytest.mark.parametrize(("site", "fused"), [("resid.post", 3), ("mlp.post", 3), ("attn.z", 2), ("attn.out", 2)])
def test_only_attention_that_is_not_tapped_is_fused(site, fused, fused_calls):
    es.record(tiny.shared(), PROMPTS[0], site, layer=1)
    es.record(tiny.shared(), PROMPTS[0][:7], site, layer=1)
    assert (fused_calls.count(23), fused_calls.count(7)) == (fused, 0)


@torch.enable_grad()
def test_gradients_pass_through_fused_attention(fused_calls):
    model, ids = tiny.shared(), torch.tensor(PROMPTS[:1])
    found = es.gradients(es.record(model, ids, "resid.pre", gradients_of={"target": 5}), "resid.pre")
    output = model(ids, output_hidden_states=True)
    expected = torch.autograd.grad(output.logits[0, -1].log_softmax(0)[5], output.hidden_states[:-1])
    assert 23 in fused_calls
    assert_close(found[0], np.concatenate(expected))


def test_blocks_that_differ_from_the_bridges_are_not_used():
    model = tiny.fresh()
    live = as_model(model)
    twin = next(each for each in live._anatomy._unwrapped._twins.values() if type(each).__name__ == "GPT2Attention")
    twin.scaling *= 3
    assert_close(es.activations(es.record(model, PROMPTS[0]), "resid.post")[0], more.plain_run(model, PROMPTS[0])[0])


@pytest.mark.parametrize("family", sample(other_kinds.FAMILIES, ["Flan-T5", "ModernBERT"]))
@pytest.mark.parametrize("site", ["attn.z", "attn.pattern"])
def test_other_kinds_are_fused_unless_a_pattern_is_asked_for(family, site, fused_calls):
    model = other_kinds.shared(family)
    answers = tiny.prompts(9, 2, 5) if family in other_kinds.SEQ2SEQ else None
    cache = es.record(model, PROMPTS, [site, "resid.post"], answers=answers)
    assert (23 in fused_calls) == (site == "attn.z")
    for prompt, ids in enumerate(PROMPTS):
        expected = other_kinds.sites(model, ids, answers[prompt] if answers else ())
        for name in (site, "resid.post"):
            found = es.activations(cache, name, prompt=prompt).values
            assert_close(found[tuple(map(slice, expected[name].shape))], expected[name])


@pytest.mark.parametrize("family", sample(["GPT-2", "Mistral", "GPT-NeoX", "Gemma-3"], ["Mistral"]))
def test_passes_that_go_on_from_kept_keys_are_fused_too(family, fused_calls):
    oracle, vector = EditOracle(tiny.shared(family)), torch.linspace(-1, 1, tiny.WIDTH)
    steer = es.place(vector, "resid.post", position=-9)
    result = es.patch(oracle.model, PROMPTS, add=steer, over="layer", target=5)
    assert 9 in fused_calls
    for (prompt, ids), layer in itertools.product(enumerate(PROMPTS), range(tiny.LAYERS)):
        logits = oracle.run(ids, [("resid.post", layer, added(-9, vector))]).logits
        assert_close(result.patched[prompt, layer], logits[-1].log_softmax(0)[5])

    sharing = [tiny.prompts(40)[0] + end for end in tiny.prompts(*[11] * 6, seed=1)]
    states = es.activations(es.record(oracle.model, sharing), "resid.post")
    assert 11 in fused_calls
    assert_close(states, torch.stack([oracle.run(ids).site("resid.post") for ids in sharing]))
