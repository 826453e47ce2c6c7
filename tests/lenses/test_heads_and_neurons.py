import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.kernels.readout import Readout
from entoscope.lenses.engine import loop
from tests import tiny
from tests.oracle import Oracle, assert_close, assert_reads_as

ORACLE = Oracle(tiny.shared("Granite"))  # grouped-query, with a residual multiplier and a logit scale


@pytest.fixture(scope="module")
def cache():
    return es.record(ORACLE.model, tiny.prompts(9, 4), tiny.USUAL_SITES)


@pytest.fixture(params=["plain", "factored", "plain, in small blocks"])
def route(request, monkeypatch):
    monkeypatch.setattr(loop, "factoring_pays", lambda *sizes: request.param == "factored")
    if "small" in request.param:
        monkeypatch.setattr(loop, "BLOCK_NUMBERS", {"cpu": 200})


def each_write(cache):
    """z of layer 1, and [position, head, neuron, d_model]."""
    z = es.activations(cache, "attn.z", prompt=0, layer=1)
    return z, torch.tensor(z.values)[..., None] * ORACLE.weights(1)["attn.z"] * ORACLE.multiplier


@pytest.mark.parametrize(
    ("sum_over", "axes"), [(None, (2,)), ("neuron", (2,)), (["head", "neuron"], (1, 2)), ("head", (1,)), ((), ())]
)
def test_sum_over_adds_writes_before_the_norm(cache, route, sum_over, axes):
    z, writes = each_write(cache)
    writes = writes.sum(axes) if axes else writes
    assert_close(es.to_residual(z, cache, sum_over=sum_over), writes)
    assert_reads_as(es.logit_lens(z, cache, sum_over=sum_over), ORACLE.logits(writes))


def test_groups_are_named_sums(cache, route):
    z, writes = each_write(cache)
    result = es.logit_lens(z[:, ::-1], cache, groups={"head": {"ends": [0, -1], "one": 1}})
    assert result["head"].values.tolist() == ["ends", "one"]
    assert_reads_as(result, ORACLE.logits(torch.stack([writes[:, [0, 3]].sum((1, 2)), writes[:, 1].sum(1)], 1)))
    both = es.logit_lens(z, cache, groups={"head": {"a": [1, 2]}, "neuron": {"b": [0, 5], "c": [7]}})
    assert_reads_as(both.sel(head="a", neuron="b"), ORACLE.logits(writes[:, 1:3][:, :, [0, 5]].sum((1, 2))))


def test_weights_are_found_by_label(cache, route):
    z = es.activations(cache, "attn.z")
    whole = es.logit_lens(z, cache, targets=[3])
    pairs = {"layer": xr.DataArray([2, 0, 2], dims="pick"), "head": xr.DataArray([1, 3, 0], dims="pick")}
    for selection in ({"layer": [2, 0], "head": [3, 1]}, {"layer": 1, "head": 2}, pairs):
        part = es.logit_lens(z.sel(selection).isel(neuron=slice(None, None, -1)), cache, targets=[3])
        xr.testing.assert_allclose(part, whole.sel(selection), atol=1e-5)


@pytest.mark.parametrize("site", ["mlp.post", "mlp.pre", "resid.mid"])
def test_lone_neurons(cache, route, site):
    x = es.activations(cache, site, prompt=0, layer=2, neuron=[5, -1])
    basis = ORACLE.weights(2)["mlp.post"] * ORACLE.multiplier if "mlp" in site else torch.eye(tiny.WIDTH)
    writes = torch.tensor(x.values)[..., None] * basis[[5, -1]]
    assert_reads_as(es.logit_lens(x, cache, sum_over=()), ORACLE.logits(writes))
    assert_reads_as(es.logit_lens(x, cache, sum_over="neuron"), ORACLE.logits(writes.sum(1)))
    assert_reads_as(es.logit_lens(x.sel(neuron=5), cache), ORACLE.logits(writes[:, 0]))


@pytest.mark.parametrize("site", ["attn.q", "attn.k", "attn.v"])
def test_queries_keys_and_values_by_either_route(cache, route, site):
    x = es.activations(cache, site, prompt=0, per_query_head=True)
    assert x.sizes["head"] == tiny.HEADS
    assert_reads_as(es.logit_lens(x, cache), ORACLE.site_logits(site, torch.tensor(x.values)))


def test_the_route_is_chosen_by_cost(monkeypatch):
    cache, calls, factored = es.record("distilgpt2", list(range(300)), "attn.z", layer=0), [], Readout.factored
    monkeypatch.setattr(Readout, "factored", lambda *arguments: calls.append(1) or factored(*arguments))
    es.logit_lens(es.activations(cache, "attn.z", position=-1), cache)
    assert not calls
    x = es.activations(cache, "attn.z", head=[2, 7])
    fast = es.logit_lens(x, cache)
    assert len(calls) == 2
    assert_close(fast.probability, es.readout(es.to_residual(x, cache), cache).probability, 1e-4)


def test_the_parameter_lens_sums_and_groups_vectors(cache):
    w, vectors = es.weights(cache, "attn.z", layer=1), ORACLE.weights(1)["attn.z"]
    assert w.dims == ("head", "neuron", "d_model")
    assert_reads_as(es.parameter_lens(w, cache, sum_over="neuron"), vectors.sum(1) @ ORACLE.unembedding.T)
    grouped = es.parameter_lens(w, cache, groups={"neuron": {"ends": [0, -1]}}).sel(neuron="ends")
    assert_reads_as(grouped, vectors[:, [0, -1]].sum(1) @ ORACLE.unembedding.T)
    assert_reads_as(es.readout(w, cache), ORACLE.logits(vectors))
    repeated = es.weights(cache, "attn.k", layer=1, per_query_head=True)
    assert_close(repeated, ORACLE.weights(1)["attn.k"][[0, 0, 1, 1]])


def test_refusals_name_the_remedy(cache):
    z, w = es.activations(cache, "attn.z"), es.weights(cache, "mlp.post")
    other = es.record(ORACLE.model, [3, 4], "attn.z", layer=0)
    for call, message in [
        (lambda: es.logit_lens(es.activations(cache, "attn.k"), cache), "per_query_head=True"),
        (lambda: es.logit_lens(es.activations(cache, "attn.v", head=0), cache), "per_query_head=True"),
        (lambda: es.logit_lens(es.activations(cache, "attn.pattern"), cache), "cannot be read out"),
        (lambda: es.to_residual(es.activations(cache, "attn.q"), cache), "writes nothing"),
        (lambda: es.logit_lens(z.mean("head"), cache), "no integer 'head' label"),
        (lambda: es.logit_lens(z.mean("layer"), cache), "no integer 'layer' label"),
        (lambda: es.logit_lens(z, other), "no layer 1"),
        (lambda: es.logit_lens(z.sel(head=[0, 1]), cache, groups={"head": {"a": [2]}}), "no head 2"),
        (lambda: es.logit_lens(z, cache, groups={"head": [1]}), "Write it as"),
        (lambda: es.logit_lens(w, cache), "parameter_lens"),
        (lambda: es.parameter_lens(z, cache), "holds activations"),
        (lambda: es.parameter_lens(w, cache, projection="up"), "'up' is unknown"),
        (lambda: es.parameter_lens(w, cache, scale=float("nan")), "scale=nan"),
        (lambda: es.parameter_lens(w, cache, measures="kl"), "own prompts"),
        (lambda: es.weights(cache, "resid.post"), "names no weight"),
        (lambda: es.weights(other, "mlp.post"), "Record again with 'mlp.post'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
