"""Analyses of encoder-decoders, masked encoders and hybrids."""

import pytest
import torch

import entoscope as es
from tests import other_kinds as kinds
from tests import tiny
from tests.model.test_more_decoders import built
from tests.oracle import assert_close

PROMPTS, ANSWERS = tiny.prompts(7, 11), tiny.prompts(4, 1, seed=1)
SITES = ["embed", "attn.z", "mlp.post"]


@pytest.mark.parametrize("family", ["T5", "Flan-T5"])
def test_cross_attention_is_a_part_of_the_logit(family):
    model = kinds.shared(family)
    cache = es.record(model, PROMPTS, [*SITES, "cross.z"], answers=ANSWERS)
    result = es.attribute(cache, 5, 9, position=range(5)).sel(prompt=0)
    logits, sites = kinds.run(model, PROMPTS[0], ANSWERS[0]).logits[0], kinds.sites(model, PROMPTS[0], ANSWERS[0])
    assert_close(result.total, logits[:, 5] - logits[:, 9])
    parts = result.drop_vars("total").sum(["layer", "head"])
    assert_close(parts.to_dataarray().sum("variable"), result.total)
    written = torch.einsum("phn,hnd->phd", sites["cross.z"][1], kinds.weights(model, 1)["cross.z"])
    final, gain = sites["resid.post"][-1], model.decoder.final_layer_norm.weight
    direction = (model.lm_head.weight[5] - model.lm_head.weight[9]) * gain * (tiny.WIDTH**-0.5 if family == "T5" else 1)
    assert_close(result.cross.sel(layer=1), written @ direction / final.square().mean(-1, keepdim=True).sqrt())
    figure = es.plot_attribution(result.sel(position=0), value="cross")
    assert "cross-attention" in figure.layout.title.text
    assert_close(figure.data[0].z, result.cross.sel(position=0))
    with pytest.raises(ValueError, match="lacks some or all of cross.z"):
        es.attribute(es.record(model, PROMPTS, SITES), 5)


@pytest.mark.parametrize(
    ("family", "reason"), [("BART", "normalises"), ("BERT", "normalises"), ("ModernBERT", "non-linear head")]
)
def test_a_logit_that_is_no_sum_is_not_split(family, reason):
    with pytest.raises(ValueError, match=f"{reason}.*not a sum of parts"):
        es.attribute(es.record(kinds.shared(family), PROMPTS, SITES), 5)


@pytest.mark.parametrize("family", ["Falcon-H1", "Gemma-4", "LFM2"])
def test_a_stream_with_other_writers_is_not_split(family):
    with pytest.raises(ValueError, match="something else writes|hybrid"):
        es.attribute(es.record(built(family), PROMPTS, SITES), 5)


def test_what_a_callers_hook_adds_is_a_part():
    model = tiny.fresh("Llama")
    model.model.layers[1].register_forward_hook(lambda module, args, output: output + 1)
    result = es.attribute(es.record(model, PROMPTS, SITES), 5, 9)
    assert abs(result.edits).min() > 1e-2
    assert_close(result.drop_vars("total").sum(["layer", "head"]).to_dataarray().sum("variable"), result.total)


def test_a_prediction_head_leaves_a_token_no_direction():
    with pytest.raises(ValueError, match="non-linear head"):
        es.token_directions(es.record(kinds.shared("BERT"), PROMPTS), 5)


def test_a_reference_must_have_read_the_same_prompts():
    cache, other = (es.record(kinds.shared("T5"), prompts) for prompts in (PROMPTS, PROMPTS[::-1]))
    with pytest.raises(ValueError, match="Prompt 0 has the tokens"):
        es.logit_lens(es.activations(cache, "resid.post"), cache, measures="kl", reference=other)
