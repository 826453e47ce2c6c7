import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.cli import main
from entoscope.fitting.sampling import draw_tokens, sample, sampled_states
from entoscope.fitting.states import Example, Replay, residual_states
from entoscope.kernels.regression import LeastSquares, with_ones
from entoscope.model.forms import as_model
from tests import tiny
from tests.oracle import Oracle, assert_close


@pytest.mark.parametrize("vocab", [5, 256, 600])
def test_tokens_are_drawn_as_often_as_their_softmax_says(vocab):
    logits = torch.full((vocab,), -torch.inf)
    logits[[0, 1, vocab // 2, vocab - 1]] = torch.tensor([0.0, 1, -1, 0.5])
    drawn = draw_tokens(logits.repeat(20_000, 1), torch.Generator().manual_seed(0))
    assert logits[drawn].isfinite().all()
    assert (drawn.bincount(minlength=vocab) / len(drawn) - logits.softmax(0)).abs().max() < 0.012


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampled_states_are_those_of_whole_passes(family):
    oracle = Oracle(tiny.shared(family))
    model = as_model(oracle.model, None)
    sampled = list(sample(model, None, 30, 8, 0, states=True))
    assert [(len(ids), seen is not None) for ids, seen in sampled] == [(8, False), (8, True), (8, False), (6, True)]
    assert sampled[1].ids[0] == sampled[3].ids[0] == 0
    (batch,) = sampled_states(model, sampled, 8)
    sites = [oracle.sites(example.ids.tolist()) for example in batch.examples]
    assert_close(batch.states, torch.cat([found["resid.pre"] for found in sites], 1))
    assert_close(batch.final, torch.cat([found["resid.post"][-1] for found in sites]))


def test_the_text_is_as_surprising_as_the_model_expects():
    model = tiny.shared()
    sampled = sample(as_model(model, None), None, 16_000, 16, 0, states=False)
    ids = torch.tensor(np.stack([ids for ids, _ in sampled][1::2])).long()
    with torch.no_grad():
        log_p = model(ids).logits[:, :-1].log_softmax(-1)
    assert abs(log_p.gather(2, ids[:, 1:, None]).mean() - (log_p.exp() * log_p).sum(-1).mean()) < 0.05


def test_a_bos_follows_an_end_token_and_a_model_may_have_neither():
    kind, settings = tiny.FAMILIES["Llama"]
    model = as_model(tiny.build(kind, settings | {"eos_token_id": list(range(2, 60))}), None)
    ids = np.stack([ids for ids, _ in sample(model, None, 320, 16, 0, states=False)])
    assert set(ids[:, 1:][np.isin(ids[:, :-1], range(2, 60))]) == {0}
    model = as_model(tiny.build(kind, settings | {"bos_token_id": None, "eos_token_id": None}), None)
    sampled = list(sample(model, None, 320, 16, 0, states=True))
    assert len({ids[0] for ids, _ in sampled}) > 10 and all(seen is not None for _, seen in sampled)


def test_a_fit_with_no_text_is_seeded_and_beats_the_logit_lens():
    first, same, other = (es.fit_translators(tiny.shared(), max_tokens=5000, window=16, seed=s) for s in (0, 0, 1))
    xr.testing.assert_identical(first, same)
    assert not other.weight.equals(first.weight) and first.attrs["tokens"] + first.attrs["held_out_tokens"] == 5000
    kl = es.evaluate_lenses(tiny.shared(), tiny.prompts(*[16] * 20), {"tuned": first}).kl
    assert (kl.sel(lens="tuned") < kl.sel(lens="logit")).all()


@pytest.mark.parametrize("room", [0, 10**6])
def test_a_replay_gives_the_states_again(room):
    model = as_model(tiny.shared(), None)
    (batch,) = residual_states(model, [Example(np.array(ids)) for ids in tiny.prompts(9, 8)])
    replay = Replay(model, room)
    replay.add(batch)
    (again,) = replay.drain()
    torch.testing.assert_close(again.states, batch.states, rtol=5e-4, atol=1e-6)


def test_least_squares_solves_the_ridge_equations():
    torch.manual_seed(0)
    x, y = torch.randn(3000, 300) + 1, torch.randn(3000, 300)
    x[::8] *= 100
    sums = LeastSquares(1, 300, torch.device("cpu"))
    for rows in torch.arange(3000).split(700):
        sums.update(x[None, rows], y[rows])
    x, y = x.double(), y.double()
    ridge = 0.01 * len(x) * x.var(0, correction=0).median() * torch.eye(301, 300, dtype=torch.float64)
    x = with_ones(x)
    expected = torch.linalg.solve(x.T @ x + torch.nn.functional.pad(ridge, (0, 1)), x.T @ y + ridge)
    assert_close(sums.solve()[0][0], expected.T.float())


def test_a_jacobian_fit_gets_every_sequence_in_order(monkeypatch):
    monkeypatch.setattr("entoscope.fitting.fit.DEFAULT_TOKENS", 20)
    monkeypatch.setattr("entoscope.fitting.fit.fit_jacobian", lambda _, given, __: [ids.tolist() for ids in given])
    model, prompts = tiny.shared(), tiny.prompts(5, 12, 9)
    assert es.fit_translators(model, prompts, method="jacobian") == [*prompts[:2], prompts[2][:3]]
    assert es.fit_translators(model, prompts, method="jacobian", max_tokens=99) == prompts
    assert list(map(len, es.fit_translators(model, method="jacobian", window=8, seed=1))) == [8, 8, 4]
    for name, value in {"refine": 0.3, "seed": 0, "method": "other"}.items():
        with pytest.raises(ValueError, match=f"{name}={value!r}"):
            es.fit_translators(model, prompts, **{"method": "jacobian", name: value})


def test_the_command_writes_a_jacobian_lens_as_one_file(folder, tmp_path, capsys):
    command = ["fit", str(tmp_path / "j.pt"), "--model", str(folder), "--method", "jacobian", "--max-tokens", "24"]
    assert main(command) == 0 and sorted(torch.load(tmp_path / "j.pt")["J"]) == [0, 1]
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0


def test_hooks_get_each_sampled_sequence_whole_and_alone():
    model, shapes = tiny.fresh(), []
    live = as_model(model, None)
    expected = list(sample(live, None, 6, 6, 0, states=False))
    model.transformer.h[0].register_forward_hook(lambda _, given, __: shapes.append(tuple(given[0].shape[:2])))
    found = list(sample(as_model(model, None), None, 12, 6, 0, states=True))
    assert np.array_equal(found[0].ids, expected[0].ids) and shapes[-1] == (1, 6)


def test_the_command_needs_no_text_and_checks_its_paths_first(folder, tmp_path, capsys):
    text, lens = tmp_path / "notes", str(tmp_path / "lens")
    text.write_text("some text")
    assert main(["fit", lens, "--model", str(folder), "--max-tokens", "2000", "--window", "16"]) == 0
    assert (tmp_path / "lens" / "params.pt").exists()
    for arguments, message in [
        ([text], "looks like text"),
        ([text, "--method", "jacobian", "--overwrite"], "looks like text"),
        ([text, text, "--method", "jacobian", "--overwrite"], "other than a Jacobian lens"),
        ([lens, "--method", "jacobian"], "is a folder"),
        ([text / "j.pt", "--method", "jacobian"], "is a file"),
        ([lens, "--column", "a"], "--column a"),
        ([text, text, lens], "3 paths"),
    ]:
        assert main(["fit", *map(str, arguments), "--model", str(tmp_path / "absent")])
        assert message in capsys.readouterr().err
