"""attribute, search, token_pairs and singular_vectors."""

import numpy as np
import pytest
import torch
import xarray as xr
from transformer_lens.model_bridge.sources import build_bridge_from_module

import entoscope as es
from entoscope.kernels import pairs
from tests import tiny
from tests.oracle import Oracle, assert_close
from tests.sampling import sample

PROMPTS, TARGETS, VERSUS = tiny.prompts(7, 3, 11), [5, 6, 7], 9
SITES = ["embed", "attn.z", "mlp.out"]


def added_up(result):
    parts = (
        result[name].sum([d for d in result[name].dims if d not in result.total.dims])
        for name in result
        if name != "total"
    )
    return sum(parts)


@pytest.mark.parametrize(
    "family", sample([*tiny.FAMILIES, *tiny.VARIANTS], ["GPT-2", "GPT-NeoX", "Gemma-2", "Granite", "Mixtral"])
)
def test_the_parts_add_up_to_the_models_own_logit_difference(family):
    model, neurons = tiny.shared(family), family != "Mixtral"
    logits = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS]).double()
    if cap := getattr(model.config, "final_logit_softcapping", None):
        logits = cap * torch.atanh(logits / cap)
    cache = es.record(model, PROMPTS, SITES + ["mlp.post"] * neurons)
    result = es.attribute(cache, TARGETS, VERSUS)
    assert result.attention.dims == ("prompt", "layer", "head") and result.mlp.dims == ("prompt", "layer")
    assert_close(result.total, logits[range(3), TARGETS] - logits[:, VERSUS])
    assert_close(added_up(result), result.total)
    for centre in (True, False):
        alone = es.attribute(cache, VERSUS, centre=centre)
        assert_close(alone.total, logits[:, VERSUS] - centre * logits.mean(1))
        assert_close(added_up(alone), alone.total)
    if neurons:
        assert_close(es.attribute(cache, TARGETS, VERSUS, neurons=True).mlp.sum("neuron"), result.mlp)


def test_a_shift_of_every_logit_earns_no_credit_and_masked_tokens_are_not_in_the_mean():
    model = tiny.fresh("GPT-J")
    model.lm_head.bias[20:30] = -torch.inf
    before = es.attribute(es.record(model, PROMPTS[0], SITES), 5)
    logits = model(torch.tensor(PROMPTS[:1])).logits[0, -1]
    assert_close(before.total, [logits[5] - logits[logits.isfinite()].mean()])
    model.lm_head.weight += torch.randn(tiny.WIDTH)
    model.lm_head.bias += 7
    cache = es.record(model, PROMPTS[0], SITES)
    xr.testing.assert_allclose(es.attribute(cache, 5), before, atol=1e-4)
    assert es.plot_attribution(before).layout.title.text.endswith(" − mean")
    with pytest.raises(ValueError, match="centre='no'"):
        es.attribute(cache, 5, centre="no")


@pytest.mark.parametrize("centre", [True, False])
def test_each_part_is_its_own_write_through_the_frozen_norm(centre):
    oracle = Oracle(tiny.shared())
    direction = oracle.unembedding[5] - centre * oracle.unembedding.mean(0)
    sites, weights = oracle.sites(PROMPTS[0]), oracle.weights(1)
    scale = (sites["resid.post"][-1, 2].var(unbiased=False) + 1e-5).rsqrt()

    def share(write):
        return ((write - write.mean(-1, keepdim=True)) * scale * oracle.norm.weight) @ direction

    cache = es.record(oracle.model, PROMPTS, [*SITES, "mlp.post"])
    result = es.attribute(cache, 5, position=2, neurons=True, centre=centre).sel(prompt=0)
    assert_close(result.embedding, share(sites["resid.pre"][0, 2]))
    assert_close(result.attention[1], share(torch.einsum("hn,hnd->hd", sites["attn.z"][1, 2], weights["attn.z"])))
    assert_close(result.mlp[1], share(sites["mlp.post"][1, 2, :, None] * weights["mlp.post"]))
    biases = sum(block.attn.c_proj.bias + block.mlp.c_proj.bias for block in oracle.blocks)
    assert_close(result.bias, share(biases) + oracle.norm.bias @ direction)


def test_attribution_from_a_store_in_compatibility_mode_at_several_positions(tmp_path):
    model = tiny.fresh()
    expected = es.attribute(es.record(model, PROMPTS, SITES), TARGETS, VERSUS, position=[4, -1])
    bridge = build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    bridge.enable_compatibility_mode(disable_warnings=True)
    cache = es.record(bridge, PROMPTS, SITES, position=[4, -1], store=tmp_path)
    result = es.attribute(cache, xr.DataArray(TARGETS[::-1], {"prompt": [2, 1, 0]}), VERSUS, position=[4, -1])
    assert_close(result.total, expected.total)
    assert result.total.isnull().sum() == 1
    assert_close(added_up(result), expected.total)


def test_attribution_names_what_it_needs(cache):
    for lacking in (es.record(tiny.shared(), [3]), es.record(tiny.shared(), [3], SITES, layer=[0, 1])):
        with pytest.raises(ValueError, match=r"record\(model, prompts, sites=\['embed', 'attn.z', 'mlp.out'\]\)"):
            es.attribute(lacking, 3)
    for target, message in [
        ([1, 2], "2 values for 3 prompts"),
        ("the cat", "splits into"),
        (None, "None is not a token"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.attribute(cache, target)


@pytest.mark.parametrize("site", ["mlp.post", "attn.q"])
def test_search_finds_the_largest_products(site):
    oracle = Oracle(tiny.shared("Llama"))
    cache = es.record(oracle.model)
    scores = torch.stack([oracle.weights(layer)[site] for layer in range(3)]) @ oracle.unembedding[17]
    found = es.search(es.weights(cache, site, layer=[2, 0, 1]).transpose("d_model", ...), cache, 17, top_k=9)
    assert_close(found.score, scores.flatten().topk(9).values)
    assert_close(
        scores[tuple(found[axis].values for axis in ("layer", "head", "neuron") if axis in found)], found.score
    )
    assert set(es.search(es.weights(cache, site, layer=1), cache, 17).layer.values) == {1}


def factors(oracle, circuit, layer, head):
    weights = {
        site: w.repeat_interleave(oracle.heads // len(w), 0)
        for site, w in oracle.weights(layer).items()
        if "attn" in site
    }
    return [weights[site][head] for site in (("attn.v", "attn.z") if circuit == "ov" else ("attn.q", "attn.k"))]


@pytest.mark.parametrize("circuit", ["ov", "qk"])
@pytest.mark.parametrize("family", list(tiny.FAMILIES))
def test_token_pairs_and_singular_vectors_match_the_dense_matrix(family, circuit, monkeypatch):
    monkeypatch.setattr(pairs, "TILES", {"cpu": (16, 64)})
    oracle = Oracle(tiny.shared(family))
    cache, (left, right) = es.record(oracle.model), factors(oracle, circuit, 1, 3)
    table = oracle.embedding @ left.T @ right @ (oracle.unembedding if circuit == "ov" else oracle.embedding).T
    found = es.token_pairs(cache, circuit, layer=1, head=-1, top_k=40)
    assert_close(found.score, table.flatten().topk(40).values)
    assert_close(table[found.row_token.values, found.column_token.values], found.score)

    vectors = es.singular_vectors(cache, circuit, layer=1, head=3)
    inputs, outputs = vectors.sel(side="input").values, vectors.sel(side="output").values
    assert_close(vectors.singular_value, torch.linalg.svdvals(left.T @ right)[: len(left)])
    assert_close(inputs.T * vectors.singular_value.values @ outputs, left.T @ right)
    assert (outputs.max(1) == np.abs(outputs).max(1)).all()
    assert es.readout(vectors, cache, norm=False).token.dims == ("side", "component", "top")


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
@pytest.mark.parametrize("seed", range(10))
def test_top_pairs_on_awkward_factors(seed, device, monkeypatch):
    monkeypatch.setattr(pairs, "TILES", dict.fromkeys(("cpu", device), (7, 50)))
    torch.manual_seed(seed)
    left, right = (torch.randn(n, 5) * torch.rand(n, 1) ** seed for n in (90, 700))
    if seed % 3 == 0:  # every entry negative, and of rank 1
        left, right = left[:, :1].abs().repeat(1, 5), -right[:, :1].abs().repeat(1, 5)
    k = [1, 30, 2000][seed % 4 % 3]
    rows, columns, scores = (found.cpu() for found in pairs.top_pairs(left.to(device), right.to(device), k))
    assert_close(scores, (left @ right.T).flatten().topk(k).values, 1e-5)
    assert len(set(zip(rows.tolist(), columns.tolist(), strict=True))) == k


def test_circuits_name_their_bad_arguments(cache):
    for options, message in [
        ({"circuit": "vo"}, "'vo' is unknown"),
        ({"head": [1]}, "one head"),
        ({"top_k": 0}, "top_k=0"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.token_pairs(cache, **{"circuit": "ov", "layer": 0, "head": 0} | options)


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
def test_the_callers_autocast_changes_nothing(device):
    model, texts = tiny.shared("Gemma-2"), tiny.prompts(*[32] * 40)

    def everything():
        cache = es.record(model, texts[:2], ["embed", "attn.v", "attn.z", "mlp.post"], device=device)
        z = es.activations(cache, "attn.z")
        fitted = es.fit_translators(model, texts, device=device)
        return [
            es.logit_lens(z, cache).logit,
            es.unembed(es.to_residual(z, cache), cache).compute(scheduler="sync"),
            es.token_pairs(cache, "ov", layer=0, head=0).score,
            es.singular_vectors(cache, "ov", layer=0, head=0),
            es.attribute(cache, 5).total,
            es.search(es.weights(cache, "mlp.post"), cache, 5).score,
            fitted.weight,
            es.evaluate_lenses(model, texts[:2], {"tuned": fitted}).kl,
        ]

    expected = everything()
    with torch.autocast(device):
        for ours, plain in zip(everything(), expected, strict=True):
            assert_close(ours, plain, 1e-6)
