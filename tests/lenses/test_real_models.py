import copy

import numpy as np
import pytest
import torch

import entoscope as es
from tests.oracle import Oracle, assert_close, assert_reads_as, ids_of

P = "The capital of France is"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bos", "tolerance"),
    [
        ("gpt2", 1, 1e-4),
        ("distilgpt2", 1, 1e-4),
        ("EleutherAI/pythia-70m-deduped", 0, 2e-3),
        ("HuggingFaceTB/SmolLM2-135M", 1, 1e-4),
    ],
)
def test_every_layer_and_position_agrees_with_plain_transformers(real, name, bos, tolerance):
    # In float32 plain transformers is itself 1e-3 off on Pythia, so the oracle runs in float64.
    oracle = Oracle(model := copy.deepcopy(real(name)).double())
    prompts = [P, "Hi", "When John and Mary went to the shops, John gave the bag to"]
    cache = es.record(name, prompts)
    result = es.logit_lens(es.activations(cache, "resid.post"), cache, measures="kl")
    assert len(ids_of(cache)) == 5 + bos
    assert len(cache.attrs["revision"]) == 40
    for prompt in range(3):
        ids = ids_of(cache, prompt)
        expected = oracle.logits(oracle.sites(ids, patterns=False)["resid.post"]).softmax(-1)
        own = result.isel(prompt=prompt, position=slice(len(ids)))
        assert_close(own.probability, expected.topk(5).values, tolerance)
        assert_close(own.probability, expected.gather(-1, torch.tensor(own.token.values)), tolerance)
        prediction = model(torch.tensor([ids])).logits[0].softmax(-1).max(-1)
        assert own.token.isel(layer=-1, top=0).values.tolist() == prediction.indices.tolist()
        assert_close(own.probability.isel(layer=-1, top=0), prediction.values, tolerance)
        assert_close(own.kl.isel(layer=-1), 0, 1e-4)


def test_a_short_prompt_is_read_at_its_own_last_token():
    def last(prompts):
        cache = es.record("distilgpt2", prompts)
        return es.logit_lens(es.activations(cache, "resid.post", prompt=0, position=-1), cache)

    together, alone = last(["Hi", P]), last("Hi")
    assert together.input_str_token == "Hi"
    np.testing.assert_array_equal(together.token, alone.token)
    assert_close(together.probability, alone.probability, 1e-4)


def test_a_prompt_past_the_context_is_refused_with_both_lengths():
    with pytest.raises(ValueError, match=r"Prompt 1 has 1102 tokens.* 1024"):
        es.record("distilgpt2", [P, " a" * 1100 + " Paris"])


def test_halves_of_an_emoji_have_distinct_labels():
    labels = es.activations(es.record("distilgpt2", "😊", prepend_bos=False), "resid.post").input_str_token
    assert labels.values.tolist() == [[r"\xf0\x9f\x98", r"\x8a"]]


def test_a_target_of_several_tokens_shows_its_pieces():
    cache = es.record("distilgpt2", P)
    with pytest.raises(ValueError, match=r"' E' \(412\), 'iff' \(733\), 'el' \(417\)"):
        es.logit_lens(es.activations(cache, "resid.post"), cache, targets=" Eiffel")


@pytest.mark.slow
def test_smollm2s_queries_meet_their_own_key_heads(real):
    oracle = Oracle(real("HuggingFaceTB/SmolLM2-135M"))
    cache = es.record(oracle.model, P, "attn.q", layer=20)
    queries, keys = oracle.sites(ids_of(cache), patterns=False)["attn.q"][20, -1], oracle.weights(20)["attn.k"]
    expected = torch.stack([oracle.embedding @ (queries[head] @ keys[head // 3]) / 8 for head in range(9)])
    assert_reads_as(
        es.logit_lens(es.activations(cache, "attn.q", prompt=0, layer=20, position=-1), cache), expected, 1e-3
    )


@pytest.mark.slow
def test_every_cell_of_a_deep_models_grid_is_drawn(real):
    cache = es.record(real("HuggingFaceTB/SmolLM2-135M"), list(range(300, 321)))
    (grid,) = es.plot_lens(es.logit_lens(es.activations(cache, "resid.post"), cache)).data
    assert np.isfinite(grid.z).sum() == 30 * 21 and grid.y[-1] == "29"


@pytest.mark.slow
def test_one_layer_of_a_long_prompt_keeps_just_that_and_the_final_state(real):
    cache = es.record(real("gpt2"), list(range(1024)), "mlp.out", layer=3)
    assert cache["activations"].nbytes + cache["states"].nbytes < 2.01 * 1024 * 768 * 4
