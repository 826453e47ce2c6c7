"""A cache that was sliced or reordered is refused wherever it would be misread."""

import pickle

import numpy as np
import pytest
import xarray as xr

import entoscope as es

CUTS = {
    "one": lambda n: [1],
    "scalar": lambda n: 1,
    "start": lambda n: slice(n - 1),
    "reversed": lambda n: slice(None, None, -1),
    "rolled": lambda n: np.roll(np.arange(n), 1),
}


@pytest.fixture(scope="module")
def stored(cache, tmp_path_factory):
    es.save_cache(cache, path := tmp_path_factory.mktemp("slicing"))
    return path


def read(cache):
    x = es.activations(cache, "attn.z", layer=1)
    return es.activations(cache, "attn.pattern").load(), es.logit_lens(x, cache).compute()


def cut(cache, dim, how):
    return cache.isel({dim: CUTS[how](min(node.sizes[dim] for node in cache.subtree if dim in node.sizes))})


@pytest.mark.parametrize("how", CUTS)
@pytest.mark.parametrize("dim", ["prompt_index", "token_index", "row", "pair", "head", "vocab", "d_model"])
def test_a_sliced_stored_cache_is_refused(stored, tmp_path, dim, how):
    sliced = cut(es.open_cache(stored), dim, how)
    for use in (read, lambda cache: es.save_cache(cache, tmp_path / "s")):
        with pytest.raises(ValueError, match=f"'{dim}' was sliced inside the cache"):
            use(sliced)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", CUTS)
@pytest.mark.parametrize("dim", ["prompt_index", "token_index", "row", "pair", "head", "vocab", "d_model"])
def test_a_sliced_cache_in_memory_is_refused(cache, dim, how):
    with pytest.raises(ValueError, match=f"'{dim}' was sliced inside the cache"):
        read(cut(cache, dim, how))


@pytest.mark.parametrize("dim", ["prompt_index", "token_index", "row", "pair"])
def test_a_slice_of_a_store_that_plain_xarray_opened_is_refused(stored, dim):
    with pytest.raises(ValueError, match=f"'{dim}'.* was sliced inside the cache"):
        read(cut(xr.open_datatree(stored, engine="zarr"), dim, "one"))


def test_a_sliced_dask_cache_is_refused(stored):
    with pytest.raises(ValueError, match="sliced inside the cache"):
        read(es.open_cache(stored, chunks={}).isel(prompt_index=[1]))


def test_what_leaves_the_numbers_right_is_accepted(cache):
    for same in (cache.isel(row=slice(None)), cache.sel(prompt_index=[0, 1, 2]), pickle.loads(pickle.dumps(cache))):
        xr.testing.assert_equal(read(same)[1], read(cache)[1])
    xr.testing.assert_equal(es.weights(cache.isel(prompt_index=[1]), "attn.z"), es.weights(cache, "attn.z"))


def test_chosen_layers_of_a_store_are_still_those_in_another_process(cache, stored):
    x = es.activations(es.open_cache(stored).sel(layer=[1]), "resid.post")
    xr.testing.assert_equal(pickle.loads(pickle.dumps(x)), es.activations(cache, "resid.post", layer=[1]))
