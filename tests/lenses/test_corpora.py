"""top1, references, packed arrays, marks, and many sets or targets, against plain transformers."""

import pickle
import tracemalloc

import cloudpickle
import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.kernels import reducer
from entoscope.lenses import top1
from tests import tiny

PROMPTS = tiny.prompts(5, 9, 2, 7)
MARKS = {"subject": xr.DataArray([1, 4, 1, 2], dims="prompt"), "last": -1}
SELECTIONS = [{}, {"position": MARKS}, {"position": -2}, {"position": [1, -1], "prompt": [3, 1]}, {"prompt": 1}]
SELECTIONS += [each | {"packed": True} for each in SELECTIONS]
selections = pytest.mark.parametrize("selection", SELECTIONS)


@pytest.fixture(scope="module")
def run():
    return es.record(tiny.shared(), PROMPTS, ["resid.post", "attn.z"])


@pytest.fixture(scope="module")
def wider():
    return tiny.build("gpt2", {"n_embd": 48, "n_layer": 2, "n_head": 4}, seed=1)


@pytest.fixture(scope="module")
def log_p():
    """For each prompt, `[layer, position, vocab]`."""
    model, found = tiny.shared(), []
    for ids in PROMPTS:
        out = model(torch.tensor([ids]), output_hidden_states=True)
        early = [model.lm_head(model.transformer.ln_f(state)) for state in out.hidden_states[1:-1]]
        found.append(torch.cat([*early, out.logits]).log_softmax(-1).detach().numpy())
    return found


def check(values, expected):
    """`expected(prompt, position)` is over layer. Padding must be NaN."""
    values = values.compute().transpose(..., "layer")
    sizes = {dim: size for dim, size in values.sizes.items() if dim != "layer"}
    prompts, positions = (values[name].variable.set_dims(sizes).values.ravel() for name in ("prompt", "position"))
    for got, i, at in zip(values.values.reshape(len(prompts), -1), prompts, positions, strict=True):
        length = len(PROMPTS[i])
        np.testing.assert_allclose(got, expected(i, at % length) if at < length else np.nan, atol=1e-4)


@selections
def test_top1_and_depth(run, log_p, selection):
    def agrees(i, at):
        return log_p[i][:, at].argmax(-1) == log_p[i][-1, at].argmax()

    result = es.logit_lens(es.activations(run, "resid.post", **selection), run, measures="top1")
    check(result.top1, agrees)
    depth = es.prediction_depth(result.isel(layer=[2, 0, 1])).expand_dims("layer")
    check(depth, lambda i, at: next(layer for layer in range(3) if agrees(i, at)[layer:].all()))


def test_depth_is_a_layer_label_or_unknown():
    rows = [[1, 1, 1], [1, 0, 1], [0, 1, 1], [1, 1, 0], [0, np.nan, 1], [np.nan, 0, 1], [np.nan] * 3]
    agrees = xr.DataArray(rows, {"layer": [2, 5, 9]}, ("row", "layer"))
    for each in (agrees, agrees.chunk(1)):
        np.testing.assert_array_equal(es.prediction_depth(each), [2, 9, 5, np.nan, np.nan, 9, np.nan])
    for bad, message in ((agrees.mean("row"), "not 0 or 1"), (agrees[:, 0], "layer dim"), (xr.Dataset(), "no top1")):
        with pytest.raises(ValueError, match=message):
            es.prediction_depth(bad)


@pytest.mark.parametrize("chunks", [None, {"layer": 1, "prompt": 2}])
def test_top1_reads_each_wanted_final_state_once(run, monkeypatch, chunks):
    counts, reduce = [], top1.reduce_distinct
    monkeypatch.setattr(top1, "reduce_distinct", lambda x, *r: counts.append(x[:, 0].isfinite().sum()) or reduce(x, *r))
    monkeypatch.setattr(reducer, "_RunningDivergence", lambda _: pytest.fail("top1 paid for KL"))
    x = es.activations(run, "resid.post")
    es.logit_lens(x.chunk(chunks) if chunks else x, run, measures="top1", where=x.prompt > 0).compute()
    assert sum(counts) == 9 + 2 + 7


@pytest.mark.parametrize("selection", [{}, {"packed": True}, {"position": MARKS}, {"prompt": 1, "position": -1}])
def test_a_reference_of_another_width(run, log_p, wider, selection, tmp_path):
    final = [wider(torch.tensor([ids])).logits[0].log_softmax(-1).numpy() for ids in PROMPTS]
    es.record(wider, PROMPTS, store=tmp_path / "s", position=selection.get("position"))
    asked = {"measures": ["kl", "top1"], "reference": es.open_cache(tmp_path / "s", chunks={})}
    x = es.activations(run, "resid.post", **selection)
    lazy = pickle.loads(cloudpickle.dumps(es.logit_lens(x.chunk(layer=2), run, **asked)))
    assert lazy.top1.chunks
    for result in (lazy, es.logit_lens(x, run, **asked), es.readout(es.to_residual(x, run), run, **asked)):
        check(result.kl, lambda i, at: (np.exp(final[i][at]) * (final[i][at] - log_p[i][:, at])).sum(-1))
        check(result.top1, lambda i, at: log_p[i][:, at].argmax(-1) == final[i][at].argmax())


def test_a_reference_that_does_not_match_is_refused(run, wider):
    x, larger = es.activations(run, "resid.post"), tiny.build("gpt2", {"n_embd": 12, "n_layer": 1, "vocab_size": 301})
    for reference, message in [
        (es.record(wider, PROMPTS[:2]), "has 2 prompts"),
        (es.record(wider, tiny.prompts(5, 9, 2, 7, seed=1)), "Prompt 0 has the tokens"),
        (es.record(wider, PROMPTS, position=-1), "no final state at position"),
        (es.record(wider, PROMPTS, final_state=False), "needs the model's final state"),
        (es.record(wider, PROMPTS, tokenizer=tiny.tokenizer()), "Token 0 is '<s>'"),
        (es.record(larger, PROMPTS), "vocabulary of 301"),
        (x, "Give a cache"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.logit_lens(x, run, measures="top1", reference=reference)
    with pytest.raises(ValueError, match="Name one in measures"):
        es.logit_lens(x, run, reference=run)


@selections
@pytest.mark.parametrize("packed", [False, True])
def test_targets_and_sets_are_matched_by_label(run, log_p, selection, packed):
    def following(i, at):
        return log_p[i][:, at, PROMPTS[i][at + 1]] if at + 1 < len(PROMPTS[i]) else np.nan

    x, targets = es.activations(run, "resid.post", **selection), es.next_tokens(run, packed=packed)
    targets = targets[np.random.default_rng(0).permutation(len(targets))]
    sets = {"next": targets.expand_dims(member=2), "own": [[i, 20] for i in range(4)], "same": [7]}
    result = es.logit_lens(x.chunk(layer=2) if packed else x, run, targets=targets, token_sets=sets).compute()
    check(result.target_log_probability, following)
    check(np.log(result.set_probability.sel(token_set="next")), following)
    check(result.set_probability.sel(token_set="own"), lambda i, at: np.exp(log_p[i][:, at, [i, 20]]).sum(-1))
    assert all(result[name].variable.equals(x[name].variable) for name in x.coords if name != "neuron")


@pytest.mark.parametrize("packed", [False, True])
def test_targets_over_marks(run, log_p, packed):
    x = es.activations(run, "resid.post", position=MARKS, packed=packed)
    named = xr.DataArray([7, 9], {"mark": ["last", "subject"]})
    assert (es.logit_lens(x, run, targets=named).target == xr.where(x.mark == "last", "<7>", "<9>")).all()
    own = es.at_position(es.next_tokens(run).input_token.assign_coords(es.next_tokens(run).coords), MARKS)
    for array in (x, x.drop_vars("mark")):
        result = es.logit_lens(array, run, targets=own.isel(mark=[1, 0]))
        check(result.target_log_probability, lambda i, at: log_p[i][:, at, PROMPTS[i][at]])
    with pytest.raises(ValueError, match="marks at other positions"):
        es.logit_lens(x, run, targets=es.at_position(es.next_tokens(run), MARKS | {"last": 0}).drop_vars("input_token"))


@pytest.mark.parametrize("selection", [{"packed": True}, {"position": MARKS}, {"position": MARKS, "packed": True}])
def test_heads_are_read_as_when_padded(run, selection):
    asked = {"sum_over": ["head", "neuron"], "measures": "kl"}
    padded = es.logit_lens(es.activations(run, "attn.z"), run, **asked).kl
    result = es.logit_lens(es.activations(run, "attn.z", **selection), run, **asked)
    check(result.kl, lambda i, at: padded.values[i, :, at])


def test_packed_targets_that_cannot_be_matched_are_refused(run):
    x, targets = es.activations(run, "resid.post", packed=True), es.next_tokens(run, packed=True)
    for bad, message in [
        (xr.DataArray(targets.values, dims="row"), "its order is not used"),
        (targets[1:], "no entry for position 0 of prompt 0"),
        (xr.concat([targets, targets[:1] * 0], "row"), "different entries"),
        (targets.assign_coords(input_token=targets.input_token + 1), "other prompts"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.logit_lens(x, run, targets=bad)
    with pytest.raises(ValueError, match="order both alike"):
        es.logit_lens(x, run, where=targets[::-1] >= 0)


def test_a_packed_lens_builds_nothing_of_the_padded_size():
    real = np.arange(1000) < np.array([2] * 2000 + [1000])[:, None]
    states = xr.DataArray(np.ones((*real.shape, 2), np.float32), dims=("prompt", "position", "neuron"))
    cache = es.cache_from_arrays({"embed": states}, unembedding=np.eye(2, 9), tokens=np.where(real, 3, -1))
    tracemalloc.start()
    x, targets = es.activations(cache, "embed", packed=True), es.next_tokens(cache, packed=True)
    es.logit_lens(x, cache, targets=targets, token_sets={"own": [[1, 2]] * len(real)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < real.size * 4


def test_many_sets_and_targets(run, log_p):
    generator = np.random.default_rng(0)
    sets = [generator.permutation(tiny.VOCAB)[:size] for size in [2] * 5000 + [100, 1]]
    targets, x = generator.permutation(tiny.VOCAB), es.activations(run, "resid.post", prompt=1)
    result = es.logit_lens(x, run, targets=targets, token_sets=dict(enumerate(sets)))
    expected = np.stack([np.exp(log_p[1][..., members]).sum(-1) for members in sets], -1)
    np.testing.assert_allclose(result.set_probability, expected, rtol=1e-4)
    gaps = log_p[1][..., None, :] - log_p[1][..., targets, None]
    assert ((gaps > 1e-5).sum(-1) <= result.target_rank).all() and (result.target_rank < (gaps > -1e-5).sum(-1)).all()
