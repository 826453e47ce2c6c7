"""Gradients against autograd on the plain modules, and the estimates that are made from them."""

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from tests import tiny
from tests.edit_oracle import EditOracle
from tests.oracle import Oracle, assert_close
from tests.sampling import sample

PROMPTS = tiny.prompts(7, 3, 6)
MEASURE = {"target": [5, 6, 7], "versus": 9}


def expected_gradients(model, ids, measure, sites, edits=()):
    with torch.enable_grad():
        run = EditOracle(model).run(ids, list(edits))
        places = [place for place in run.seen if place[0] in sites]
        found = torch.autograd.grad(measure(run.logits), [run.seen[place] for place in places], materialize_grads=True)
    return dict(zip(places, found, strict=True))


def assert_gradients(cache, prompt, expected, length):
    sites = {site for site, _ in expected}
    by_site = {site: es.gradients(cache, site, prompt=prompt, position=range(length)) for site in sites}
    for (site, layer), gradient in expected.items():
        found = by_site[site] if site == "embed" else by_site[site].sel(layer=layer)
        if site == "attn.pattern":  # a key outside a window is never written, so its gradient has no use
            x = es.activations(cache, site, prompt=prompt, layer=layer, position=range(length))
            found, gradient = found.where(x > 0, 0)[..., :length], gradient[:, :length, :length]
        assert_close(
            found, gradient if site == "attn.pattern" else gradient[:length], 1e-4 * (1 + gradient.abs().max().item())
        )


@pytest.mark.parametrize("family", sample(tiny.FAMILIES))
def test_every_site_agrees_with_autograd(family):
    model = tiny.fresh(family)
    sites, computed = list(Oracle(model).sites(PROMPTS[1])), []
    hooks = [parameter.register_hook(computed.append) for parameter in model.parameters()]
    cache = es.record(model, PROMPTS, sites, gradients_of=MEASURE)
    assert not computed and all(parameter.grad is None for parameter in model.parameters())
    for hook in hooks:
        hook.remove()
    for i in (0, 1):
        expected = expected_gradients(model, PROMPTS[i], lambda x, i=i: x[-1, 5 + i] - x[-1, 9], sites)
        assert {site for site, _ in expected} == set(sites)
        assert_gradients(cache, i, expected, len(PROMPTS[i]))


@pytest.mark.parametrize(
    ("options", "measure"),
    [
        ({"target": 5}, lambda x: x[-1].log_softmax(-1)[5]),
        ({"target": 5, "metric": "logit", "measure_at": 1}, lambda x: x[1, 5] - x[1].mean()),
        ({"target": [[5, 8]] * 3, "metric": "probability"}, lambda x: x[-1].softmax(-1)[[5, 8]].sum()),
    ],
)
@pytest.mark.parametrize("family", ["Gemma-2", "Cohere"])
def test_each_metric_from_a_store_of_an_edited_run(family, options, measure, tmp_path):
    model, edit = tiny.shared(family), es.place(0, "mlp.out", layer=1)
    arguments = {"replace": edit, "store": tmp_path / "s", "dtype": "float16", "answers": [[1, 2], [3], [4]]}
    with torch.inference_mode():
        cache = es.record(model, PROMPTS, "attn.z", gradients_of=options, **arguments)
    expected = expected_gradients(model, PROMPTS[2], measure, ["attn.z"], [("mlp.out", 1, lambda x: x * 0)])
    assert_gradients(cache, 2, expected, 6)
    assert not es.gradients(cache, "attn.z", prompt=2, position=6).any()
    es.record(model, PROMPTS, "attn.z", gradients_of=options, **arguments)
    with pytest.raises(FileExistsError, match="different gradients"):
        es.record(model, PROMPTS, "attn.z", gradients_of={"target": 6}, **arguments)


def test_a_target_of_several_tokens():
    model, options = tiny.shared(), {"tokenizer": tiny.tokenizer(), "prepend_bos": False}
    cache = es.record(model, ["the", "a cat"], "mlp.post", gradients_of={"target": " dog", "versus": " a"}, **options)
    total = {}
    for sign, text in ((1, " dog"), (-1, " a")):
        ids = tiny.tokenizer()("a cat" + text).input_ids
        found = expected_gradients(
            model, ids, lambda x, ids=ids: x.log_softmax(-1)[range(1, len(ids) - 1), ids[2:]].sum(), ["mlp.post"]
        )
        total = {place: total.get(place, 0) + sign * gradient[:2] for place, gradient in found.items()}
    assert_gradients(cache, 1, total, 2)


@pytest.fixture(scope="module")
def runs():
    model, sites = tiny.shared("Llama"), ["resid.pre", "attn.q", "attn.k", "attn.z", "attn.pattern", "mlp.post"]
    return (
        model,
        es.record(model, tiny.prompts(7, 3, 6, seed=1), sites),
        es.record(model, PROMPTS, sites, gradients_of=MEASURE),
    )


@pytest.mark.parametrize(
    ("site", "over"),
    [
        ("resid.pre", ["layer", "position"]),
        ("attn.k", ["head", "layer"]),
        ("attn.pattern", ["layer", "key_position", "position"]),
        ("mlp.post", ["neuron", "layer"]),
    ],
)
def test_the_estimate_is_the_difference_times_the_gradient(runs, site, over):
    model, clean, corrupt = runs
    edit = es.activations(clean, site, layer=[2, 0]).isel(position=[4, 0, 2])
    edit = edit.isel({dim: [1, 0] for dim in ("head", "neuron") if dim in over})
    products = (edit - es.activations(corrupt, site)) * es.gradients(corrupt, site)
    result, exact = (
        es.patch(model, PROMPTS, replace=edit, over=over, method=m, **MEASURE) for m in ("gradient", "exact")
    )
    expected = products.sum(set(products.dims) - {"prompt", *over}).transpose(*exact.effect.dims)
    assert result.effect.isnull().equals(exact.effect.isnull())
    assert_close(result.effect.fillna(0), expected.sel({dim: exact[dim] for dim in over}))
    assert_close(result.baseline, exact.baseline)


def test_small_edits_are_estimated_closely(runs):
    model, clean, corrupt = runs
    size, unit = xr.DataArray([1e-3, -2e-3], dims="size"), {"dims": "unit"}
    nearby = [
        (x := es.activations(corrupt, site)) + 2e-3 * (es.activations(clean, site) - x) for site in ("attn.q", "attn.k")
    ]
    heads = {"layer": xr.DataArray([0, 2], **unit), "head": xr.DataArray([1, 3], **unit)}
    for options in (
        {
            "add": [size * es.place(np.cos(np.arange(32)), "resid.post"), es.place(1e-3, "attn.z", position=-1)],
            "over": "size",
        },
        {"add": es.place(1e-2, "attn.z", **heads), "over": ["unit", "position"]},
        {"replace": nearby, "over": "layer", "where": xr.DataArray([True, False, True], dims="layer")},
    ):
        estimate, exact = (
            es.patch(model, PROMPTS, method=m, **options, **MEASURE).effect for m in ("gradient", "exact")
        )
        assert_close(estimate, exact, 0.03 * float(abs(exact).max()))


def test_a_removal_is_estimated_from_what_it_takes(runs):
    model, _, corrupt = runs
    direction = xr.DataArray(np.eye(32)[[1, 4]], dims=("direction", "neuron"))
    result = es.patch(
        model, PROMPTS, remove=es.place(direction, "resid.pre"), over="layer", method="gradient", **MEASURE
    )
    products = es.activations(corrupt, "resid.pre") * es.gradients(corrupt, "resid.pre")
    assert_close(result.effect, -products.sel(neuron=[1, 4]).sum(["position", "neuron"]))


def test_what_has_no_estimate_is_refused(runs):
    model, clean, corrupt = runs
    z, q = (es.activations(clean, site) for site in ("attn.z", "attn.q"))
    for options in (
        {"replace": z, "over": "head"},
        {"replace": [z, q], "over": "layer"},
        {"replace": z, "add": es.place(1, "embed"), "over": "layer"},
    ):
        with pytest.raises(ValueError, match="do not add"):
            es.patch(model, PROMPTS, method="gradient", **options, **MEASURE)
    with pytest.raises(ValueError, match="gradient of 'kl' is zero"):
        es.patch(model, PROMPTS, replace=z, over="layer", method="gradient", metric="kl")
    with pytest.raises(ValueError, match="gradients_of=.*target, versus"):
        es.record(model, PROMPTS, gradients_of={"targets": 5})
    with pytest.raises(ValueError, match="no gradients for 'attn.z'.*gradients_of="):
        es.gradients(clean, "attn.z")
    with pytest.raises(ValueError, match="trust_labels"):
        es.logit_lens(es.gradients(corrupt, "attn.z"), corrupt)


def test_answers_under_hooks_are_refused():
    model = tiny.fresh()
    model.transformer.h[0].mlp.register_forward_hook(lambda module, inputs, output: output - output[:, -1:])
    with pytest.raises(ValueError, match="answers or with gradients_of"):
        es.record(model, PROMPTS, answers=5, gradients_of=MEASURE)


def test_the_end_of_a_generated_run_is_not_taken_for_the_measured_position():
    cache = es.record(tiny.shared(), PROMPTS, generate=2, gradients_of=MEASURE)
    plain = es.record(tiny.shared(), PROMPTS, gradients_of=MEASURE)
    assert_close(*(es.gradients(each, "resid.post", prompt=1, position=2) for each in (cache, plain)))
    with pytest.raises(ValueError, match="position -1 counts from the last generated token"):
        es.gradients(cache, "resid.post", position=-1)
    with pytest.raises(ValueError, match="position -1 counts from the last generated token"):
        es.record(tiny.shared(), PROMPTS, generate=2, position=-1, gradients_of=MEASURE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="autograd needs a real CUDA device")
def test_on_a_gpu():
    model, measure = tiny.shared("Llama"), {"target": 5, "versus": 6}
    caches = [es.record(model, PROMPTS, "attn.z", gradients_of=measure, device=device) for device in ("cpu", "cuda")]
    assert_close(*(es.gradients(cache, "attn.z") for cache in caches), 1e-3)
    sweep = {"replace": es.place(0, "attn.z"), "over": ["layer", "head", "position"], "method": "gradient"}
    assert_close(
        *(es.patch(model, PROMPTS, device=device, **sweep, **measure).effect for device in ("cpu", "cuda")), 1e-3
    )
