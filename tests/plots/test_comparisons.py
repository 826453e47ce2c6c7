"""Means, marks and several models."""

import io
import re

import numpy as np
import pytest
import xarray as xr
from rich.console import Console

import entoscope as es
from entoscope.configs.table import result_table
from entoscope.plots.terminal import print_lens

MARKS = {"first": 0, "last": -1}


@pytest.fixture(scope="module")
def result(cache):
    return es.logit_lens(es.activations(cache, "resid.post", position=MARKS), cache, targets=["a"]).compute()


def joined(result, names):
    parts = [result.assign_coords(model=f"{i:016x}-0", model_name=name) for i, name in enumerate(names)]
    return xr.concat(parts, "model", data_vars="all", coords="different", compat="equals")


def test_the_band_is_the_interval_of_the_mean_and_ignores_nan():
    numbers = np.random.default_rng(1).normal(size=(400, 3))
    numbers[100:, 1], numbers[1:, 2] = np.nan, np.nan
    values = xr.Dataset({"kl": (("prompt", "layer"), numbers)})
    band, line = es.plot_trajectory(values, mean="prompt").data
    np.testing.assert_allclose(line.y, np.nanmean(numbers, 0))
    reach = (1.96 * np.nanstd(numbers, 0) / np.sqrt([400, 100, 1]))[:2]
    assert list(band.x) == [0, 1, 1, 0]
    np.testing.assert_allclose([line.y[:2] - band.y[:2], band.y[:1:-1] - line.y[:2]], [reach, reach], rtol=0.1)
    # The same tokens again within a prompt tell nothing new.
    packed = values.isel(prompt=np.arange(400).repeat(3)).rename(prompt="row")
    packed = packed.assign_coords(prompt=("row", np.arange(400).repeat(3)))
    for repeated, mean in [(values.expand_dims(position=3), ["position", "prompt"]), (packed.kl, "row")]:
        np.testing.assert_allclose(es.plot_trajectory(repeated, mean=mean).data[0].y, band.y)


def test_the_only_variable_is_drawn(cache):
    x = es.activations(cache, "resid.post", position=-1)
    sets = es.logit_lens(x, cache, token_sets={"x": ["a"], "y": ["b"]})
    figure = es.plot_trajectory(sets, mean="prompt")
    assert [line.name for line in figure.data[2:]] == ["x", "y"]
    np.testing.assert_allclose(figure.data[3].y, sets.set_probability.values[..., 1].mean(0), rtol=1e-5)
    np.testing.assert_array_equal(
        es.plot_trajectory(sets, value="probability", mean="prompt").data[3].y, figure.data[3].y
    )
    with pytest.raises(ValueError, match="Choose one"):
        es.plot_trajectory(es.logit_lens(x, cache, measures=["kl", "entropy"]))
    for mean in ("layer", "head", ["prompt", "prompt"]):
        with pytest.raises(ValueError, match="cannot be averaged"):
            es.plot_trajectory(sets, mean=mean)


def test_every_figure_takes_marks(cache, result):
    assert [line.name for line in es.plot_trajectory(result, mean="prompt").data[2:]] == [
        "first, target a",
        "last, target a",
    ]
    (grid,) = es.plot_lens(result.sel(prompt=1)).data
    assert grid.x == ("first &lt;s&gt;", "last a")
    np.testing.assert_array_equal(grid.z, result.probability[1, ..., 0])
    assert es.plot_effects(result.target_logit).data[0].x == ("first &lt;s&gt;", "last")
    pattern = es.activations(cache, "attn.pattern", position=MARKS, prompt=1, layer=0, head=0)
    assert es.plot_attention(pattern).data[0].y == ("first &lt;s&gt;", "last a")
    parts = es.attribute(cache, "a", position=MARKS)
    mean = parts.mean("prompt").transpose("mark", "layer", ...)
    np.testing.assert_allclose(es.plot_attribution(parts).data[0].z, np.hstack(mean.attention.values))
    np.testing.assert_allclose([bar.x for bar in es.plot_attribution(parts, value="mlp").data], mean.mlp)


def test_tables_take_marks_and_show_small_probabilities(result):
    one = result.sel(prompt=0)
    table = result_table(one)[:2]
    assert table.source_mark.tolist() == ["first", "last"] and table.source_position.tolist() == [0, 7]
    print_lens(one, console := Console(file=io.StringIO()))
    text = console.file.getvalue()
    cells = np.array(re.findall(r"(\d\S+) #(\d+)", text), dtype=float)
    assert "first <s>" in text and "#1 is the best" in text
    np.testing.assert_allclose(cells[:, 0], one.target_probability.values.ravel(), rtol=0.05)
    np.testing.assert_array_equal(cells[:, 1], one.target_rank.values.ravel() + 1)


@pytest.mark.parametrize(
    ("names", "shown"),
    [(["x/a", "y/b"], ["a", "b"]), (["x/a", "y/a"], ["x/a", "y/a"]), (["a", "a"], None)],
)
def test_joined_models_stand_side_by_side_under_their_names(result, names, shown):
    both = joined(result, names)
    if names[0] == names[1]:
        both, shown = both.assign_coords(model=["early", "late"]), ["early", "late"]
    for figure in (es.plot_lens(both), es.plot_trajectory(both, mean="prompt"), es.plot_effects(both.target_logit)):
        assert [each.text for each in figure.layout.annotations] == [f"<b>{name}</b>" for name in shown]
        assert "GPT2" not in figure.layout.title.text
    assert [line.xaxis for line in es.plot_trajectory(both.sel(prompt=0)).data] == ["x", "x", "x2", "x2"]
    assert es.plot_lens(both.isel(model=1)).layout.title.text.startswith(f"Logit lens: {names[1][-1]},")


def test_a_list_of_heads_is_named():
    effect = xr.DataArray([0.5, -1.0], {"layer": ("which", [3, 0]), "head": ("which", [1, 2])}, "which")
    for values in (effect, effect.assign_coords(which=[0, 1])):
        (bars,) = es.plot_effects(values).data
        assert bars.x == ("L3 H1", "L0 H2") and list(bars.y) == [0.5, -1]
    assert es.plot_effects(effect.expand_dims(strength=[1.0, 2.0])).data[0].x == ("L3 H1", "L0 H2")
    assert es.plot_effects(effect.assign_coords(which=["a", "b"])).data[0].x == ("a", "b")
