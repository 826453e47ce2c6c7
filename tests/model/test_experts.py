"""Mixtures of experts, against their plain modules."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.cache.tensors import tensors_of
from entoscope.model.forms import as_model
from entoscope.model.taps import Batch, Tap
from entoscope.sites import ROUTER
from tests import tiny
from tests.model import test_more_decoders as more
from tests.oracle import assert_close, child
from tests.sampling import sample

PROMPTS = tiny.prompts(7, 3)
NEURONS = ["mlp.pre", "mlp.pre_linear", "mlp.post"]

_DEEPSEEK = {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 2}
_DEEPSEEK |= {"n_group": 2, "topk_group": 1, "moe_intermediate_size": 16, "num_key_value_heads": 4, "v_head_dim": 8}
_DEEPSEEK |= {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
_GRANITE = {"num_local_experts": 4, "num_experts_per_tok": 2, "residual_multiplier": 0.4}
FAMILIES = {name: more.FAMILIES[name][:2] for name in ("gpt-oss", "OLMoE", "Qwen2-MoE", "Qwen3-MoE", "Qwen3-Next")} | {
    "Jamba": more.FAMILIES["Jamba"][:2],
    "Mixtral": tiny.FAMILIES["Mixtral"],
    "DeepSeek-V3": ("deepseek_v3", tiny._PLAIN | _DEEPSEEK),
    "GraniteMoE": ("granitemoe", tiny._GROUPED | _GRANITE | {"intermediate_size": tiny.WIDTH}),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


@functools.cache
def built(family):
    return tiny.build(*FAMILIES[family])


@functools.cache
def all_weights(family):
    return es.record(built(family))


def mixtures(model):
    found = (child(block, "mlp", "feed_forward", "block_sparse_moe") for block in model.model.layers)
    return {layer: mlp for layer, mlp in enumerate(found) if hasattr(mlp, "experts")}


def plain_run(model, ids, change=lambda layer, router: router):
    """The router in each layer, from the plain router module; and the logits, with every expert run on every token."""
    routers, handles = {}, []

    def densely(layer, module, inputs, output):
        logits, weights, chosen = output
        routers[layer] = change(layer, torch.zeros_like(logits).scatter(1, chosen, weights))
        return logits, routers[layer], torch.arange(logits.shape[1]).expand_as(logits)

    for layer, mlp in mixtures(model).items():
        handles.append(child(mlp, "gate", "router").register_forward_hook(functools.partial(densely, layer)))
    try:
        return routers, model(torch.tensor([ids]), use_cache=False).logits[0]
    finally:
        for handle in handles:
            handle.remove()


def plain_weights(family, mlp):
    """Gate, linear and out, each `[expert, neuron, d_model]`."""
    both, down = mlp.experts.gate_up_proj.detach(), mlp.experts.down_proj.detach()
    if family == "gpt-oss":
        return both[..., ::2].mT, both[..., 1::2].mT, down
    return *both.chunk(2, 1), down.mT


@each_family
def test_the_router_and_its_gradient_are_the_plain_models(family):
    model = built(family)
    cache = es.record(model, PROMPTS, "mlp.router", gradients_of={"target": 5})
    for i, ids in enumerate(PROMPTS):
        with torch.enable_grad():
            routers, logits = plain_run(model, ids, lambda _, router: router.requires_grad_())
            slopes = torch.autograd.grad(logits[-1].log_softmax(0)[5], list(routers.values()))
        chosen = {"prompt": i, "position": range(len(ids))}
        x, expected = es.activations(cache, "mlp.router", **chosen), torch.stack(list(routers.values())).detach()
        assert x.dims == ("layer", "position", "expert") and x.layer.values.tolist() == list(routers)
        assert_close(x, expected)
        assert np.array_equal(x == 0, expected == 0) and (x == 0).any()
        assert slopes[-1][-1].all()  # so those not chosen are compared too
        assert_close(es.gradients(cache, "mlp.router", **chosen), torch.stack(slopes), 1e-3)


@each_family
@pytest.mark.parametrize("scale, shift", [(0, 0), ([0, 1], 0), (1, [0.5, -0.25])])
def test_a_write_may_weigh_any_number_of_experts(family, scale, shift):
    def change(router):
        scales, shifts = (torch.tensor(np.resize(x, router.shape[-1]), dtype=router.dtype) for x in (scale, shift))
        return router * scales + shifts

    model, seen = as_model(built(family), None), []
    taps = [Tap(ROUTER, 1, lambda x, _: change(x), writes=True), Tap(ROUTER, 1, lambda x, _: seen.append(x))]
    logits = model.run(Batch.of([np.array(PROMPTS[0])]), taps, logits=True)
    routers, expected = plain_run(built(family), PROMPTS[0], lambda layer, x: change(x) if layer == 1 else x)
    assert_close(logits[0], expected.detach(), 5e-4)
    assert_close(seen[0][0], routers[1].detach())


def test_the_router_is_selected_stored_packed_and_searched(tmp_path):
    model = built("DeepSeek-V3")
    whole = es.activations(es.record(model, PROMPTS, "mlp.router"), "mlp.router")
    store = es.record(model, PROMPTS, {"mlp.router": {"expert": [-1, 1]}}, store=tmp_path / "store")
    xr.testing.assert_equal(es.activations(store, "mlp.router"), whole.sel(expert=[1, 3]))
    xr.testing.assert_equal(es.activations(store, "mlp.router", expert=3), whole.sel(expert=3))
    packed = es.activations(store, "mlp.router", expert=3, layer=2, packed=True)
    column = whole.sel(expert=3, layer=2).values
    assert_close(packed, column[~np.isnan(column)])
    best = es.top_contexts(es.activations(store, "mlp.router"), store, top_k=1).sel(expert=3, layer=2, top=0)
    assert best.value == np.nanmax(column) == column[best.prompt, best.position]
    with pytest.raises(ValueError, match="no expert 0"):
        es.activations(store, "mlp.router", expert=0)
    with pytest.raises(ValueError, match="cannot be read out.*plot_experts"):
        es.logit_lens(whole, store)
    with pytest.raises(ValueError, match="no site 'mlp.router'"):
        es.record(model, PROMPTS, "mlp.router", layer=0)


def test_the_router_is_recorded_while_generating_and_after_a_shared_start():
    model, start = built("Mixtral"), tiny.prompts(40)[0]
    for prompts, generate in ((PROMPTS, 3), ([start + end for end in tiny.prompts(*[2] * 8)], 0)):
        cache = es.record(model, prompts, "mlp.router", generate=generate)
        x = es.activations(cache, "mlp.router", prompt=1)
        assert_close(x, torch.stack(list(plain_run(model, x.input_token.values.tolist())[0].values())).detach())


@pytest.mark.parametrize("family", ["gpt-oss", "DeepSeek-V3"])
def test_in_half_precision_the_checks_pass(family):
    model = tiny.build(*FAMILIES[family]).bfloat16()
    x = es.activations(es.record(model, PROMPTS[0], "mlp.router", gradients_of={"target": 5}), "mlp.router")
    assert ((x != 0).sum("expert") == 2).all()
    assert_close(x.sum("expert"), np.full(x.shape[:-1], getattr(model.config, "routed_scaling_factor", 1)), 0.02)
    assert_close(es.weights(es.record(model), "mlp.pre", layer=1), plain_weights(family, mixtures(model)[1])[0].float())


@pytest.mark.parametrize("fault", ["scaled", "swapped"])
def test_experts_that_their_weights_do_not_explain_are_refused(fault, monkeypatch):
    model = tiny.build(*FAMILIES["Mixtral"])
    kind = type(model.model.layers[0].mlp.experts)
    forward, gating = kind.forward, kind._apply_gate
    if fault == "scaled":
        monkeypatch.setattr(kind, "forward", lambda *call: 1.05 * forward(*call))
    else:
        monkeypatch.setattr(kind, "_apply_gate", lambda self, both: gating(self, both.roll(tiny.NEURONS, -1)))
    for prompts, site in ((PROMPTS, "mlp.router"), (None, "mlp.post")):
        with pytest.raises(ValueError, match="cannot be read: in layer 0.*experts"):
            es.record(model, prompts, site)
    assert not any(name.startswith("mlp") for name in es.record(model)["weights"].children)


@each_family
def test_the_weights_are_the_plain_modules(family):
    cache = all_weights(family)
    for layer, mlp in mixtures(built(family)).items():
        for site, expected in zip(NEURONS, plain_weights(family, mlp), strict=True):
            w = es.weights(cache, site, layer=layer)
            assert w.dims == ("expert", "neuron", "d_model") and np.array_equal(w, expected)
            assert np.array_equal(es.weights(cache, site, layer=layer, expert=-1, neuron=[3, 1]), expected[-1, [3, 1]])
        if (shared := child(mlp, "shared_expert", "shared_experts")) is None:
            with pytest.raises(ValueError, match="no shared expert"):
                es.weights(cache, "mlp.post", expert="shared")
            continue
        matrices = shared.gate_proj.weight, shared.up_proj.weight, shared.down_proj.weight.T
        for site, expected in zip(NEURONS, matrices, strict=True):
            w = es.weights(cache, site, layer=layer, expert="shared")
            assert w.expert == "shared" and np.array_equal(w, expected.detach())


@pytest.mark.parametrize("family", ["gpt-oss", "Qwen3-MoE"])
def test_a_loaded_models_experts_are_not_copied(family, tmp_path):
    built(family).save_pretrained(tmp_path)
    model = es.load(tmp_path)
    cache, own = es.record(model), {p.untyped_storage().data_ptr() for p in model._anatomy.model.parameters()}
    for site in NEURONS:
        held = tensors_of(cache[f"weights/{site}.experts"].variables["weight"])
        assert len(held) == tiny.LAYERS and {each.untyped_storage().data_ptr() for each in held} <= own


@pytest.mark.parametrize("source", ["memory", "store", "dask"])
def test_the_parameter_lens_and_search_read_experts(source, tmp_path):
    model, cache = built("DeepSeek-V3"), all_weights("DeepSeek-V3")
    if source != "memory":
        es.record(model, store=tmp_path / "store")
        cache = es.open_cache(tmp_path / "store", chunks={} if source == "dask" else None)
    unembedding = model.lm_head.weight.detach().T
    logits = torch.stack([plain_weights("DeepSeek-V3", mlp)[2] for mlp in mixtures(model).values()]) @ unembedding
    w = es.weights(cache, "mlp.post", layer=[1, 2])
    result = es.parameter_lens(w, cache, top_k=2)
    assert result.token.dims == ("layer", "expert", "neuron", "top")
    assert np.array_equal(result.token, logits.topk(2).indices)
    assert_close(es.unembed(w, cache, norm=False), logits)
    assert_close(es.readout(w, cache, norm=False, sum_over="neuron").logit, logits.sum(2).topk(5).values)
    last = es.parameter_lens(w, cache, groups={"neuron": {"last": [-1]}})  # the dense layer is wider
    assert_close(last.logit, logits[:, :, -1:].topk(5).values)
    found = es.search(w, cache, 7, top_k=3)
    assert_close(found.score, logits[..., 7].flatten().topk(3).values)
    assert_close(found.score, logits[found.layer.values - 1, found.expert.values, found.neuron.values, 7])

    shared = es.weights(cache, "mlp.post", expert="shared")
    logits = torch.stack([mlp.shared_experts.down_proj.weight.detach().T for mlp in mixtures(model).values()])
    logits = logits @ unembedding
    last = es.parameter_lens(shared, cache, groups={"neuron": {"last": [-1]}})
    assert_close(last.logit, logits[:, -1:].topk(5).values)
    found = es.search(shared, cache, 7, top_k=1)
    assert found.expert.values.tolist() == ["shared"]
    assert_close(found.score, [logits[..., 7].max()])


def test_dense_layers_and_those_with_experts_are_read_apart(tmp_path):
    model, cache = built("DeepSeek-V3"), all_weights("DeepSeek-V3")
    dense = model.model.layers[0].mlp.down_proj.weight.detach().T
    assert np.array_equal(es.weights(cache, "mlp.post", layer=0), dense)
    assert es.weights(cache, "mlp.post", expert=2).layer.values.tolist() == [1, 2]
    assert es.activations(es.record(model, PROMPTS, "mlp.post"), "mlp.post").layer.values.tolist() == [0]
    for chosen in ({}, {"layer": [0, 1]}, {"layer": 0, "expert": 1}, {"layer": 0, "expert": "shared"}):
        with pytest.raises(ValueError, match="experts in layer 1.*none in layer 0.*one array"):
            es.weights(cache, "mlp.post", **chosen)
    for expert in ("Shared", [0, "shared"]):
        with pytest.raises(ValueError, match="'shared' alone"):
            es.weights(cache, "mlp.post", expert=expert)
    with pytest.raises(ValueError, match="no expert axis"):
        es.weights(all_weights("Mixtral"), "attn.z", expert="shared")

    some = es.record(model, sites={"mlp.post": {"layer": -1}, "mlp.pre": {}}, layer=0, store=tmp_path / "store")
    xr.testing.assert_equal(es.weights(some, "mlp.post", layer=2), es.weights(cache, "mlp.post", layer=2))
    with pytest.raises(ValueError, match="no weights of experts for 'mlp.pre'"):
        es.weights(some, "mlp.pre", expert=0)
    with pytest.raises(FileExistsError, match="different layers"):
        es.record(model, sites={"mlp.post": {"layer": 1}, "mlp.pre": {}}, layer=0, store=tmp_path / "store")


@pytest.mark.parametrize("family", sample(FAMILIES, ["Mixtral", "gpt-oss"]))
def test_the_activations_of_experts_are_refused_with_what_to_do(family):
    for site in NEURONS:
        with pytest.raises(ValueError, match="mixture of experts.*'mlp.router'.*weights"):
            es.record(built(family), PROMPTS, site, layer=1)
    for site in set(es.SITES) - {*NEURONS, "mlp.router"}:
        try:
            es.record(built(family), PROMPTS, site)
        except ValueError as error:
            assert "Choose another site" in str(error)


def test_llama_4_which_weighs_its_experts_inputs_is_refused():
    with pytest.raises(ValueError, match="no site 'mlp.router'.*weighted sum of the outputs"):
        es.record(more.built("Llama 4"), PROMPTS, "mlp.router")
