import numpy as np
import pytest
import xarray as xr

import entoscope as es
from entoscope.plots import saving

HEADS = {"layer": xr.DataArray([2, 0, 1], dims="h"), "head": xr.DataArray([1, 3, 0], dims="h")}
NAMES = ["L2 H1", "L0 H3", "L1 H0"]


def noise(name="effect", **sizes):
    values = np.random.default_rng(0).uniform(0, 1, tuple(sizes.values()))
    return xr.DataArray(values, {dim: range(size) for dim, size in sizes.items()}, name=name)


@pytest.fixture
def pattern(cache):
    return es.activations(cache, "attn.pattern", prompt=0).dropna("position", how="all").dropna("key_position")


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Saves a PNG, and gives the size that the browser is asked for."""
    asked = {}
    monkeypatch.setattr(saving, "_drawn", lambda _, options: asked.update(options) or b"")
    return lambda figure, **size: es.save_figure(figure, tmp_path / "a.png", **size) or asked


@pytest.mark.parametrize("side", ["columns", "rows"])
def test_of_more_cells_than_can_be_seen_the_strongest_are_drawn(side):
    effect, strong = noise(layer=4, neuron=3072), np.arange(30) * 100 + 7
    effect.values[np.arange(30) % 4, strong] = np.resize([5, -5], 30)
    figure = es.plot_effects(effect, x="neuron" if side == "columns" else "layer")
    (grid,) = figure.data
    labels, z = (grid.x, grid.z) if side == "columns" else (grid.y, grid.z.T)
    assert labels == tuple(map(str, strong))
    np.testing.assert_array_equal(z, effect.values[:, strong])
    assert figure.layout.title.subtitle.text == f"the 30 strongest of 3,072 {side}"


def test_a_list_of_heads_is_named_in_text_and_lines(pattern):
    listed = pattern.isel(position=-1).sel(HEADS)
    assert [each.text for each in es.plot_text(listed).layout.annotations] == [f"<b>{name}</b>" for name in NAMES]
    assert [line.name for line in es.plot_trajectory(listed, x="key_position").data] == NAMES


def test_each_head_has_a_panel(pattern):
    figure = es.plot_attention(pattern.sel(HEADS).transpose("position", ...))
    assert [each.text for each in figure.layout.annotations] == [f"<b>{name}</b>" for name in NAMES]
    assert len({trace.xaxis for trace in figure.data}) == 3
    for trace, layer, head in zip(figure.data, *HEADS.values(), strict=True):
        np.testing.assert_array_equal(trace.z, pattern.sel(layer=layer, head=head))
    figure = es.plot_attention(pattern.where(pattern.layer > 0))
    assert figure.layout.annotations[1].text == "<b>layer 1, head 1</b>"
    np.testing.assert_array_equal(figure.data[1].z, pattern.sel(layer=1, head=1))
    assert es.plot_attention(pattern.isel(position=-1).sel(HEADS)).data[0].y == tuple(NAMES)


def test_any_array_is_a_grid_with_a_plain_title_and_a_scale_that_fits():
    values = noise("target_probability", prompt=4, target=100)
    figure = es.plot_effects(values, x="target", y="prompt")
    assert figure.layout.title.text == "Target probability" and figure.layout.width < 1500
    assert (figure.data[0].zmin, figure.data[0].zmax) == (0, values.max())
    for signed in (values - 0.5, values.rename("effect")):
        assert es.plot_effects(signed, x="target", y="prompt").data[0].zmin == -abs(signed).max()


def test_a_picture_is_bounded_and_loses_no_column(drawn):
    figure = es.plot_effects(noise(layer=2, head=2))
    assert drawn(figure)["scale"] == 3
    assert drawn(figure.update_layout(width=5000))["scale"] == 1.2
    assert drawn(figure, width=5000)["scale"] == 3
    wide = es.plot_attention(noise(position=2, key_position=1000))
    assert drawn(wide)["width"] > 1200
    with pytest.raises(ValueError, match="width=700 would lose some of this grid's 1,000 columns"):
        drawn(wide, width=700)


def test_skipped_rows_and_columns_stay_unless_they_are_padding_or_most_of_a_wide_axis():
    tokens = (("prompt", "position"), [["a", "b", "c", ""], ["a", "x", "", ""]])
    effect = noise(prompt=2, layer=3, position=4).assign_coords(input_str_token=tokens)
    swept = effect.where((effect.layer == 1) & (effect.position == 0))
    (grid,) = es.plot_effects(swept).data
    assert grid.x == ("0 a", "1", "2 c") and grid.y == ("0", "1", "2") and np.isfinite(grid.z).sum() == 1
    assert len(es.plot_effects(swept, x=["prompt", "position"]).data[0].x) == 5
    neurons = noise(layer=3, neuron=3072)
    figure = es.plot_effects(neurons.where(neurons.neuron.isin([5, 900]) & (neurons.layer == 1)))
    assert figure.data[0].x == ("5", "900") and len(figure.data[0].y) == 3
    assert figure.layout.title.subtitle.text == "3,070 empty columns left out"


def test_a_token_that_looks_like_a_number_is_quoted():
    effect = noise(layer=2, position=4).assign_coords(input_str_token=("position", [" 17", "32", ".5", "a1"]))
    assert es.plot_effects(effect).data[0].x == ("0 ␣17", '1 "32"', '2 ".5"', "3 a1")
