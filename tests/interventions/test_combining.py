"""How edits combine, and which numbers they reach."""

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from tests import tiny
from tests.edit_oracle import EditOracle, added, removed, replaced
from tests.oracle import assert_close, ids_of

PROMPTS, ALL = tiny.prompts(6, 11, 2), slice(None)
A, B, C = torch.randn(3, tiny.WIDTH, generator=torch.Generator().manual_seed(0))


def assert_agrees(family, edits, prompts=PROMPTS, sites=("resid.post",), **arguments):
    """Through `record` and through `patch`. `edits` are the oracle's."""
    oracle = EditOracle(tiny.shared(family))
    cache = es.record(oracle.model, prompts, sites, **arguments)
    result = es.patch(oracle.model, prompts, **arguments, target=7)
    for prompt, ids in enumerate(PROMPTS):
        expected = oracle.run(ids, edits)
        assert_close(result.patched[prompt], expected.logits[-1].log_softmax(0)[7])
        for site in sites:
            own = {"prompt": prompt, "position": slice(len(ids)), "key_position": slice(len(ids))}
            assert_close(es.activations(cache, site).isel(own, missing_dims="ignore"), expected.site(site))
    return cache, result


@pytest.mark.parametrize("site", ["resid.pre", "resid.mid", "resid.post", "mlp.out"])
def test_the_order_is_replace_remove_add(site):
    edits = [(site, 1, change) for change in (replaced(-1, A), removed(ALL, B), added(ALL, B + C))]
    arrays = {"add": es.place(B + C, site, layer=1), "remove": es.place(B, site, layer=1)}
    assert_agrees("Granite", edits, sites=[site], **arrays, replace=es.place(A, site, layer=1, position=-1))


def test_the_end_of_a_block_comes_before_the_start_of_the_next():
    edits = [("resid.post", 0, added(ALL, A)), ("resid.pre", 1, replaced(1, B))]
    arrays = {"replace": es.place(B, "resid.pre", layer=1, position=1), "add": es.place(A, "resid.post", layer=0)}
    assert_agrees("GPT-2", edits, sites=["resid.pre", "resid.post"], **arrays)


@pytest.mark.parametrize("as_list", [False, True])
def test_the_joint_span_of_several_directions_is_removed(as_list):
    directions = torch.stack([A, 1e-3 * (A + 0.3 * B), A - B, 0 * A])
    x = es.place(xr.DataArray(directions.numpy(), dims=("direction", "neuron")), "resid.post", layer=[0, 2])
    edits = [("resid.post", layer, removed(ALL, A, B)) for layer in (0, 2)]
    assert_agrees("Llama", edits, remove=list(x.transpose("direction", ...)[:3]) if as_list else x)


def test_directions_join_only_where_they_meet():
    remove = [es.place(A, "resid.post", layer=1), es.place(A + B, "resid.post", layer=1, position=-1)]
    edits = [("resid.post", 1, removed(slice(-1), A)), ("resid.post", 1, removed(-1, A, B))]
    assert_agrees("Llama", edits, remove=remove)


def test_a_direction_is_removed_from_one_head_in_each_cell():
    oracle = EditOracle(tiny.shared("Mistral"))
    result = es.patch(oracle.model, PROMPTS, remove=es.place(A[:8], "attn.z", layer=1), over="head", target=7)
    for prompt, head in np.ndindex(result.patched.shape):
        logits = oracle.run(PROMPTS[prompt], [("attn.z", 1, removed((ALL, head), A[:8]))]).logits
        assert_close(result.patched[prompt, head], logits[-1].log_softmax(0)[7])


def test_nan_leaves_a_number_alone():
    kept = np.arange(tiny.WIDTH) % 3 == 0
    x = es.place(A, "resid.post", layer=1).where(xr.DataArray(kept, dims="neuron"))
    assert_agrees("GPT-2", [("resid.post", 1, replaced((ALL, kept), A[kept]))], replace=x)
    assert_agrees("GPT-2", [("resid.post", 1, added((ALL, kept), A[kept]))], add=x)


@pytest.mark.parametrize("site", ["resid.mid", "resid.post", "attn.k"])
def test_a_caches_edits_come_before_the_calls(site):
    oracle, (a, b) = EditOracle(tiny.shared("Mistral")), (v[:8] if site == "attn.k" else v for v in (A, B))
    noisy = es.record(oracle.model, PROMPTS, add=es.place(a, site, layer=[0, 1]))
    first = [(site, layer, added(ALL, a)) for layer in (0, 1)]
    edits = [*first, (site, 1, replaced(-2, b))]
    _, result = assert_agrees("Mistral", edits, noisy, [site], replace=es.place(b, site, layer=1, position=-2))
    assert_close(result.baseline, [oracle.run(ids, first).logits[-1].log_softmax(0)[7] for ids in PROMPTS])
    assert es.generate(oracle.model, noisy, 3).token[1].values.tolist() == oracle.greedy(PROMPTS[1], 3, first)


def test_causal_tracing():
    oracle = EditOracle(tiny.shared("GPT-J"))
    states = es.activations(es.record(oracle.model, PROMPTS), "resid.post")
    noisy = es.record(oracle.model, PROMPTS, add=es.place(A, "embed", position=1))
    result = es.patch(oracle.model, noisy, replace=states, over=["layer", "position"], target=7)
    clean = oracle.run(PROMPTS[0])
    for layer, position in np.ndindex(tiny.LAYERS, 6):
        restored = "resid.post", layer, replaced(position, clean.seen["resid.post", layer][position])
        logits = oracle.run(PROMPTS[0], [("embed", 0, added(1, A)), restored]).logits
        assert_close(result.patched[0, layer, position], logits[-1].log_softmax(0)[7])


@pytest.mark.parametrize("family", ["GPT-Neo", "Bloom", "Gemma-2"])
def test_a_patterns_masked_keys_are_not_written_nor_its_rows_renormalised(family):
    edits, x = [("attn.pattern", 1, replaced(2, 0.5))], es.place(0.5, "attn.pattern", layer=1, head=2)
    cache, _ = assert_agrees(family, edits, sites=["attn.pattern", "attn.z"], replace=x)
    ones = np.ones((11, 11))
    visible = np.tril(ones) - np.tril(ones, -4) * (family == "GPT-Neo")
    assert_close(es.activations(cache, "attn.pattern", prompt=1, layer=1, head=2), 0.5 * visible, 0)


def test_a_model_of_one_layer():
    oracle = EditOracle(tiny.build("gpt2", tiny.FAMILIES["GPT-2"][1] | {"n_layer": 1}))
    for site in ("resid.pre", "resid.mid", "resid.post"):
        x, edits = es.place(A, site, position=-1), [(site, 0, added(5, A))]
        result = es.patch(oracle.model, PROMPTS, add=x, over="layer", target=7)
        assert_close(result.patched[0, 0], oracle.run(PROMPTS[0], edits).logits[-1].log_softmax(0)[7])
        tokens = es.generate(oracle.model, PROMPTS, 2, add=x, over="layer").token
        assert tokens[0, 0].values.tolist() == oracle.greedy(PROMPTS[0], 2, edits)


def test_a_prompts_result_does_not_depend_on_its_batch():
    model, prompts = tiny.shared("Gemma-3"), tiny.prompts(6, 30, 1, 12)
    asked = {"replace": es.place(0, "attn.v"), "over": ["layer", "head", "position"], "metric": "kl"}
    together = es.patch(model, prompts, **asked).effect
    xr.testing.assert_allclose(es.patch(model, prompts, batch_size=16, **asked).effect, together, atol=1e-5)
    for i in (0, 2):
        assert_close(es.patch(model, prompts[i], **asked).effect[0], together[i, ..., : len(prompts[i])], 1e-5)


@pytest.mark.parametrize("family", ["GPT-2", "GPT-J", "Llama", "Gemma-2"])
def test_bfloat16_is_as_near_to_float32_as_its_rounding_allows(family):
    model = tiny.fresh(family).bfloat16()
    arrays = {"add": es.place(A, "resid.pre", position=-2), "replace": es.place(0.25, "attn.pattern", head=1)}
    result = es.patch(model, PROMPTS, **arrays, over="layer", target=7)
    cache = es.record(model, PROMPTS, "resid.pre", replace=es.place(A, "resid.pre", layer=1), generate=2)
    assert_close(es.activations(cache, "resid.pre", prompt=0, layer=1, position=7), A.bfloat16().float(), 0)
    oracle = EditOracle(model.float())
    assert ids_of(cache)[6:] == oracle.greedy(PROMPTS[0], 2, [("resid.pre", 1, replaced(ALL, A))])
    for prompt, layer in np.ndindex(result.patched.shape):
        edits = [("resid.pre", layer, added(-2, A)), ("attn.pattern", layer, replaced(1, 0.25))]
        assert_close(
            result.patched[prompt, layer], oracle.run(PROMPTS[prompt], edits).logits[-1].log_softmax(0)[7], 0.1
        )


def test_the_manuals_path_patching_changes_one_heads_direct_path_alone():
    model, (clean, corrupt) = tiny.shared("Llama"), tiny.prompts(6, 6)
    oracle, (z, wrong) = (
        EditOracle(model),
        (es.activations(es.record(model, ids, "attn.z"), "attn.z") for ids in (clean, corrupt)),
    )
    held = es.record(model, clean, "attn.q", replace=xr.where((z["layer"] == 0) & (z["head"] == 2), wrong, z))
    result = es.patch(model, clean, replace=es.activations(held, "attn.q").sel(layer=2, head=1), target=7)

    heads = oracle.run(clean, []).site("attn.z").clone()
    heads[0, :, 2] = oracle.run(corrupt, []).site("attn.z")[0, :, 2]
    frozen = oracle.run(clean, [("attn.z", layer, replaced(ALL, heads[layer])) for layer in range(tiny.LAYERS)])
    expected = oracle.run(clean, [("attn.q", 2, replaced((ALL, 1), frozen.site("attn.q")[2, :, 1]))])
    assert abs(result.effect.item()) > 1e-3
    np.testing.assert_allclose(result.patched[0], expected.logits[-1].log_softmax(0)[7], atol=1e-5, rtol=0)
