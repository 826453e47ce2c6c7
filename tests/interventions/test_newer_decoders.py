"""Edits on mixtures of experts, hybrids and other newer decoders, against hooks on the plain modules."""

import functools

import numpy as np
import pytest
import torch

import entoscope as es
from entoscope.model.forms import as_model
from entoscope.sites import SITES
from tests import tiny
from tests.edit_oracle import added, replaced, run_newer_decoder
from tests.model.test_more_decoders import built
from tests.oracle import assert_close
from tests.sampling import sample

PROMPTS, ALL = tiny.prompts(9, 5), slice(None)
ASKED = {"target": 7, "versus": 9}
# With the sites that can be read but not edited.
FAMILIES = {
    **dict.fromkeys(("Mixtral", "Qwen3-MoE", "OLMoE", "gpt-oss", "LFM2", "Jamba", "Mamba", "Falcon-H1"), ""),
    **dict.fromkeys(("DeepSeek-V3", "Qwen3-Next", "Qwen3.5"), ""),
    "MPT": "attn.v",
    "Gemma-4": "resid.mid",
}


@functools.cache
def case(family):
    plain = tiny.shared(family) if family in tiny.FAMILIES else built(family)
    return plain, as_model(plain)


def difference(run):
    return run.logits[-1, 7] - run.logits[-1, 9]


@pytest.mark.parametrize("family", sample(FAMILIES, ["Mixtral", "LFM2", "MPT"]))
def test_each_site_is_edited_as_on_the_plain_model_or_refused(family):
    plain, model = case(family)
    model.verify()
    seen, random, arrays, edits = run_newer_decoder(plain, PROMPTS[0]).seen, np.random.default_rng(0), [], []
    for site in SITES.values():
        layers = model.layers_with(site)
        if site.name in FAMILIES[family].split() or not model.has(site, layers):
            with pytest.raises(ValueError, match=f"'{site.name}'.*: .* Choose another site"):
                es.patch(model, PROMPTS, add=es.place(0.1, site.name), **ASKED)
        elif (site.name, layers[0]) in seen:
            noise = 0.1 if site.is_pattern else random.normal(0, 0.2, seen[site.name, layers[0]].shape[-1])
            arrays.append(es.place(noise, site.name, position=[1, -1]))
            change = added((ALL, [1, -1]) if site.is_pattern else [1, -1], torch.tensor(noise).float())
            edits += [(site.name, layer, change) for layer in (layers if site.layered else [0])]
    states = es.activations(es.record(model, PROMPTS, add=arrays), "resid.post")
    result = es.patch(model, PROMPTS, add=arrays, over="position", **ASKED)
    first = es.generate(model, PROMPTS, 2, add=arrays).token[:, 0]
    for prompt, ids in enumerate(PROMPTS):
        run = run_newer_decoder(plain, ids, edits)
        assert_close(states[prompt, :, : len(ids)], run.site("resid.post"), 5e-4)
        assert first[prompt] == run.logits[-1].argmax()

        def only_last(site, change):
            last = (ALL, -1) if SITES[site].is_pattern else -1
            return lambda x: replaced(last, change(x)[last])(x)

        run = run_newer_decoder(plain, ids, [(site, layer, only_last(site, change)) for site, layer, change in edits])
        assert_close(result.patched.sel(prompt=prompt, position=-1), difference(run), 5e-4)


@pytest.mark.parametrize("family", ["Mixtral", "gpt-oss", "DeepSeek-V3"])
def test_each_expert_is_ablated_or_forced_in_one_call(family):
    plain, model = case(family)
    for value in (0, 0.7):
        asked = {"replace": es.place(value, "mlp.router"), "over": ["layer", "expert"], **ASKED}
        exact, estimate = (es.patch(model, PROMPTS, method=method, **asked) for method in ("exact", "gradient"))
        assert abs(exact.effect).max() > 0.01
        for prompt, layer in [(0, 1), (1, 2)]:
            with torch.enable_grad():
                run = run_newer_decoder(plain, PROMPTS[prompt])
                (slope,) = torch.autograd.grad(difference(run), router := run.seen["mlp.router", layer])
            assert_close(estimate.effect.sel(prompt=prompt, layer=layer), ((value - router.detach()) * slope).sum(0))
            for expert in exact.expert.values.tolist():
                run = run_newer_decoder(plain, PROMPTS[prompt], [("mlp.router", layer, replaced((ALL, expert), value))])
                assert_close(exact.patched.sel(prompt=prompt, layer=layer, expert=expert), difference(run))


def test_an_experts_weights_keep_their_place_and_a_cache_keeps_the_edit():
    plain, model = case("Mixtral")
    cache = es.record(model, PROMPTS, "mlp.router", replace=es.place(0.5, "mlp.router", layer=1, expert=-1))
    weights = es.activations(cache, "mlp.router", layer=1, expert=-1)
    assert (weights[0] == 0.5).all()
    result = es.patch(model, cache, add=es.place(weights.mean(), "mlp.router"), **ASKED)
    for name, value in (("baseline", 0.5), ("patched", 1.0)):
        run = run_newer_decoder(plain, PROMPTS[1], [("mlp.router", 1, replaced((ALL, -1), value))])
        assert_close(result[name][1], difference(run))
    with pytest.raises(ValueError, match="has no expert axis"):
        es.place(0, "mlp.out", expert=1)
