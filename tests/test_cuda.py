"""On a CUDA device, results are the CPU's."""

import numpy as np
import pytest
import torch
import xarray as xr
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import entoscope as es
from entoscope.kernels import devices, product, readout
from entoscope.kernels.regression import LeastSquares
from entoscope.lenses.engine import loop
from entoscope.translators.files import translator_dataset
from tests import tiny
from tests.oracle import Oracle, assert_close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

PROMPTS = tiny.prompts(60, 3, 41, 64)
SITES = ["embed", "resid.post", "attn.q", "attn.z", "attn.v", "attn.pattern", "mlp.post", "mlp.out"]


class NoFloat64(TorchDispatchMode):
    """Makes the device refuse float64, as a Mac's does."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if any(isinstance(x, torch.Tensor) and x.is_cuda and x.dtype == torch.float64 for x in tree_leaves(result)):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64")
        return result


@pytest.fixture
def like_a_mac(monkeypatch):
    monkeypatch.setattr(product, "_splits_exactly", lambda device: False)
    devices.has_float64.cache_clear()
    with NoFloat64():
        assert not devices.has_float64(devices.resolve_device("cuda"))
        yield
    devices.has_float64.cache_clear()


def test_recording_and_every_lens_with_no_float64(like_a_mac):
    test_recording_and_every_lens("Gemma-2")
    cache = es.record(tiny.fresh().double(), PROMPTS[1], device="cpu")
    x = es.activations(cache, "resid.post")
    assert_close(es.logit_lens(x, cache).logit, es.logit_lens(x, cache, device="cpu").logit)


def test_least_squares_with_no_float64(like_a_mac):
    torch.manual_seed(0)
    states, target, solved = torch.randn(2, 200, 8), torch.randn(200, 8), []
    states[:, 0] *= 100
    for device in map(devices.resolve_device, ("cpu", "cuda")):
        sums = LeastSquares(2, 8, device)
        sums.update(states.to(device), target.to(device))
        maps, whiteners = sums.solve()
        assert maps.device == whiteners.device == device
        solved.append(maps.cpu())
    assert_close(*solved)


@pytest.mark.skipif(bool(torch.version.hip), reason="ROCm may lack the product, and then gets the plain one")
def test_this_device_passes_the_check_of_the_split_product():
    assert isinstance(product.prepare_matrix(torch.ones(8, 8, device="cuda")), product.TensorCoreMatrix)


@pytest.mark.parametrize("family", ["GPT-2", "GPT-J", "Llama", "Gemma-2", "Granite"])
def test_recording_and_every_lens(family):
    model = tiny.shared(family)
    cache, on_gpu = (es.record(model, PROMPTS, SITES, device=device, generate=2) for device in ("cpu", "cuda"))
    assert model.device.type == "cpu"
    for site in SITES:
        xr.testing.assert_allclose(es.activations(on_gpu, site), es.activations(cache, site), atol=1e-4)
    noise = np.random.default_rng(0).normal(0, 0.2, (tiny.LAYERS, tiny.WIDTH, tiny.WIDTH)).astype(np.float32)
    translators = translator_dataset(noise, noise[:, 0], range(tiny.LAYERS), {})
    stream, z, q = (es.activations(cache, site) for site in ("resid.post", "attn.z", "attn.q"))
    asked = {"targets": es.next_tokens(cache), "token_sets": {"low": range(50)}, "measures": ["entropy", "kl"]}
    for read in [
        lambda **on: es.logit_lens(stream, cache, **asked, **on),
        lambda **on: es.logit_lens(z, cache, groups={"head": {"a": [0, 3], "b": [1]}}, **on),
        lambda **on: es.logit_lens(q.isel(head=[3, 0]), cache, targets=[4, 5], **on),
        lambda **on: es.logit_lens(es.activations(cache, "mlp.post", neuron=[7, 2]), cache, sum_over=(), **on),
        lambda **on: es.logit_lens(stream.isel(neuron=[3, 1]), cache, sum_over="neuron", **on),
        lambda **on: es.tuned_lens(stream, cache, translators, **on),
        lambda **on: es.tuned_lens(z, cache, translators, **on),
        lambda **on: es.parameter_lens(es.weights(cache, "mlp.post"), cache, projection="embedding", **on),
        lambda **on: es.token_pairs(cache, "ov", layer=1, head=2, **on),
        lambda **on: es.unembed(es.to_residual(z, cache, **on), cache, **on).to_dataset(),
    ]:
        ours, expected = read(), read(device="cpu")
        for name, values in expected.items():
            if values.dtype.kind == "f" and name != "target_rank":
                assert_close(ours[name], values, 1e-4)
            else:  # near ties may swap
                assert ((ours[name] == values) | values.isnull()).mean() > 0.99


@pytest.mark.parametrize("family", ["Gemma-2"])
def test_patching_generating_and_recording_with_edits(family):
    model, prompts = tiny.shared(family), tiny.prompts(9, 3, 6)
    source = es.record(model, tiny.prompts(9, 3, 6, seed=1), ["attn.z", "attn.pattern"], device="cpu")
    vector = np.random.default_rng(0).normal(size=tiny.WIDTH)
    edits = {
        "replace": [es.activations(source, "attn.z", position=-2), es.activations(source, "attn.pattern", head=1)],
        "remove": es.place(vector, "resid.post", position=-1),
        "add": es.place(0.5, "mlp.post", neuron=[3, 5]),
    }
    text = {"tokenizer": tiny.tokenizer(), "over": "layer"}
    for run in [
        lambda **on: es.patch(model, prompts, **edits, over=["layer", "head"], target=7, versus=8, **on),
        lambda **on: es.patch(model, prompts, **edits, target=7, metric="logit", **on),
        lambda **on: es.patch(model, prompts, **edits, target="xyz", versus=[[4, 5], [6], [7]], **text, **on),
        lambda **on: es.patch(model, prompts, **edits, metric="kl", measure_at=-2, **on),
        lambda **on: es.generate(model, prompts, 3, **edits, **on).token,
        lambda **on: es.generate(model, prompts, 3, **edits, over="layer", temperature=0.7, **on).token,
        lambda **on: es.activations(es.record(model, prompts, **edits, generate=2, **on), "resid.post"),
    ]:
        xr.testing.assert_allclose(run(device="cuda"), run(device="cpu"), atol=1e-4)


def test_edits_with_no_float64(like_a_mac):
    test_patching_generating_and_recording_with_edits("GPT-J")


EDITS = {
    "negated": lambda weight: weight.neg_(),
    "half negated": lambda weight: weight[:256].neg_(),
    "doubled": lambda weight: weight.mul_(2),
    "columns swapped": lambda weight: weight.copy_(weight.flip(1)),
    "rows swapped": lambda weight: weight.copy_(weight.flip(0)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_model_on_the_device_stays_there_and_its_edits_are_seen(edit):
    model = tiny.build("gpt2", tiny.FAMILIES["GPT-2"][1] | {"vocab_size": 512}).cuda()
    for _ in range(2):
        cache = es.record(model, PROMPTS[1])
        logits = model(torch.tensor(PROMPTS[1:2], device="cuda")).logits.topk(5).values.cpu()
        assert_close(es.logit_lens(es.activations(cache, "resid.post", layer=-1), cache).logit, logits)
        EDITS[edit](model.lm_head.weight.data)


def test_bfloat16_on_the_device():
    model = tiny.fresh("Llama").to("cuda", torch.bfloat16)
    cache = es.record(model, PROMPTS, SITES, dtype="float16")
    x = es.activations(cache, "resid.post", prompt=3)
    assert_close(
        es.logit_lens(x, cache).logit, Oracle(model.cpu().float()).logits(torch.tensor(x.values)).topk(5).values
    )


def test_the_fit_and_its_evaluation():
    model, texts = tiny.shared("Gemma-2"), tiny.prompts(*[32] * 300)
    fits = {device: es.fit_translators(model, texts, device=device) for device in ("cpu", "cuda")}
    assert_close(fits["cuda"].kl, fits["cpu"].kl, 2e-3)
    scores = [es.evaluate_lenses(model, PROMPTS, fits, device=device) for device in ("cpu", "cuda")]
    assert_close(scores[1].kl, scores[0].kl, 1e-4)


def test_weights_move_once_and_device_memory_does_not_grow_with_rows(monkeypatch):
    moved, prepare = [], readout.prepare_matrix
    monkeypatch.setattr(readout, "prepare_matrix", lambda weight: moved.append(1) or prepare(weight))
    monkeypatch.setitem(loop.BLOCK_NUMBERS, "cuda", 2**18)
    cache, peaks = es.cache_from_arrays({}, unembedding=torch.randn(256, 3000)), []
    for rows in (2**10, 2**14):
        torch.cuda.reset_peak_memory_stats()
        es.readout(torch.randn(rows, 256), cache)
        peaks.append(torch.cuda.max_memory_allocated())
    assert len(moved) == 1 and peaks[1] < 1.2 * peaks[0]


def test_the_fit_with_no_float64(like_a_mac):
    test_the_fit_and_its_evaluation()
    with pytest.raises(ValueError, match="has no float64.*float32"):
        es.record(tiny.fresh().double(), [1, 2], device="cuda")


def test_a_shared_start_and_a_selection_for_each_site():
    start, sites = tiny.prompts(40)[0], {"resid.post": {}, "mlp.post": {"neuron": [3, 1], "position": -1}}
    prompts = [start + end for end in tiny.prompts(3, 1, 6, 2, 2)]
    caches = [es.record(tiny.shared("Llama"), prompts, sites, device=device) for device in ("cpu", "cuda")]
    for site in sites:
        assert_close(*(es.activations(cache, site) for cache in caches), 1e-3)
