import numpy as np
import pytest

import entoscope as es
from tests import tiny


def read(cache, site="resid.post", **selection):
    return es.logit_lens(
        es.activations(cache, site, **selection), cache, top_k=3, targets=[4], measures=["entropy", "kl"]
    )


def test_the_grid_is_layers_by_input_tokens():
    cache = es.record(tiny.shared(), " the cat the cat", tokenizer=tiny.tokenizer())
    result = read(cache)
    (grid,) = es.plot_lens(result, top=1).data
    assert grid.x == ("0 &lt;s&gt;", "1 ␣the", "2 ␣cat", "3 ␣the", "4 ␣cat") and grid.y == ("0", "1", "2")
    assert (grid.zmin, grid.zmax, grid.texttemplate) == (0, 1, "%{text}")
    np.testing.assert_array_equal(grid.z, result.probability[0, :, :, 1])
    assert all(f"{p:.3g}" in grid.hovertext[2][3] for p in result.probability[0, 2, 3].values)
    np.testing.assert_array_equal(es.plot_lens(result, x="layer").data[0].z, result.probability[0, :, :, 0].T)


@pytest.mark.parametrize(("length", "labelled"), [(50, True), (51, False)])
def test_cells_are_labelled_up_to_600_and_none_is_dropped(length, labelled):
    (grid,) = es.plot_lens(read(es.record(tiny.shared(), tiny.prompts(length), "attn.z"), "attn.z")).data
    assert np.shape(grid.z) == (12, length) and grid.y[5] == "L1 H1"
    assert (grid.texttemplate is not None) == labelled


def test_prompts_stand_side_by_side_without_their_padding(cache):
    (grid,) = es.plot_lens(read(cache)).data
    assert len(grid.x) == 8 + 2 + 13 and grid.x[9] == "P1 1 a"


@pytest.mark.parametrize(("selection", "shape"), [({"position": -1}, (3, 1)), ({"position": 0, "layer": 0}, (1, 1))])
def test_one_dimension_or_none(cache, selection, shape):
    assert np.shape(es.plot_lens(read(cache, prompt=0, **selection)).data[0].z) == shape


@pytest.mark.parametrize("options", [{"top": 3}, {"value": "colour"}, {"x": "head"}, {"x": "layer", "y": "layer"}])
def test_bad_options_are_named(cache, options):
    with pytest.raises(ValueError, match=str(next(iter(options.values())))):
        es.plot_lens(read(cache), **options)


def test_masked_and_averaged_results_can_be_drawn(cache):
    result = read(cache).sel(prompt=[0, 2], position=slice(7))
    masked = result.where(result.probability > result.probability.sel(top=0).median()).sel(prompt=0)
    (grid,) = es.plot_lens(masked).data
    assert np.isnan(grid.z).any() and np.array_equal(np.isnan(grid.z), grid.text == "")
    np.testing.assert_array_equal(es.plot_lens(result.mean("prompt"), value="kl").data[0].z, result.kl.mean("prompt"))


@pytest.mark.filterwarnings("error")
def test_a_result_that_was_reindexed_or_stacked_can_be_drawn(cache):
    result = es.logit_lens(es.activations(cache, "resid.post"), cache)
    plain, wider = (es.plot_lens(r).data[0] for r in (result, result.reindex(position=range(20))))
    assert wider.x == plain.x and wider.hovertext == plain.hovertext
    stacked = es.plot_lens(result.stack(row=["prompt", "position"]), x="row").data[0]
    assert stacked.text.tolist() == plain.text.tolist()


@pytest.mark.parametrize("name", ["out.png", "out.svg", "out.html.gz", "out.json"])
def test_a_page_is_not_saved_under_another_formats_name(cache, tmp_path, name):
    with pytest.raises(ValueError, match=r"would hold HTML.*End the name in \.html"):
        es.save_html(es.plot_lens(read(cache)), tmp_path / name)
    assert not list(tmp_path.iterdir())
