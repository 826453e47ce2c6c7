import numpy as np
import pytest
import xarray as xr

import entoscope as es


@pytest.fixture(scope="module")
def result(cache):
    return es.logit_lens(es.activations(cache, "resid.post", position=-1), cache, targets=[" cat", "a"], measures="kl")


def test_a_trajectory_has_a_line_for_each_prompt_and_target(result):
    lines = es.plot_trajectory(result).data
    assert len(lines) == 6 and lines[2].name == "prompt 1, target ␣cat"
    np.testing.assert_array_equal(lines[2].y, result.target_probability[1, :, 0])


def test_ranks_are_drawn_plus_one_on_a_log_axis_that_says_so(result):
    figure = es.plot_trajectory(result.sel(prompt=0), value="rank")
    assert figure.layout.yaxis.type == "log" and "rank + 1" in figure.layout.yaxis.title.text
    np.testing.assert_array_equal(figure.data[1].y, result.target_rank[0, :, 1] + 1)


@pytest.mark.parametrize("value", ["logit", "kl", "target_rank"])
def test_the_grid_takes_other_colours(result, value):
    one = result.sel(target="a")
    expected = one[value].isel(top=0, missing_dims="ignore").T
    z = es.plot_lens(one, value=value, x="prompt").data[0].z
    np.testing.assert_allclose(z, np.log10(expected + 1) if "rank" in value else expected)


def test_attribution_diverges_around_zero(cache):
    parts = es.attribute(cache, " cat", "a")
    (grid,) = es.plot_attribution(parts).data
    np.testing.assert_allclose(grid.z, parts.attention.mean("prompt"))
    assert -grid.zmin == grid.zmax == np.abs(grid.z).max()


def test_a_pattern_has_its_tokens_on_both_axes_and_no_padding(cache):
    pattern = es.activations(cache, "attn.pattern", layer=1, head=2).sel(prompt=1)
    (grid,) = es.plot_attention(pattern).data
    assert grid.x == grid.y == ("0 &lt;s&gt;", "1 a")
    np.testing.assert_array_equal(grid.z, pattern[:2, :2])


def test_figures_say_what_they_lack(cache, result):
    for draw, message in [
        (lambda: es.plot_trajectory(result[["logit"]]), "targets="),
        (lambda: es.plot_trajectory(result.sel(layer=0)), "no 'layer' dimension"),
        (lambda: es.plot_attribution(result), "result of attribute"),
        (lambda: es.plot_attention(es.activations(cache, "attn.pattern")), "3 prompts"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()


def test_the_strongest_neurons_and_the_mlps_are_bars(cache):
    parts = es.attribute(cache, " cat", "a", neurons=True)
    mean = parts.mlp.mean("prompt").values
    (bars,) = es.plot_attribution(parts, value="mlp").data
    assert len(bars.x) == 30 and bars.y[-1] == "L{} N{}".format(*np.unravel_index(mean.argmax(), mean.shape))
    np.testing.assert_allclose(es.plot_attribution(parts.sum("neuron"), value="mlp").data[0].x, mean.sum(1), atol=1e-5)


def test_lines_name_each_prompts_own_target(cache):
    targets = xr.DataArray([" cat", "a", "b"], dims="prompt")
    result = es.logit_lens(es.activations(cache, "resid.post", position=-1), cache, targets=targets)
    assert es.plot_trajectory(result).data[2].name == "prompt 2, target b"


def test_ranks_can_be_an_axis(cache):
    result = es.parameter_lens(es.weights(cache, "mlp.post", layer=0, neuron=[3, 9]), cache)
    np.testing.assert_array_equal(es.plot_lens(result, x="top").data[0].z, result.probability)
