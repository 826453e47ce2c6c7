"""Generating under edits, against whole passes of the plain `transformers` model."""

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from tests import tiny
from tests.edit_oracle import EditOracle, added, replaced
from tests.oracle import assert_close, ids_of

PROMPTS, ALL = tiny.prompts(3, 8), slice(None)
VECTOR = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))
STRENGTHS = xr.DataArray([0.0, 3.0], coords={"strength": [0.0, 3.0]})


def padded(tokens, count):
    return tokens + [-1] * (count - len(tokens))


@pytest.mark.parametrize("position", [None, -1])
@pytest.mark.parametrize(("family", "site"), [("GPT-2", "resid.post"), ("Mistral", "resid.mid")])
def test_steering_over_layers_and_strengths(family, site, position):
    oracle = EditOracle(tiny.shared(family))
    x = es.place(VECTOR, site, position=position) * STRENGTHS
    tokens = es.generate(oracle.model, PROMPTS, 4, add=x, over=["layer", "strength"]).token
    assert (tokens.sel(strength=0) != tokens.sel(strength=3)).any()
    for prompt, ids in enumerate(PROMPTS):
        assert (tokens.sel(prompt=prompt, strength=0) == padded(oracle.greedy(ids, 4), 4)).all()
        for layer in range(tiny.LAYERS):
            edit = site, layer, added(ALL if position is None else len(ids) - 1, 3 * VECTOR)
            assert tokens[prompt, layer, 1].values.tolist() == padded(oracle.greedy(ids, 4, [edit]), 4)


@pytest.mark.parametrize("over", [(), "head"])
@pytest.mark.parametrize("family", ["GPT-Neo", "Mistral", "Gemma-2"])
def test_a_patterns_edit_follows_its_keys_past_the_window(family, over):
    oracle = EditOracle(tiny.fresh(family))  # of whose masks nothing is known yet
    x = es.place(3.0, "attn.pattern", layer=[0, 1], head=[2], key_position=[0, 2])
    tokens = es.generate(oracle.model, PROMPTS, 10, add=x, over=over).token.squeeze()
    edits = [("attn.pattern", layer, added((2, ALL, [0, 2]), 3.0)) for layer in (0, 1)]
    assert tokens.values.tolist() == [padded(oracle.greedy(ids, 10, edits), 10) for ids in PROMPTS]


def test_each_cell_stops_at_its_own_end_token():
    oracle, tokenizer = EditOracle(tiny.fresh("Llama")), tiny.tokenizer()
    edits = [[("resid.pre", 1, added(ALL, strength * VECTOR))] for strength in STRENGTHS.values.tolist()]
    ends = oracle.model.generation_config.eos_token_id = [oracle.greedy(PROMPTS[0], 2, edits[0])[-1], 0]
    x = es.place(VECTOR, "resid.pre", layer=1) * STRENGTHS
    result = es.generate(oracle.model, PROMPTS, 4, add=x, over="strength", tokenizer=tokenizer)
    expected = [[padded(oracle.greedy(ids, 4, each, ends), 4) for each in edits] for ids in PROMPTS]
    assert result.token.values.tolist() == expected
    assert result.str_token.values[0, 0, 2:].tolist() == ["", ""] and (result.token[..., -1] >= 0).any()


def test_a_full_context_stops_one_prompt_alone():
    oracle, prompts = EditOracle(tiny.shared()), tiny.prompts(62, 64, 60)
    tokens = es.generate(oracle.model, prompts, 3, add=es.place(VECTOR, "resid.pre"), over="layer").token
    edits = [("resid.pre", 1, added(ALL, VECTOR))]
    expected = [padded(oracle.greedy(ids, min(3, 64 - len(ids)), edits), 3) for ids in prompts]
    assert tokens.sel(layer=1).values.tolist() == expected


def test_sampling_is_unchanged_by_batching():
    model, asked = tiny.shared("Mistral"), {"add": es.place(VECTOR, "mlp.out", layer=1) * STRENGTHS, "temperature": 1}

    def sample(prompts, **options):
        return es.generate(model, prompts, 6, over="strength", **asked, **options).token.values

    tokens = sample(PROMPTS)
    assert (sample(PROMPTS, batch_size=1) == tokens).all() and (sample(PROMPTS[1]) == tokens[1]).all()
    assert (es.generate(model, PROMPTS, 6, temperature=1).token == tokens[:, 0]).all()
    assert (sample(PROMPTS, seed=1) != tokens).any()


def test_samples_follow_the_edited_prediction():
    oracle, x = EditOracle(tiny.shared()), es.place(VECTOR, "resid.post", layer=1)
    tokens = es.generate(oracle.model, PROMPTS[:1] * 1000, 1, add=x, temperature=0.4).token.values.ravel()
    expected = (oracle.run(PROMPTS[0], [("resid.post", 1, added(ALL, VECTOR))]).logits[-1] / 0.4).softmax(0)
    assert_close(np.bincount(tokens, minlength=tiny.VOCAB) / 1000, expected, 0.04)


@pytest.mark.parametrize("family", ["GPT-Neo", "Gemma-2"])
def test_a_recording_holds_the_edited_activations_that_chose_its_tokens(family):
    oracle, sites = EditOracle(tiny.fresh(family)), ["resid.post", "attn.z"]
    add = [es.place(VECTOR, "resid.mid", layer=0), es.place(2 * VECTOR, "resid.post", layer=1, position=-1)]
    cache = es.record(oracle.model, PROMPTS, sites, add=add, replace=es.place(0.5, "attn.pattern", head=3), generate=5)
    for prompt, given in enumerate(PROMPTS):
        edits = [("resid.mid", 0, added(ALL, VECTOR)), ("resid.post", 1, added(len(given) - 1, 2 * VECTOR))]
        edits += [("attn.pattern", layer, replaced(3, 0.5)) for layer in range(tiny.LAYERS)]
        ids = ids_of(cache, prompt)
        assert ids == given + oracle.greedy(given, 5, edits)
        for site in sites:
            found = es.activations(cache, site, prompt=prompt, position=range(len(ids)))
            assert_close(found, oracle.run(ids, edits).site(site))


@pytest.mark.parametrize("family", ["GPT-2", "Gemma-2"])
def test_patchscopes_into_the_last_layer_is_the_logit_lens(family):
    model = tiny.shared(family)
    cache = es.record(model, PROMPTS)
    states = es.activations(cache, "resid.post", prompt=1, position=4)
    lens = es.logit_lens(states, cache, targets=7)
    x = es.place(states.rename(layer="source"), "resid.post", position=-1)
    tokens = es.generate(model, PROMPTS[0], 2, replace=x, over=["source", "layer"]).token
    assert tokens[0, :, -1, 0].values.tolist() == lens.token[:, 0].values.tolist()
    result = es.patch(model, PROMPTS[0], replace=x, over=["source", "layer"], target=7, metric="probability")
    assert_close(result.patched[0, :, -1], lens.target_probability.squeeze(), 1e-7)
