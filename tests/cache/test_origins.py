"""xarray labels a sum of three arrays as its last term. No lens may believe that label, or doubt a true one."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from tests import tiny
from tests.oracle import Oracle, assert_close, assert_reads_as

ORACLE = Oracle(tiny.shared())
BY_PROMPT = xr.DataArray([1, 0, 1], {"prompt": [0, 1, 2]})


@pytest.mark.parametrize("add", [sum, functools.partial(functools.reduce, np.add)])
@pytest.mark.parametrize("indices", [(0, 1), (0, 1, 2), (0, 1, 0), (2, 1, 0, 1, 2)])
@pytest.mark.parametrize(
    ("site", "axis"), [("attn.z", "head"), ("attn.z", "layer"), ("mlp.post", "neuron"), ("resid.post", "neuron")]
)
def test_a_sum_is_not_read_through_its_last_terms_weights(cache, site, axis, indices, add):
    whole = es.activations(cache, site, prompt=0)
    for parts in (
        [whole.sel({axis: index}) for index in indices],
        [es.activations(cache, site, prompt=0, **{axis: index}) for index in indices],
    ):
        for read in (es.logit_lens, es.to_residual):
            with pytest.raises(ValueError, match=f"no integer '{axis}' label.*to_residual"):
                read(add(parts), cache)
    meant = es.to_residual(add(parts).assign_coords({axis: 1}), cache, trust_labels=True)
    assert_close(meant, es.to_residual(whole.sel({axis: 1}).copy(data=add(parts).values), cache, trust_labels=True))


def test_heads_added_as_vectors_read_as_their_joint_write_and_lose_their_labels(cache):
    z, heads = es.activations(cache, "attn.z", prompt=0), [(0, 2), (2, 1), (1, 1)]
    result = es.readout(sum(es.to_residual(z.sel(layer=layer, head=head), cache) for layer, head in heads), cache)
    writes = [torch.tensor(z.values[layer, :, head]) @ ORACLE.weights(layer)["attn.z"][head] for layer, head in heads]
    assert_reads_as(result, ORACLE.logits(sum(writes)))
    assert not {"layer", "head"} & set(result.coords) and {"prompt", "input_token", "site"} <= set(result.coords)


def test_a_label_that_the_reading_does_not_use_may_be_mixed(cache):
    states = sum(es.activations(cache, "resid.post", prompt=0, layer=i, position=i) for i in range(3))
    assert_reads_as(es.logit_lens(states, cache), ORACLE.logits(torch.tensor(states.values)))
    with pytest.raises(ValueError, match="not this cache's own prompts and positions"):
        es.logit_lens(states, cache, measures="kl")


def test_a_sum_over_models_is_not_taken_for_one_models(cache):
    other = es.activations(es.record(tiny.shared("Llama"), [1, 2]), "resid.post")
    own = es.activations(cache, "resid.post", prompt=[0], position=[0, 1])
    with pytest.raises(ValueError, match="no single 'model' label"):
        es.logit_lens(own - other + own, cache)


def through_zarr(x, folder):
    x.to_zarr(folder / "x.zarr", mode="w", consolidated=False)
    return xr.open_zarr(folder / "x.zarr", consolidated=False)[x.name].load()


ORDINARY_WORK = {
    "centring": lambda z, _: z - z.mean("prompt"),
    "centring, reversed": lambda z, _: z.mean("prompt") - z,
    "weighting": lambda z, _: BY_PROMPT * z,
    "masking": lambda z, _: xr.where(BY_PROMPT > 0, z, z * 0),
    "grouping": lambda z, _: z.groupby(BY_PROMPT.rename("group")).mean(),
    "renaming prompts": lambda z, _: z.assign_coords(prompt=list("abc")) * 2,
    "own positions": lambda z, _: es.at_position(z, BY_PROMPT) * 2,
    "stacking rows": lambda z, _: z.stack(row=["prompt", "position"]).mean("row"),
    "joining": lambda z, _: xr.concat([z, z * 2], "run_index") * 2,
    "three of a kind": lambda z, _: z + z + z,
    "storing": lambda z, folder: through_zarr(z, folder) * 2,
}


@pytest.mark.parametrize("work", ORDINARY_WORK.values(), ids=ORDINARY_WORK)
def test_ordinary_work_keeps_its_labels(cache, work, tmp_path):
    z, head = es.activations(cache, "attn.z"), {"layer": 1, "head": 2}
    for x in (work(z, tmp_path).sel(head), work(z.sel(head), tmp_path)):
        vectors = es.to_residual(x, cache, trust_labels=True)
        assert set(x.coords) - set(vectors.coords) == {"neuron"}
        assert_close(vectors, torch.tensor(x.transpose(..., "neuron").values).float() @ ORACLE.weights(1)["attn.z"][2])


def test_a_head_picked_from_a_stack_or_a_join_keeps_its_labels(cache):
    z = es.activations(cache, "attn.z", prompt=0)
    joined = xr.concat([z.sel(layer=1, head=head) for head in (0, 2)], "head")
    expected = es.logit_lens(z.sel(layer=1, head=2), cache).logit
    for x in (z.stack(unit=["layer", "head"]).sel(unit=(1, 2)), (joined * 1).sel(head=2)):
        assert_close(es.logit_lens(x, cache).logit, expected)


def test_a_steered_prompt_does_not_take_another_prompts_length(cache):
    x = es.activations(cache, "resid.post", prompt=0, position=range(8))
    a, b = (es.activations(cache, "resid.post", prompt=i, position=-1) for i in (2, 1))
    for steered in (x + a - b, es.logit_lens(x + a - b, cache)):
        with pytest.raises(ValueError, match="no prompt_length.*Use position 0 to 7"):
            es.at_position(steered, -1)
    assert es.at_position(x + (a - b), -1).input_token == x.input_token[7]


def test_activations_added_to_finished_vectors_are_refused(cache):
    state, z = (es.activations(cache, site, prompt=0, layer=1, position=-1) for site in ("resid.pre", "attn.z"))
    with pytest.raises(ValueError, match="both neuron and d_model"):
        es.readout(state + es.to_residual(z, cache), cache)


def test_heads_of_several_layers_need_a_dimension_of_their_own(cache):
    z = es.activations(cache, "attn.z", prompt=0)
    parts = [z.sel(layer=0, head=1), z.sel(layer=2, head=3)]
    joined = xr.concat(parts, "head", coords="different", compat="equals")
    with pytest.raises(ValueError, match="layer changes along head.*swap_dims"):
        es.logit_lens(joined, cache)
    assert_close(
        es.logit_lens(joined.swap_dims(head="unit"), cache).logit, [es.logit_lens(x, cache).logit for x in parts]
    )


def test_stream_sites_add_directly_and_a_stripped_vector_steers(cache):
    pre, attn, mid = (es.activations(cache, site, prompt=0) for site in ("resid.pre", "attn.out", "resid.mid"))
    assert_close(es.readout(pre + attn, cache).logit, es.logit_lens(mid, cache).logit)
    vector = es.activations(es.record(tiny.shared(), [5, 6]), "resid.post", prompt=0, layer=0, position=-1)
    steered = es.logit_lens(mid + vector.reset_coords(drop=True), cache, measures="kl")
    assert_reads_as(steered, ORACLE.logits(torch.tensor(mid.values + vector.values)))
    assert es.at_position(steered, -1).kl.notnull().all()
