"""The Jacobian lens and its file, against TransformerLens."""

import json

import numpy as np
import pytest
import torch
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

import entoscope as es
from entoscope.fitting import jacobian
from entoscope.model.forms import as_model
from tests import tiny

SEQUENCES = [np.array(ids) for ids in tiny.prompts(29, 18, 17)]


def fit(model, sequences=SEQUENCES, progress=False):
    return jacobian.fit_jacobian(as_model(model, None), sequences, progress)


def peer_fit(family):
    bridge = tiny.bridged(tiny.fresh(family)).eval()
    vars(bridge)["to_tokens"] = lambda index, **_: torch.tensor(SEQUENCES[int(index)])[None]
    return JacobianLens.fit(bridge, ["0", "1"], corpus="random", dim_batch=32, show_progress=False)


def assert_same(ours, theirs):
    assert (ours.state - 1).values.tolist() == theirs.source_layers and ours.n_prompts == theirs.n_prompts
    for layer, expected in theirs.jacobians.items():
        found = torch.tensor(ours.weight.sel(state=layer + 1).values) + torch.eye(tiny.WIDTH)
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.fixture(scope="module")
def theirs():
    return peer_fit("GPT-2")


@pytest.mark.parametrize("family", ["GPT-2", "GPT-NeoX", "GPT-Neo", "OPT", "Bloom", "Llama", "Gemma-2", "Mixtral"])
def test_it_is_transformer_lenss_estimator(family):
    model, computed = tiny.fresh(family), []
    for parameter in model.parameters():
        parameter.register_hook(computed.append)
    assert_same(fit(model), peer_fit(family))
    assert not computed


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("limits", [(150, 2**30), (1024, 1)])
def test_any_division_of_the_work_gives_the_same(theirs, monkeypatch, capsys, shares, limits):
    monkeypatch.setattr(jacobian, "_CPU_LIMITS", limits)
    monkeypatch.setattr(jacobian, "can_share", lambda *_: shares)
    model = tiny.shared()
    with torch.inference_mode():
        assert_same(fit(model, progress=True), theirs)
    assert "/47.0 [00:00<" in capsys.readouterr().err


def test_one_sequence_is_enough_unless_it_is_too_short():
    assert fit(tiny.shared(), SEQUENCES[1:2]).tokens == 18
    with pytest.raises(ValueError, match="at least 18, and the longest has 17"):
        fit(tiny.shared(), SEQUENCES[2:])


def test_files_go_both_ways(theirs, cache, tmp_path):
    ours, path = fit(tiny.shared()).assign_attrs(base_model_revision="abc"), tmp_path / "lens.pt"
    bridge = tiny.bridged(tiny.fresh())
    es.save_translators(ours.assign_attrs(base_model_name_or_path=bridge.cfg.model_name), path)
    assert_same(ours, JacobianLens.load(path).validate_model(bridge))
    assert es.load_translators(path, cache).base_model_fingerprint == ours.base_model_fingerprint
    theirs.save(path, dtype=torch.float32)
    assert_same(es.load_translators(path, cache), theirs)
    es.save_translators(es.load_translators(path, cache), path)
    assert_same(ours, JacobianLens.load(path).validate_model(bridge))
    es.save_translators(ours, tmp_path)
    np.testing.assert_array_equal(es.load_translators(tmp_path, cache).weight, ours.weight)


def test_saving_loses_nothing(tmp_path):
    ours, path = fit(tiny.shared()), tmp_path / "corpus.txt"
    path.write_text("the cat")
    with pytest.raises(FileExistsError, match="other than a Jacobian lens"):
        es.save_translators(ours, path)
    with pytest.raises(ValueError, match="have a bias"):
        es.save_translators(ours.assign(bias=ours.bias + 1), tmp_path / "lens.pt")
    assert path.read_text() == "the cat" and list(tmp_path.iterdir()) == [path]


def test_a_fit_checkpoint_loads_as_its_mean(theirs, cache, tmp_path):
    path, sums = tmp_path / "fit.pt", {layer: 3 * matrix for layer, matrix in theirs.jacobians.items()}
    torch.save({"jacobian_sum": sums, "n_done": 3, "target_layer": 2}, path)
    assert_same(es.load_translators(path, cache), JacobianLens.load(path))
    for change, message in [({"n_done": 0}, "fit checkpoint"), ({"n_done": 3, "target_layer": 1}, "leads to layer 1")]:
        torch.save({"jacobian_sum": sums} | change, path := tmp_path / f"{len(change)}.pt")
        with pytest.raises(ValueError, match=message):
            es.load_translators(path, cache)


def test_an_old_tuned_lens_is_refused_by_name(cache, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"d_model": tiny.WIDTH, "include_input": True}))
    torch.save({"layer_translators.0.weight": torch.eye(tiny.WIDTH)}, tmp_path / "params.pt")
    with pytest.raises(ValueError, match=r"tuned-lens 0\.0\.5"):
        es.load_translators(tmp_path, cache)
