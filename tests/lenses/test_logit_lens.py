import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.kernels import reducer
from entoscope.lenses.engine import loop
from tests import tiny
from tests.oracle import Oracle, assert_close, assert_reads_as, ids_of


@pytest.fixture(scope="module")
def x(cache):
    return es.activations(cache, "resid.post")


@pytest.fixture(scope="module")
def logits(cache):
    """[layer, position, vocab] for the first prompt."""
    oracle = Oracle(tiny.shared())
    with torch.no_grad():
        return oracle.logits(oracle.sites(ids_of(cache))["resid.post"])


def first(result):
    return result.isel(prompt=0, position=slice(8))


@pytest.mark.parametrize("budget", [2**22, 100])
def test_every_variable_matches_the_oracle_however_the_work_is_cut(x, cache, logits, budget, monkeypatch):
    monkeypatch.setattr(loop, "BLOCK_NUMBERS", {"cpu": budget})
    sets = {"odd": list(range(1, 300, 2)), "cat": [" cat", " cat"]}
    result = es.logit_lens(x, cache, top_k=3, targets=[" cat", 299], token_sets=sets, measures=["entropy", "kl"])
    assert result.token.dims == ("prompt", "layer", "position", "top")
    assert result.target.values.tolist() == [" cat", "<299>"]
    result, log_p, cat = first(result), logits.log_softmax(-1), tiny.tokenizer().encode(" cat")[0]
    assert_reads_as(result, logits)
    assert_close(result.target_logit, logits[..., [cat, 299]])
    assert_close(result.target_log_probability, log_p[..., [cat, 299]])
    assert_close(result.target_probability, log_p[..., [cat, 299]].exp())
    np.testing.assert_array_equal(result.target_rank, (-logits).argsort(-1).argsort(-1)[..., [cat, 299]])
    assert_close(result.set_probability.sel(token_set="odd"), log_p.exp()[..., 1::2].sum(-1))
    assert_close(result.set_probability.sel(token_set="cat"), log_p.exp()[..., cat])
    assert_close(result.entropy, -(log_p.exp() * log_p).sum(-1))
    assert_close(result.kl, (log_p[-1].exp() * (log_p[-1] - log_p)).sum(-1))


def test_cells_past_a_prompts_end_hold_nothing(x, cache):
    result = es.logit_lens(x, cache, targets=3, measures=["entropy", "kl"]).isel(prompt=1, position=slice(2, None))
    assert (result.token == -1).all() and (result.str_token == "").all() and (result.input_token == -1).all()
    assert all(result[name].isnull().all() for name in result if "token" not in name)


def test_next_tokens_are_targets_at_any_selection_of_positions(x, cache, logits):
    following = torch.tensor(ids_of(cache)[1:])
    whole = es.logit_lens(x, cache, targets=es.next_tokens(cache))
    assert "target" not in whole.dims
    assert_close(first(whole).target_logit[:, :-1], logits[:, torch.arange(7), following])
    assert es.at_position(whole, -1).target_rank.isnull().all()
    for position in (-2, [0, -2], xr.DataArray([3, 0, -4], dims="prompt")):
        part = es.logit_lens(
            es.activations(cache, "resid.post", position=position), cache, targets=es.next_tokens(cache)
        )
        xr.testing.assert_allclose(part.target_logit, es.at_position(whole, position).target_logit, atol=1e-5)


def test_a_target_for_each_prompt_is_matched_by_label(x, cache, logits):
    targets = xr.DataArray(["a", "b", " cat"], {"prompt": [2, 1, 0]})
    result = es.logit_lens(x, cache, targets=targets)
    assert_close(first(result).target_logit, logits[..., tiny.tokenizer().encode(" cat")[0]])
    xr.testing.assert_allclose(
        es.logit_lens(x.sel(prompt=0), cache, targets=targets).target_logit, result.target_logit[0]
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.transpose("position", "layer", "prompt", ...),
        lambda a: a.sel(prompt=2, layer=1, position=4),
        lambda a: a.isel(layer=[2, 0], position=slice(None, None, -1)),
        lambda a: a.stack(sample=["prompt", "position"]).transpose("sample", ...),
        lambda a: a.sel(layer=xr.DataArray([0, 2, 1], dims="prompt")),
    ],
)
def test_reading_commutes_with_rearranging(x, cache, change):
    expected = change(es.logit_lens(x, cache, measures="kl"))
    actual = es.logit_lens(change(x), cache, measures="kl")
    xr.testing.assert_allclose(actual, expected.transpose(*actual.token.dims), atol=1e-5)


def test_neurons_are_found_by_label(x, cache):
    xr.testing.assert_allclose(es.logit_lens(x[..., ::-1], cache), es.logit_lens(x, cache), atol=1e-5)


def test_a_mean_over_prompts_can_be_read_but_has_no_kl(x, cache):
    mean = x.mean("prompt")
    assert_reads_as(es.logit_lens(mean, cache), Oracle(tiny.shared()).logits(torch.tensor(mean.values)))
    with pytest.raises(ValueError, match="own prompts and positions"):
        es.logit_lens(mean, cache, measures="kl")


def test_kl_refuses_another_run_of_the_same_model(cache):
    other = es.record(tiny.shared(), "the rat sat", tokenizer=tiny.tokenizer())
    with pytest.raises(ValueError, match="own prompts and positions"):
        es.logit_lens(es.activations(other, "resid.post"), cache, measures="kl")


def test_the_stages_compose_to_the_lens(x, cache, logits):
    vectors = es.to_residual(x, cache)
    assert vectors.dims == ("prompt", "layer", "position", "d_model")
    xr.testing.assert_equal(es.readout(vectors, cache), es.logit_lens(x, cache))
    lazy = es.unembed(vectors, cache)
    assert lazy.chunks is not None
    assert_close(first(lazy), logits)
    assert_close(first(es.unembed(x, cache, tokens=[9, 4])), logits[..., [9, 4]])
    assert lazy.isel(prompt=1, position=5).isnull().all()


def test_readout_takes_a_users_own_vectors(cache):
    vectors, oracle = torch.randn(4, tiny.WIDTH, generator=torch.Generator().manual_seed(0)), Oracle(tiny.shared())
    assert_reads_as(es.readout(xr.DataArray(vectors, dims=("mine", "d_model")), cache), oracle.logits(vectors))
    assert_reads_as(es.readout(vectors[0], cache, norm=False), vectors[0] @ oracle.unembedding.T)
    assert es.readout(np.zeros(tiny.WIDTH), cache, norm=False).token.values.tolist() == [0, 1, 2, 3, 4]
    assert (es.readout(np.full(tiny.WIDTH, np.inf), cache).token == -1).all()


def test_where_blanks_the_rows_left_out(x, cache):
    mask = x.layer + x.position > 2
    expected = es.logit_lens(x, cache).probability.where(mask)
    xr.testing.assert_allclose(es.logit_lens(x, cache, where=mask).probability, expected, atol=1e-5)


def test_a_lens_changes_nothing_and_its_result_survives_zarr(x, cache, tmp_path):
    before = x.copy(deep=True)
    result = es.logit_lens(x, cache, targets=["\n", "\0"], token_sets={"a": "a"}, measures="kl")
    xr.testing.assert_identical(x, before)
    assert not [name for name, variable in result.variables.items() if variable.dtype.kind == "U"]
    result.to_zarr(tmp_path / "result", consolidated=False)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result", engine="zarr", consolidated=False), result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k=0.*1 to 300"),
        ({"top_k": 301}, "top_k=301.*1 to 300"),
        ({"top_k": 2.5}, "top_k=2.5"),
        ({"targets": "the cat"}, "splits into 'the' .*' cat'"),
        ({"targets": 300}, "300 is outside"),
        ({"targets": [True]}, "True is not a token"),
        ({"targets": []}, "empty"),
        ({"targets": xr.DataArray([1, 2], dims="prompt")}, "2 values for 3 prompts"),
        ({"token_sets": ["a"]}, "token_sets"),
        ({"measures": ["perplexity"]}, "'perplexity' is unknown"),
        ({"sum_over": "layer"}, "cannot sum over 'layer'"),
        ({"device": "abacus"}, "'abacus' cannot be used"),
    ],
)
def test_bad_options_are_named(x, cache, options, message):
    with pytest.raises(ValueError, match=message):
        es.logit_lens(x, cache, **options)


def test_arrays_that_cannot_be_read_are_refused(x, cache):
    for array, message in [
        (x.isel(position=[]), "empty"),
        (x.drop_vars("site"), "no single 'site' label"),
        (x.isel(neuron=[1, 2]), r"sum_over='neuron'.*sum_over=\(\)"),
        (x.values, "not a ndarray"),
        (es.activations(es.record(tiny.fresh(seed=1), [[3, 4]]), "resid.post"), "another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.logit_lens(array, cache)


def test_next_tokens_of_other_prompts_are_refused(x, cache):
    other = es.record(tiny.shared(), tiny.prompts(8, 2, 13))
    with pytest.raises(ValueError, match="made for other prompts"):
        es.logit_lens(x, cache, targets=es.next_tokens(other))


def test_masked_targets_leave_their_rows_without_one(x, cache):
    targets = es.next_tokens(cache)
    expected = es.logit_lens(x, cache, targets=targets).target_rank.where(x.position > 1)
    np.testing.assert_array_equal(es.logit_lens(x, cache, targets=targets.where(x.position > 1)).target_rank, expected)


def test_a_token_set_for_each_prompt(monkeypatch):
    monkeypatch.setitem(reducer.TILES, "cpu", (4, 64))
    prompts, members = [[5, 6, 7], [5, 6], [5, 9, 4]], [[3, 299, 3], [70], []]
    cache = es.record(tiny.shared(), prompts)
    table = xr.DataArray([[-1] * 3, [-1, 70, -1], [3, 3, 299]], {"prompt": [2, 1, 0]}, ("prompt", "member"))
    sets = {"lists": members, "table": table.T, "single": xr.DataArray([3, 70, 8], dims="prompt"), "shared": [8, 200]}
    x = es.activations(cache, "resid.post", layer=-1, position=[0, 1])
    for array in (x, x.chunk(prompt=2), x.isel(prompt=[2, 0, 1])):
        chosen = sets if array.prompt[0] == 0 else {name: sets[name] for name in ("table", "shared")}
        found = es.logit_lens(array, cache, token_sets=chosen).set_probability.compute()
        for i, ids in enumerate(prompts):
            p = tiny.shared()(torch.tensor([ids])).logits[0, :2].softmax(-1)
            own = p[:, list(set(members[i]))].sum(1) if members[i] else [np.nan] * 2
            expected = {"lists": own, "table": own, "single": p[:, [3, 70, 8][i]], "shared": p[:, [8, 200]].sum(1)}
            for name in chosen:
                assert_close(found.sel(prompt=i, token_set=name), expected[name], 1e-6)
    with pytest.raises(ValueError, match="Token set 'a' has 2 values for 3 prompts"):
        es.logit_lens(x, cache, token_sets={"a": [[1], [2]]})


def test_a_reordered_series_of_sets_is_refused(cache):
    sets = pd.Series([[1, 2], [3], [4]]).iloc[[2, 0, 1]]
    with pytest.raises(ValueError, match="Series whose index is out of order"):
        es.logit_lens(es.activations(cache, "resid.post"), cache, token_sets={"a": sets})
