"""Heads and neurons are read through their weights only if the values are their own."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import entoscope as es
from entoscope.cache import ownership, recorded
from tests import tiny
from tests.oracle import Oracle, assert_close
from tests.sampling import sample

ORACLE = Oracle(tiny.shared())
REFUSED = "to_residual first.*trust_labels=True"
BY_PROMPT = xr.DataArray([1, 0, 1], {"prompt": [0, 1, 2]})


def writes(x):
    """What `x` writes if its labels are true, by the plain model's weights."""
    site = x["site"].item()
    dims = ("layer", *es.SITES[site].axes, "d_model")
    table = xr.Variable(dims, torch.stack([ORACLE.weights(layer)[site] for layer in range(tiny.LAYERS)]).numpy())
    weight = table.isel({dim: x[dim].variable.to_base_variable() for dim in dims[:-1]})
    product = x.variable * weight
    return product.sum("neuron", skipna=False) if "neuron" in x.dims else product


def assert_writes(x, cache, expected=None):
    found = es.to_residual(x, cache, sum_over="neuron" if "neuron" in x.dims else None).variable.compute()
    expected = (writes(x) if expected is None else expected).transpose(*found.dims)
    assert_close(found.fillna(0), expected.fillna(0))


def added_in_place(z, unit):
    a = z.isel({unit: [0]}).copy()
    a += z.isel({unit: 1}, drop=True)
    return a


MIXTURES = {
    "in place": added_in_place,
    "nested": lambda z, unit: z.isel({unit: 0}) + (z.isel({unit: 1}) + z.isel({unit: 2})),
    "centred": lambda z, unit: z - z.mean(unit),
    "running sum": lambda z, unit: z.cumsum(unit).assign_coords({unit: z[unit]}),
    "differences": lambda z, unit: z.diff(unit),
    "rolled": lambda z, unit: z.roll({unit: 1}),
    "shifted": lambda z, unit: z.shift({unit: 1}, fill_value=0),
    "rolling mean": lambda z, unit: z.rolling({unit: 2}, min_periods=1).mean(),
    "relabelled": lambda z, unit: z.assign_coords({unit: z[unit].values[::-1]}),
    "by values": lambda z, unit: z + z.isel({unit: [1]}).values,
    "filled": lambda z, unit: z.where(z[unit] > 0, z.isel({unit: 2}, drop=True)),
    "slightly": lambda z, unit: z + 0.01 * z.isel({unit: 2}, drop=True),
    "then averaged": lambda z, unit: (z - z.mean(unit)).mean(["prompt", "position"]),
}


@pytest.fixture(scope="module")
def stored(cache, tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "run.zarr"
    es.save_cache(cache, path)
    return path


@pytest.mark.parametrize("mix", MIXTURES.values(), ids=MIXTURES)
@pytest.mark.parametrize("site", sample(["attn.z", "attn.v", "mlp.post"], ["attn.z", "mlp.post"]))
def test_a_mixture_is_refused(cache, stored, site, mix):
    unit = "head" if site == "attn.z" else "layer"
    for source in (cache, es.open_cache(stored)):
        mixed = mix(es.activations(source, site), unit)
        for read in (es.logit_lens, es.to_residual):
            with pytest.raises(ValueError, match="to_residual.*trust_labels=True"):
                read(mixed, source)
    with pytest.raises(ValueError, match="trust_labels=True"):
        es.logit_lens(mixed.chunk(), cache).compute()


def test_queries_and_the_tuned_lens_are_guarded_too(cache):
    q, z = (es.activations(cache, site) for site in ("attn.q", "attn.z"))
    with pytest.raises(ValueError, match="layer 0, head 0 .*Pass trust_labels=True"):
        es.logit_lens(q - q.mean("head"), cache)
    shape, states = (tiny.LAYERS, tiny.WIDTH, tiny.WIDTH), {"state": range(tiny.LAYERS)}
    zeros = xr.DataArray(np.zeros(shape, np.float32), states, ("state", "d_out", "d_model"))
    translators = xr.Dataset({"weight": zeros, "bias": zeros.sum("d_model")})
    with pytest.raises(ValueError, match=REFUSED):
        es.tuned_lens(z * 2, cache, translators)
    expected = es.readout(es.to_residual(z, cache) * 2, cache).logit
    assert_close(es.tuned_lens(z * 2, cache, translators, trust_labels=True).logit, expected)


def units(**labels):
    return {name: xr.DataArray(values, dims="unit") for name, values in labels.items()}


ORDINARY = {
    "selected": lambda z: z.sel(layer=[2, 0], neuron=[5, 1]).isel(position=slice(None, None, -2)),
    "one number": lambda z: z.isel(dict.fromkeys(z.dims, 1)),
    "dropped labels": lambda z: z.sel(prompt=2, position=4, drop=True),
    "dropped prompt": lambda z: z.sel(prompt=2, drop=True),
    "dropped end": lambda z: es.at_position(z, -1).drop_vars("position"),
    "named prompts": lambda z: z.assign_coords(prompt=list("abc")),
    "a named prompt": lambda z: z.assign_coords(prompt=list("abc")).sel(prompt="c"),
    "own positions": lambda z: es.at_position(z, BY_PROMPT),
    "pointwise": lambda z: z.sel(units(layer=[2, 0, 2], position=[1, 0, 0])),
    "at each one's peak": lambda z: z.isel(prompt=2).isel(position=z.isel(prompt=2).argmax("position").variable),
    "transposed": lambda z: z.transpose(),
    "stacked": lambda z: z.stack(row=["prompt", "position"]).dropna("row"),
    "joined": lambda z: xr.concat([z.sel(layer=[2]), z.sel(layer=[0, 2])], "layer"),
    "masked": lambda z: z.where(z["layer"] > 0),
    "zeroed": lambda z: z.where(z > 0.1, 0),
    "halved precision": lambda z: z.astype(np.float16).astype(np.float32),
    "chunked": lambda z: z.chunk(prompt=2, layer=1),
    "prompts' mean": lambda z: z.mean("prompt"),
    "positions' mean": lambda z: z.mean("position"),
    "mean of the ends": lambda z: es.at_position(z, [-1, -3, 0]).mean("prompt"),
    "whole mean": lambda z: z.mean(["prompt", "position"]),
    "mean of prompts' means": lambda z: z.mean("position").mean("prompt"),
    "mean of positions' means": lambda z: z.chunk(layer=2).mean("prompt").mean("position"),
}


@pytest.mark.parametrize("work", ORDINARY.values(), ids=ORDINARY)
@pytest.mark.parametrize("site", sample(["attn.z", "mlp.post"], ["attn.z"]))
def test_ordinary_work_is_read(cache, stored, site, work, monkeypatch):
    assert_writes(work(es.activations(cache, site)), cache)
    monkeypatch.setattr(ownership, "_BLOCK_NUMBERS", 300)
    monkeypatch.setattr(recorded, "_NUMBERS_AT_ONCE", 300)
    opened = es.open_cache(stored)
    assert_writes(work(es.activations(opened, site)), opened)


def test_a_selection_from_a_store_is_not_compared(stored, monkeypatch):
    monkeypatch.setattr(ownership, "Recorded", None)
    opened = es.open_cache(stored)
    assert_writes(es.activations(opened, "attn.z", prompt=2, layer=[2, 1]).sel(head=[3, 0]).isel(position=1), opened)


def test_runs_of_one_model_can_be_joined_and_read_with_any_of_its_caches():
    a, b = (es.record(tiny.shared(), tiny.prompts(4, 4, seed=seed), "attn.z") for seed in (1, 2))
    joined = xr.concat([es.activations(each, "attn.z") for each in (a, b)], "case", coords="different", compat="equals")
    for cache in (a, es.record(tiny.shared())):
        assert_writes(joined, cache)
    with pytest.raises(ValueError, match="no activations of 'attn.z'.*trust_labels=True"):
        es.logit_lens(joined.assign_coords(run="gone"), es.record(tiny.shared()))


def test_grouped_values_are_compared_with_their_own_head():
    cache = es.record(tiny.shared("Llama"), tiny.prompts(4, 2), "attn.v")
    v = es.activations(cache, "attn.v", per_query_head=True)
    assert es.logit_lens(v.mean("prompt"), cache).logit.notnull().all()
    with pytest.raises(ValueError, match=REFUSED):
        es.logit_lens(v.roll(head=1), cache)


# Linear operations along one dimension, which can as well be done after the weights as before.
OPERATIONS = [
    lambda x, dim: x.isel({dim: slice(None, None, -1)}),
    lambda x, dim: x.isel({dim: -1}),
    lambda x, dim: x.isel({dim: [0]}),
    lambda x, dim: x.transpose(dim, ...),
    lambda x, dim: x.where(x[dim] != 1, 0),
    lambda x, dim: xr.concat([x, x], dim),
    lambda x, dim: x.mean(dim),
    lambda x, dim: x.sum(dim),
    lambda x, dim: x - x.mean(dim),
    lambda x, dim: x.cumsum(dim).assign_coords({dim: x[dim]}),
    lambda x, dim: x.roll({dim: 1}),
    lambda x, dim: x.isel({dim: 0}) + x.isel({dim: -1}) + x.isel({dim: 0}),
    lambda x, dim: x + x.isel({dim: 0}, drop=True),
    lambda x, dim: x * (x[dim] + 1),
]
STEPS = st.tuples(st.sampled_from(OPERATIONS), st.sampled_from(["prompt", "layer", "position", "head"]))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(steps=st.lists(STEPS, min_size=1, max_size=4))
def test_random_operations_are_refused_or_right(cache, steps):
    x = es.activations(cache, "attn.z", position=[0, 1])
    vectors = xr.DataArray(writes(x), {dim: x[dim].values for dim in x.dims[:-1]})
    for operation, dim in steps:
        if dim in x.dims:
            x, vectors = operation(x, dim), operation(vectors, dim)
    try:
        assert_writes(x, cache, vectors.variable)
    except ValueError as error:
        assert "to_residual" in str(error)


def test_a_result_too_large_for_memory_is_refused_first(cache):
    huge = es.activations(cache, "resid.post").expand_dims(copy=10**7)
    for read in (es.logit_lens, es.to_residual):
        with pytest.raises(MemoryError, match=r"1,170,000,000 rows needs .* GB.*Select less"):
            read(huge, cache)
