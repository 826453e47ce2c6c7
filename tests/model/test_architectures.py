"""Every site and lens on every family, against oracles on the plain `transformers` modules."""

import functools
import re
from pathlib import Path

import pytest
import torch

import entoscope as es
from tests import tiny
from tests.oracle import Oracle, assert_close, assert_reads_as
from tests.sampling import sample

PROMPTS = tiny.prompts(7, 11)
every_family = pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.VARIANTS])


@functools.cache
def case(family):
    """The oracle, its activations for the shorter prompt, and a cache of every site that it found."""
    oracle = Oracle(tiny.shared(family))
    expected = oracle.sites(PROMPTS[0])
    return oracle, expected, es.record(oracle.model, PROMPTS, list(expected))


def shorter(cache, site, **options):
    return es.activations(cache, site, prompt=0, position=range(7), **options)


@every_family
def test_each_site_is_right_or_refused_with_its_reason(family):
    oracle, expected, cache = case(family)
    reasons = {"resid.mid": "in parallel", "mlp.pre_linear": "not gated|mixture of experts"}
    for site in tiny.USUAL_SITES:
        if site in expected:
            assert_close(shorter(cache, site), expected[site])
        else:
            with pytest.raises(ValueError, match=f"has no site '{site}'.*({reasons.get(site, 'mixture of experts')})"):
                es.record(oracle.model, PROMPTS, site)
    parts = [es.activations(cache, site) for site in ("resid.pre", "attn.out", "mlp.out", "resid.post")]
    assert_close(parts[0] + parts[1] + parts[2], parts[3])


@every_family
def test_the_logit_lens_on_each_site(family):
    oracle, expected, cache = case(family)
    for site in set(expected) - {"attn.pattern"}:
        result = es.logit_lens(shorter(cache, site, per_query_head=True), cache)
        assert_reads_as(result, oracle.site_logits(site, expected[site]))
    last = es.logit_lens(shorter(cache, "resid.post", layer=-1), cache)
    assert_reads_as(last, oracle.model(torch.tensor(PROMPTS[:1])).logits[0])


@every_family
def test_the_parameter_lens_on_each_weight(family):
    oracle = case(family)[0]
    cache, expected = es.record(oracle.model, layer=[1, 2]), oracle.weights(1)
    experts = {f"mlp.{name}.experts" for name in ("pre", "pre_linear", "post") if family == "Mixtral"}
    assert set(cache["weights"].children) == set(expected) | experts
    for site, vectors in expected.items():
        w = es.weights(cache, site, layer=1)
        assert_close(w, vectors, 0)
        assert_reads_as(es.parameter_lens(w, cache), vectors @ oracle.unembedding.T)
        assert_reads_as(
            es.parameter_lens(w, cache, projection="embedding", scale=-2), -2 * vectors @ oracle.embedding.T
        )


@pytest.mark.parametrize("family", sample([*tiny.FAMILIES, *tiny.VARIANTS]))
def test_a_store_reads_as_memory_does(family, tmp_path):
    _, expected, cache = case(family)
    es.save_cache(cache, tmp_path / "s")
    stored = es.open_cache(tmp_path / "s")
    for site in set(expected) & {"attn.q", "attn.v", "mlp.pre", "resid.post"}:
        results = [es.logit_lens(es.activations(c, site, per_query_head=True), c) for c in (stored, cache)]
        assert results[0].identical(results[1])


def test_the_manuals_table_of_architectures_is_true():
    page = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text(encoding="utf-8").split("\n## ")[1]
    header, _, *rows = [line.strip("|").split("|") for line in re.findall(r"^\|.*", page, re.M)]
    sites = [re.findall(r"`(.*?)`", cell) for cell in header[1:]]
    sites[0] = [site for site in tiny.USUAL_SITES if not any(site in others for others in sites[1:])]
    table = {
        row[0].strip(): {site for names, cell in zip(sites, row[1:], strict=True) if "yes" in cell for site in names}
        for row in rows
    }
    assert table == {family: set(case(family)[1]) for family in tiny.FAMILIES}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", sample(tiny.FAMILIES))
def test_half_precision_models_are_read_in_float32(family, dtype):
    model = tiny.fresh(family).to(dtype)
    cache = es.record(model, PROMPTS[0], list(case(family)[1]))
    assert cache.attrs["model_dtype"] == str(dtype).removeprefix("torch.")
    states = Oracle(model).sites(PROMPTS[0])["resid.post"].float()
    recorded = torch.tensor(shorter(cache, "resid.post").values)
    assert (recorded - states).norm() < 10 * torch.finfo(dtype).eps * states.norm()
    oracle = Oracle(model.float())
    for site in ("resid.post", "attn.z", "attn.q"):
        x = shorter(cache, site)
        assert_reads_as(es.logit_lens(x, cache), oracle.site_logits(site, torch.tensor(x.values)))


@pytest.mark.parametrize("family", sample(tiny.FAMILIES))
def test_a_bridge_in_compatibility_mode_gives_the_same_probabilities(family):
    oracle, expected, _ = case(family)
    bridge = tiny.bridged(tiny.fresh(family))
    es.record(bridge, PROMPTS)
    bridge.enable_compatibility_mode(disable_warnings=True)
    cache = es.record(bridge, PROMPTS, list(expected))
    assert cache.attrs["compatibility_mode"]
    for site in ("resid.post", "resid.pre"):
        result = es.logit_lens(shorter(cache, site), cache)
        assert_close(result.probability, oracle.logits(expected[site]).softmax(-1).topk(5).values)


def test_opt_350ms_layout_is_read_where_it_can_be():
    oracle = Oracle(tiny.build(*tiny.OPT_350M))
    expected = oracle.sites(PROMPTS[0])
    cache = es.record(oracle.model, PROMPTS, ["resid.post", "attn.z", "mlp.post"])
    for site in ("resid.post", "attn.z", "mlp.post"):
        assert_reads_as(es.logit_lens(shorter(cache, site), cache), oracle.site_logits(site, expected[site]))
    for site, reason in [("embed", "narrower"), ("resid.mid", "not a sum"), ("mlp.out", "not a sum")]:
        with pytest.raises(ValueError, match=reason):
            es.record(oracle.model, PROMPTS, site)


def test_a_model_that_computes_something_else_is_refused():
    model = tiny.fresh()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 1.1)
    with pytest.raises(ValueError, match="differs from the model's own logits"):
        es.record(model, PROMPTS)
    model = tiny.fresh()
    model.transformer.h[1].mlp.c_proj.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(ValueError, match="in layer 1, mlp.post @ W_out"):
        es.record(model, PROMPTS, "mlp.post")
    with pytest.raises(ValueError, match="scale_attn_weights"):
        es.record(tiny.build("gpt2", tiny.FAMILIES["GPT-2"][1] | {"scale_attn_weights": False}), PROMPTS)


@pytest.mark.parametrize("form", ["object", "bridge", "folder"])
def test_a_model_that_is_not_causal_is_refused(form, tmp_path):
    model = tiny.build("gemma3_text", tiny.FAMILIES["Gemma-3"][1] | {"use_bidirectional_attention": True})
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not causal"):
        es.record(tmp_path if form == "folder" else tiny.bridged(model) if form == "bridge" else model, PROMPTS)


def test_a_config_that_the_bridge_misreads_is_refused():
    model = tiny.build("falcon", tiny.VARIANTS["Falcon, ALiBi"][1] | {"num_key_value_heads": 2})
    with pytest.raises(ValueError, match="is refused: a pass over a few tokens fails"):
        es.record(model, PROMPTS)
