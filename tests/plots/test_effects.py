import numpy as np
import pytest
import xarray as xr

import entoscope as es
from tests import tiny

PROMPTS = ["the cat", "the!b"]


def patch(value=0.0, site="resid.pre", **options):
    edit = es.place(value, site)
    return es.patch(tiny.shared(), PROMPTS, replace=edit, target="a", versus="b", tokenizer=tiny.tokenizer(), **options)


@pytest.fixture(scope="module")
def result():
    return patch(over=["layer", "position"], prepend_bos=True)


def test_the_grid_is_the_mean_of_the_prompts_and_says_so(result):
    figure = es.plot_effects(result)
    (grid,), title = figure.data, figure.layout.title
    np.testing.assert_allclose(grid.z, np.nanmean(result.effect.values, 0), rtol=1e-6)
    assert -grid.zmin == grid.zmax == np.abs(grid.z).max()
    assert title.text == "Effect on the logit: a − b" and "resid.pre, mean of up to 2 prompts" in title.subtitle.text
    assert grid.x == ("0 &lt;s&gt;", "1 the", "2", "3 b")
    assert ", mean of 2 prompts" in es.plot_effects(result.sel(position=[0, 2])).layout.title.subtitle.text


def test_a_trajectory_of_effects_names_its_metric_and_no_lens(result):
    figure = es.plot_trajectory(result.sel(position=1), mean="prompt")
    np.testing.assert_allclose(figure.data[-1].y, result.effect.values[..., 1].mean(0), rtol=1e-5)
    assert figure.layout.yaxis.title.text == "effect on the logit" and figure.data[-1].cliponaxis is False
    assert figure.layout.title.text.startswith("Effect")
    assert es.plot_trajectory(result.patched, mean="prompt").layout.title.text.startswith("Patched")


def test_an_array_is_drawn_as_it_is(result):
    figure = es.plot_effects(result.patched.mean("prompt"), x="layer")
    np.testing.assert_array_equal(figure.data[0].z, result.patched.mean("prompt").T)
    assert figure.layout.title.text == "Patched" and "mean" not in figure.layout.title.subtitle.text


def test_prompts_that_are_named_are_not_averaged(result):
    figure = es.plot_effects(result, x=["prompt", "position"])
    assert figure.data[0].x[2:4] == ("P0 2 ␣cat", "P1 0 &lt;s&gt;")
    np.testing.assert_array_equal(figure.data[0].z, np.hstack([result.effect[0, :, :3], result.effect[1]]))
    assert "prompts" not in figure.layout.title.subtitle.text


def test_further_dimensions_share_the_rows():
    result = patch(site="attn.z", over=["layer", "head", "position"]).sel(prompt=1)
    (grid,) = es.plot_effects(result).data
    assert grid.y[5] == "L1 H1"
    np.testing.assert_array_equal(grid.z[5], result.effect[1, 1])


def test_one_dimension_is_a_line_and_none_is_a_cell(result):
    swept = patch(xr.DataArray([2.0, -1.0, 0.5], {"strength": [2.0, -1.0, 0.5]}), over="strength")
    (line,) = es.plot_effects(swept).data
    assert list(line.x) == [-1, 0.5, 2]
    np.testing.assert_allclose(line.y, swept.effect.values.mean(0)[[1, 2, 0]], rtol=1e-6)
    figure = es.plot_effects(result.sel(prompt=0, layer=1))
    assert figure.data[0].x == ("0 &lt;s&gt;", "1 the", "2 ␣cat") and "layer 1" in figure.layout.title.subtitle.text
    assert es.plot_effects(swept.sel(prompt=0), y="strength").data[0].y == ("2", "-1", "0.5")
    np.testing.assert_array_equal(es.plot_effects(result.effect[0, 1, 2]).data[0].z, [[result.effect[0, 1, 2]]])


def test_small_effects_keep_their_digits():
    effect = xr.DataArray([[0.0012, -0.0005], [0, np.nan]], dims=("layer", "head"))
    assert np.array(es.plot_effects(effect).data[0].text).tolist() == [["0.0012", "-0.0005"], ["", ""]]


def test_what_cannot_be_drawn_is_refused(result):
    for given, options, message in [
        (result[["baseline"]], {}, "result of patch"),
        (result.input_str_token, {}, "DataArray of numbers"),
        ([1.0], {}, "This list"),
        (result, {"x": "head"}, "'head' cannot be that axis"),
        (result.effect * np.nan, {}, "every cell is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.plot_effects(given, **options)


def test_an_edited_runs_attribution_shows_the_edits():
    edit = es.place(np.arange(tiny.WIDTH), "resid.post", layer=1)
    cache = es.record(tiny.shared(), PROMPTS, ["embed", "attn.z", "mlp.out"], add=edit, tokenizer=tiny.tokenizer())
    parts = es.attribute(cache, "a", "b")
    for value in ("attention", "mlp"):
        assert (
            f"edits {parts.edits.values.mean():.2f}"
            in es.plot_attribution(parts, value=value).layout.title.subtitle.text
        )
