import numpy as np
import pytest
import xarray as xr

import entoscope as es
from entoscope.cache import select
from tests.oracle import ids_of


def test_selectors_follow_xarray(cache):
    whole = es.activations(cache, "attn.z")
    assert whole.dims == ("prompt", "layer", "position", "head", "neuron")
    assert es.activations(cache, "embed").dims == ("prompt", "position", "neuron")
    part = es.activations(cache, "attn.z", prompt=[2, 0], layer=-1, position=range(1, 4), head=[-1, 0], neuron=3)
    xr.testing.assert_identical(part, whole.sel(prompt=[2, 0], layer=2, position=[1, 2, 3], head=[3, 0], neuron=3))


def test_a_negative_position_counts_from_each_prompts_end(cache):
    whole, last = es.activations(cache, "resid.pre"), es.activations(cache, "resid.pre", position=-1)
    assert last.position == -1 and last.input_str_token.values.tolist() == ["at", "a", "at"]
    np.testing.assert_array_equal(last, [whole[0, :, 7], whole[1, :, 1], whole[2, :, 12]])


@pytest.mark.parametrize("site", ["resid.pre", "attn.pattern"])
@pytest.mark.parametrize("position", [-1, 5, -3, [0, -1, 9], xr.DataArray([-1, 0, 11], dims="prompt")])
def test_at_position_applies_the_same_rules_afterwards(cache, site, position):
    expected = es.activations(cache, site, position=position)
    xr.testing.assert_identical(es.at_position(es.activations(cache, site), position), expected)


def test_at_position_does_not_take_the_last_column_for_the_last_token(cache):
    with pytest.raises(ValueError, match="no position -1"):
        es.at_position(es.activations(cache, "embed", position=[0, 1]), -1)


@pytest.mark.parametrize("seed", range(20))
def test_a_lazy_view_indexes_like_the_loaded_array(cache, seed, monkeypatch):
    site, random = ["attn.q", "embed", "attn.pattern"][seed % 3], np.random.default_rng(seed)
    loaded = es.activations(cache, site)
    monkeypatch.setattr(select, "_LOAD_UP_TO", 0)

    def choice(size):
        return [int(random.integers(size)), slice(None, None, -2), random.integers(size, size=3), slice(1, None)]

    key = {dim: choice(size)[random.integers(4)] for dim, size in loaded.sizes.items()}
    xr.testing.assert_identical(es.activations(cache, site).isel(key), loaded.isel(key))


def test_next_tokens_are_what_came_next(cache):
    assert es.next_tokens(cache)[0].values.tolist() == ids_of(cache)[1:] + [-1] * 6


def test_changing_an_array_leaves_the_cache_alone(cache):
    es.activations(cache, "embed").values[:] = 0
    assert es.activations(cache, "embed").any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": -4}, "layer -4 is out of range"),
        ({"prompt": 3}, "prompt 3 is out of range: there are 3"),
        ({"position": 13}, "longest prompt has 13 tokens"),
        ({"position": -3, "prompt": 1}, "has 2 tokens"),
        ({"position": xr.DataArray([0, 2, 0], dims="prompt")}, "its prompt has 2 tokens"),
        ({"head": 0}, "has no head axis"),
        ({"neuron": []}, "selects nothing"),
        ({"layer": "1"}, "not a selection"),
        ({"layer": True}, "not a selection"),
    ],
)
def test_a_selection_outside_says_what_is_there(cache, options, message):
    with pytest.raises(ValueError, match=message):
        es.activations(cache, "resid.post", **options)


@pytest.mark.parametrize("selection", [{"prompt": [1]}, {"head": [2]}, {"neuron": slice(2, 4)}, {"layer": 1}])
def test_a_sliced_cache_is_not_misread(cache, selection):
    with pytest.raises(ValueError, match="do not exist|sliced inside the cache"):
        es.activations(cache.isel(selection), "attn.z")


def test_unlabelled_values_for_reordered_prompts_are_refused(cache):
    each, x = xr.DataArray([0, 1, 1], dims="prompt"), es.activations(cache, "resid.post", prompt=[2, 1, 0])
    for ask in (
        lambda each: es.activations(cache, "resid.post", prompt=[2, 1, 0], position=each).position,
        lambda each: es.at_position(x, each).position,
        lambda each: es.logit_lens(x, cache, targets=each).target == "<pad>",
    ):
        with pytest.raises(ValueError, match="no prompt labels.*order 2, 1, 0"):
            ask(each)
        assert ask(each.assign_coords(prompt=[0, 1, 2])).values.tolist() == [1, 1, 0]
