"""cache_from_arrays with a scale or a cap on the logits, and its check against the model's own."""

import numpy as np
import pytest
import torch
import transformers
import xarray as xr
from torch import nn

import entoscope as es
from tests import tiny
from tests.oracle import assert_reads_as

IDS = torch.tensor(tiny.prompts(6, 6))


def taken(model, norm, gain, **inputs):
    """The arguments that describe `model`, and its logits."""
    seen = []
    with norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        logits = model(**inputs).logits
    plain = nn.RMSNorm(len(gain), 1e-6)
    plain.weight.copy_(gain)
    state = xr.DataArray(seen[0].float().numpy(), dims=("prompt", "position", "neuron"))
    given = {"unembedding": model.lm_head.weight.T, "norm": plain, "final_state": state}
    return {"activations": {"resid.post": state.expand_dims("layer")}, **given}, logits


def t5(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=tiny.VOCAB, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval().to(dtype)
    norm = model.decoder.final_layer_norm
    return taken(model, norm, norm.weight, input_ids=IDS, decoder_input_ids=IDS)


def read(cache):
    return es.logit_lens(es.activations(cache, "resid.post", layer=-1), cache)


def test_t5s_scale_gives_its_probabilities_from_a_store_too(tmp_path):
    given, logits = t5()
    es.save_cache(es.cache_from_arrays(**given, logit_scale=16**-0.5, logits=logits), tmp_path)
    assert_reads_as(read(es.open_cache(tmp_path)), logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_check_allows_for_the_models_rounding_and_names_a_missing_scale(dtype):
    given, logits = t5(dtype)
    es.cache_from_arrays(**given, logit_scale=0.25, logits=logits.float().numpy())
    with pytest.raises(ValueError, match=r"pass logit_scale=0\.2(5|49)"):
        es.cache_from_arrays(**given, logits=logits)
    with pytest.raises(ValueError, match="differ from the model's"):
        es.cache_from_arrays(**given | {"norm": None}, logit_scale=0.25, logits=logits)


def test_gemmas_soft_cap():
    model = tiny.shared("Gemma-2")
    given, logits = taken(model, model.model.norm, 1 + model.model.norm.weight, input_ids=IDS)
    cache = es.cache_from_arrays(**given, soft_cap=model.config.final_logit_softcapping, logits=logits)
    assert_reads_as(read(cache), logits)
    with pytest.raises(ValueError, match="soft_cap="):
        es.cache_from_arrays(**given, logits=logits)


def test_every_position_but_padding_is_checked():
    given, logits = t5()
    tokens = IDS.clone()
    tokens[0, :2], logits[0, :2] = -1, 0
    labelled = xr.DataArray(logits.numpy(), dims=("prompt", "position", "vocab")).T
    es.cache_from_arrays(**given, logit_scale=0.25, tokens=tokens, logits=labelled)
    for wrong in (5.0, np.nan, np.inf):
        logits[1, -1, 3] = wrong
        with pytest.raises(ValueError, match="differ from the model's"):
            es.cache_from_arrays(**given, logit_scale=0.25, tokens=tokens, logits=logits)


def test_bad_settings_are_named():
    given, logits = t5()
    for wrong, message in [
        *(({"logit_scale": value}, "logit_scale=.* out of range") for value in (0, -1, np.nan, np.inf, "2", True)),
        ({"soft_cap": -1.0}, "soft_cap=-1.0"),
        ({"logits": logits, "final_state": None}, "final_state=, which is missing"),
        ({"logits": logits[:, -1]}, r"\(prompt, position, vocab\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.cache_from_arrays(**given | wrong)
