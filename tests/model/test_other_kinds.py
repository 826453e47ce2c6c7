"""Encoder-decoders and masked encoders, against plain `transformers`."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import xarray as xr

import entoscope as es
from entoscope.model import forms, generation
from tests import other_kinds as kinds
from tests import tiny
from tests.oracle import assert_close, assert_reads_as

PROMPTS, ANSWERS = tiny.prompts(7, 11, 3), tiny.prompts(4, 1, 6, seed=1)
every_family = pytest.mark.parametrize("family", kinds.FAMILIES)
every_seq2seq = pytest.mark.parametrize("family", kinds.SEQ2SEQ)


def answered(family):
    return {"answers": ANSWERS} if family in kinds.SEQ2SEQ else {}


@functools.cache
def case(family):
    """The model, each prompt's activations, and a cache of all of them."""
    model = kinds.shared(family)
    expected = [kinds.sites(model, *pair) for pair in zip(PROMPTS, ANSWERS, strict=True)]
    return model, expected, es.record(model, PROMPTS, ["embed", *expected[0]], **answered(family))


@every_family
def test_each_site_is_right_in_a_batch_or_refused_with_its_reason(family):
    model, expected, cache = case(family)
    for site in set(es.SITES) - {"embed"}:
        if site not in expected[0]:
            with pytest.raises(ValueError, match=f"has no site '{site}': it.* is not"):
                es.record(model, PROMPTS, site)
            continue
        padded = es.activations(cache, site)
        for prompt, own in enumerate(expected):
            assert_close(es.activations(cache, site, prompt=prompt), own[site])
            assert padded[prompt].notnull().sum() == own[site].numel()


@every_family
def test_each_lens_reads_through_the_models_own_head(family):
    model, expected, cache = case(family)
    vectors = kinds.weights(model, 1)
    last = es.logit_lens(es.activations(cache, "resid.post", prompt=0, layer=-1), cache, measures="kl")
    assert_reads_as(last, kinds.run(model, PROMPTS[0], ANSWERS[0]).logits[0])
    assert_close(last.kl, 0 * last.kl)
    for site in set(expected[0]) - {"attn.pattern", "cross.pattern", "attn.q", "attn.k"}:
        x, through = expected[0][site][1], es.SITES[site].through
        if through:
            x = torch.einsum("phn,hnd->phd", x, vectors[through]) if x.ndim == 3 else x @ vectors[through]
        assert_reads_as(es.logit_lens(es.activations(cache, site, prompt=0, layer=1), cache), kinds.logits(model, x))
    scale = 1.0 if "T5" in family else vectors["attn.k"].shape[1] ** -0.5
    keys = torch.einsum("phn,hnd->phd", expected[0]["attn.q"][1], vectors["attn.k"])
    matches = scale * keys @ model.get_input_embeddings().weight.T
    assert_reads_as(es.logit_lens(es.activations(cache, "attn.q", prompt=0, layer=1), cache), matches)
    weights = es.record(model)
    assert set(weights["weights"].children) == set(vectors)
    for site, w in vectors.items():
        result = es.parameter_lens(es.weights(weights, site, layer=1), weights)
        assert_reads_as(result, w @ model.get_output_embeddings().weight.T)


def test_many_rows_of_one_head_also_pass_through_the_prediction_head():
    model, prompts = kinds.shared("BERT"), tiny.prompts(*[60] * 8)
    cache = es.record(model, prompts, "attn.z", layer=1)
    z = es.activations(cache, "attn.z", layer=1, head=2)
    written = torch.tensor(z.values) @ kinds.weights(model, 1)["attn.z"][2]
    assert_reads_as(es.logit_lens(z, cache), kinds.logits(model, written))


@pytest.mark.parametrize("family", ["Flan-T5", "BART", "ModernBERT", "RoBERTa"])
def test_a_folder_and_a_store_give_what_the_object_does(family, tmp_path):
    model, _, cache = case(family)
    model.save_pretrained(tmp_path / "model")
    sites = [
        site for site in ("resid.post", "attn.pattern", "cross.pattern", "cross.z") if site in cache["activations"]
    ]
    stored = es.record(tmp_path / "model", PROMPTS, sites, store=tmp_path / "s", batch_size=2, **answered(family))
    for site in sites:
        assert_close(es.activations(stored, site, position=[0, 1]), es.activations(cache, site, position=[0, 1]))
    assert_close(*(es.logit_lens(es.activations(each, "resid.post"), each).logit for each in (stored, cache)))
    again = es.record(tmp_path / "model", stored, sites, store=tmp_path / "s", **answered(family))
    assert again.attrs["run"] == stored.attrs["run"]
    with pytest.raises(FileExistsError, match="prompts"):
        es.record(tmp_path / "model", PROMPTS[::-1], sites, store=tmp_path / "s", **answered(family))


def test_an_encoder_decoders_positions_are_its_decoders_and_its_keys_the_prompts():
    model = kinds.shared("T5")
    cache = es.record(model, ["the cat", "a"], ["resid.post", "cross.pattern"], tokenizer=tiny.tokenizer())
    x, pattern = (es.activations(cache, site) for site in ("resid.post", "cross.pattern"))
    assert x.input_token.values.tolist() == [[kinds.START]] * 2
    assert pattern.key_str_token.values.tolist() == [["the", " cat"], ["a", ""]]
    other = es.record(model, ["the cat", "b"], tokenizer=tiny.tokenizer())
    assert other.attrs["run"] != cache.attrs["run"]


def test_a_first_token_that_generation_forces_is_part_of_the_decoders_start():
    model = kinds.fresh("BART")
    model.generation_config.forced_bos_token_id = 9
    cache = es.record(model, PROMPTS[0])
    last = es.logit_lens(es.activations(cache, "resid.post", prompt=0, layer=-1, position=-1), cache)
    assert_reads_as(last, kinds.run(model, PROMPTS[0], [9]).logits[0, -1])


@every_seq2seq
def test_generation_is_the_models_own(family):
    model = kinds.shared(family)
    assert generation.can_cache(forms.as_model(model))
    cache, result = es.record(model, PROMPTS, "cross.pattern", generate=5), es.generate(model, PROMPTS, 5)
    for i, prompt in enumerate(PROMPTS):
        own = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0, 1:].tolist()
        pattern = es.activations(cache, "cross.pattern", prompt=i)
        assert pattern.input_token.values.tolist() == [kinds.START, *own]
        assert result.token[i, : len(own)].values.tolist() == own
        assert_close(pattern, kinds.sites(model, prompt, own)["cross.pattern"])


@pytest.mark.parametrize("family", ["T5", "BART", "BERT"])
def test_a_callers_hooks_take_effect_in_either_half(family):
    model = kinds.fresh(family)
    first = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
    for module in (first, kinds.linear_layers(model, 1)["pre"]):
        module.register_forward_pre_hook(lambda module, args: (args[0].flip(-1),))
    options = {"generate": 2} if family in kinds.SEQ2SEQ else {}
    cache = es.record(model, PROMPTS, ["resid.post", "attn.z", "attn.pattern"], **options)
    for i, prompt in enumerate(PROMPTS):
        x = es.activations(cache, "resid.post", prompt=i)
        assert_close(x, kinds.sites(model, prompt, x.input_token.values[1:].tolist())["resid.post"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["Flan-T5", "BART", "BERT", "ModernBERT"])
def test_half_precision(family, dtype):
    model = kinds.fresh(family).to(dtype)
    cache = es.record(model, PROMPTS, ["resid.post", "attn.z", "attn.pattern"], **answered(family))
    x = es.activations(cache, "resid.post", prompt=2)
    states, recorded = kinds.sites(model.float(), PROMPTS[2], ANSWERS[2])["resid.post"], torch.tensor(x.values)
    assert (recorded - states).norm() < 20 * torch.finfo(dtype).eps * states.norm()
    assert_reads_as(es.logit_lens(x, cache), kinds.logits(model, recorded))


def test_what_has_no_meaning_for_a_kind_is_refused():
    model, _, cache = case("BERT")
    for call in (
        lambda: es.record(model, PROMPTS, generate=2),
        lambda: es.record(model, PROMPTS, answers=ANSWERS),
        lambda: es.generate(model, PROMPTS, 2),
        lambda: es.next_tokens(cache),
    ):
        with pytest.raises(ValueError, match="masked model"):
            call()
    with pytest.raises(ValueError, match="another kind of model"):
        es.record(kinds.shared("T5"), cache)
    with pytest.raises(ValueError, match="no language-model head. Load it with AutoModelForMaskedLM"):
        es.record(model.bert, PROMPTS)
    with pytest.raises(ValueError, match="type 'albert', whose sites entoscope does not know"):
        es.record(tiny.build("albert", tiny._PLAIN, auto=transformers.AutoModelForMaskedLM), PROMPTS)


REAL = {
    "google-t5/t5-small": ["translate English to German: The house is wonderful.", "summarize: It rained."],
    "google/flan-t5-small": ["What is the capital city of France, a country in Europe?", "Say yes."],
    "google-bert/bert-base-cased": ["The capital of France is [MASK], a large city.", "He [MASK]."],
    "FacebookAI/roberta-base": ["The capital of France is <mask>, a large city.", "He <mask>."],
}
READ_THE_STORE = """
import sys, entoscope as es
cache = es.open_cache(sys.argv[1])
es.logit_lens(es.activations(cache, "resid.post"), cache, top_k=5)[["probability", "token"]].to_zarr(sys.argv[2])
assert not {"transformers", "transformer_lens", "entoscope.model"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_models_alone_in_a_batch_and_from_a_store(name, tmp_path):
    texts, is_masked = REAL[name], "bert" in name
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForSeq2SeqLM
    try:
        plain, tokenizer = auto.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    model, options = es.load(name), {} if is_masked else {"generate": 5}
    together = es.record(model, texts, store=tmp_path / "store", **options)
    subprocess.run([sys.executable, "-c", READ_THE_STORE, tmp_path / "store", tmp_path / "result"], check=True)
    stored = xr.open_zarr(tmp_path / "result")
    for i, text in enumerate(texts):
        alone, ids = es.record(model, text, **options), tokenizer(text).input_ids
        x = es.activations(alone, "resid.post", prompt=0)
        answer, outputs = x.input_token.values[1:].tolist(), []
        handles = [
            b.register_forward_hook(lambda *call, to=outputs: to.append(call[2][0])) for b in kinds.blocks(plain)
        ]
        own = kinds.run(plain, ids, answer).logits[0]
        for handle in handles:
            handle.remove()
        logits = kinds.logits(plain, torch.stack(outputs).flatten(1, -2))
        assert_close(logits[-1], own)
        batched = es.logit_lens(es.activations(together, "resid.post", prompt=i), together, top_k=5)
        for result in (es.logit_lens(x, alone, top_k=5), batched, stored.isel(prompt=i, position=slice(len(own)))):
            expected = logits.softmax(-1)
            np.testing.assert_allclose(result.probability, expected.topk(5).values, atol=1e-4)
            np.testing.assert_allclose(
                result.probability, expected.gather(-1, torch.tensor(result.token.values)), atol=1e-4
            )
