import numpy as np
import pytest
import xarray as xr

import entoscope as es
from tests import tiny


@pytest.fixture(scope="module")
def routed():
    return es.record(tiny.shared("Mixtral"), ["<b> the cat$", "at"], "mlp.router", tokenizer=tiny.tokenizer())


def test_each_cell_names_its_experts_heaviest_first(routed):
    x = es.activations(routed, "mlp.router", prompt=0)
    trace = es.plot_experts(x).data[0]
    assert list(trace.y) == ["0", "1", "2"] and len(trace.x) == x.sizes["position"]
    assert "&lt;b&gt;" in "".join(trace.x) and not {"<", "$"} & set("".join(trace.x))
    for cell in np.ndindex(x.shape[:2]):
        weights = x.values[cell]
        first, second = np.argsort(-weights)[:2]
        assert trace.text[cell] == f"{first},{second}" and trace.z[cell] == first
        lines = [f"expert {i}: {weights[i]:.3g}" for i in (first, second)]
        assert trace.hovertext[cell].split("<br>")[1:] == lines


def test_prompts_stand_side_by_side_without_padding(routed):
    padded, packed = (es.plot_experts(es.activations(routed, "mlp.router", packed=p)).data[0] for p in (False, True))
    assert np.array_equal(padded.text, packed.text) and not np.isnan(padded.z).any()


def test_a_selection_keeps_the_experts_own_numbers(routed):
    x = es.activations(routed, "mlp.router", prompt=0, expert=[2])
    assert np.array_equal(es.plot_experts(x).data[0].text, np.where(x[..., 0] > 0, "2", ""))
    figure = es.plot_experts(es.activations(routed, "mlp.router", prompt=0, expert=[0, 2]))
    assert "among experts 0, 2." in figure.layout.title.subtitle.text
    assert figure.data[0].colorbar.title.text == "heaviest of these experts"


def test_no_number_is_cut_short_and_names_stay_text():
    many = xr.DataArray(np.arange(1.0, 129)[None], dims=("layer", "expert"))
    trace = es.plot_experts(many).data[0]
    assert trace.text[0, 0] == "127,126,125,…" and trace.hovertext[0, 0].endswith("and 96 more")
    named = es.plot_experts(xr.DataArray([1.0], {"expert": ["<i>"]})).data[0]
    assert "<i>" not in named.text[0, 0] + named.hovertext[0, 0] + "".join(named.colorbar.ticktext)


def test_other_arrays_are_refused(routed):
    with pytest.raises(ValueError, match="expert dimension"):
        es.plot_experts(es.activations(routed, "mlp.router", expert=0))
    with pytest.raises(ValueError, match="parameter_lens"):
        es.plot_experts(es.weights(es.record(tiny.shared("Mixtral")), "mlp.post"))


def test_plot_lens_labels_experts():
    cache = es.record(tiny.shared("Mixtral"), tokenizer=tiny.tokenizer())
    result = es.parameter_lens(es.weights(cache, "mlp.post", layer=[0, 2], neuron=range(3)), cache)
    assert list(es.plot_lens(result).data[0].y)[2:4] == ["L0 E2", "L2 E0"]
    assert "expert 1" in es.plot_lens(result.sel(expert=1)).layout.title.text
