import numpy as np
import pytest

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
        (lambda: es.plot_trajectory(result[["kl"]]), "targets="),
        (lambda: es.plot_trajectory(result.sel(layer=0)), "no 'layer' dimension"),
        (lambda: es.plot_attribution(result), "result of attribute"),
        (lambda: es.plot_attention(es.activations(cache, "attn.pattern")), "3 prompts"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
