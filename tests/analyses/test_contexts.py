import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.analyses import cells
from entoscope.cache import views
from entoscope.kernels.leaders import Leaders
from tests import tiny

PROMPTS = tiny.prompts(9, 1, 14, 3, 20, 6, 11)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("contexts") / "store"
    es.record(tiny.shared(), PROMPTS, ["resid.post", "attn.z"], tokenizer=tiny.tokenizer(), store=path)
    return path


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(cells, "_NUMBERS_AT_ONCE", 700)


def check(found, values, cache, top_k, before, after):
    """`values` maps (prompt, position) to a number."""
    best = sorted((cell for cell in values if not np.isnan(values[cell])), key=lambda cell: -values[cell])[:top_k]
    assert list(zip(found["prompt"].values, found["position"].values, strict=True)) == best
    np.testing.assert_allclose(found["value"], [values[cell] for cell in best], atol=1e-4)
    near = [[(p, q + offset) for offset in range(-before, after + 1)] for p, q in best]
    np.testing.assert_allclose(found.context_value, [[values.get(c, np.nan) for c in row] for row in near], atol=1e-4)
    labels = dict(enumerate(es.vocabulary(cache).values))
    ids = {(p, q): token for p, prompt in enumerate(PROMPTS) for q, token in enumerate(prompt)}
    texts = [[labels.get(ids[c], f"<{ids[c]}>") if c in ids else "" for c in row] for row in near]
    assert found.str_token.values.tolist() == texts
    assert found.offset.values.tolist() == list(range(-before, after + 1))


def plain_values(layer, neuron):
    runs = [tiny.shared()(torch.tensor([ids]), output_hidden_states=True).hidden_states for ids in PROMPTS]
    return {(p, q): v for p, run in enumerate(runs) for q, v in enumerate(run[layer + 1][0, :, neuron].tolist())}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", ["lazy", "memory", "dask", "transposed", "shuffled"])
def test_every_form_agrees_with_transformers(store, form, packed):
    cache, lead = es.open_cache(store), "row" if packed else "prompt"
    x = es.activations(cache, "resid.post", layer=[0, 1], packed=packed)
    if form == "shuffled":
        x = x.isel({lead: np.random.default_rng(0).permutation(x.sizes[lead])})
    x = {
        "memory": x.compute,
        "dask": lambda: x.chunk({lead: 5, "neuron": 20}),
        "transposed": lambda: x.compute().T,
    }.get(form, lambda: x)()
    found = es.top_contexts(x, cache, top_k=4, before=3, after=2)
    assert set(found.context_value.dims) == {"layer", "neuron", "top", "offset"}
    for layer, neuron in [(0, 0), (1, 17)]:
        check(found.sel(layer=layer, neuron=neuron), plain_values(layer, neuron), cache, 4, 3, 2)


@pytest.mark.parametrize("chunks", [None, {"prompt": 2}])
def test_selections_of_prompts_and_positions(store, chunks):
    cache, values = es.open_cache(store, chunks=chunks), plain_values(1, 5)
    for selection, keeps in [
        ({"prompt": 4}, lambda p, q: p == 4),
        ({"prompt": 4, "position": 2}, lambda p, q: (p, q) == (4, 2)),
        ({"prompt": [4, 0]}, lambda p, q: p in (0, 4)),
        ({"position": -1}, lambda p, q: q == len(PROMPTS[p]) - 1),
        ({"position": [0, 2, -1]}, lambda p, q: q in (0, 2, len(PROMPTS[p]) - 1)),
        ({"position": {"a": 0, "b": -1}}, lambda p, q: q in (0, len(PROMPTS[p]) - 1)),
    ]:
        found = es.top_contexts(es.activations(cache, "resid.post", layer=1, neuron=5, **selection), cache)
        check(found, {cell: v for cell, v in values.items() if keeps(*cell)}, cache, 20, 16, 4)


def test_padding_and_nan_are_ignored(store):
    cache = es.open_cache(store)
    x = es.activations(cache, "resid.post", layer=1, neuron=[5, 6]).compute()
    found = es.top_contexts(x.fillna(1e9).where((x.neuron == 5) | (x.position == 19) & (x.prompt == 4)), cache, top_k=3)
    check(found.sel(neuron=5), plain_values(1, 5), cache, 3, 16, 4)
    few = found.sel(neuron=6)
    assert (few["prompt"].values.tolist(), few["position"].values.tolist()) == ([4, -1, -1], [19, -1, -1])
    assert few["value"][1:].isnull().all()
    assert (few.str_token[1:] == "").all()


def test_each_row_is_read_once(store, monkeypatch):
    cache, read, original = es.open_cache(store), [], views.read_rows
    monkeypatch.setattr(views, "read_rows", lambda x, rows, **k: read.append(rows) or original(x, rows, **k))
    results = []
    for x in (es.activations(cache, "attn.z"), es.activations(cache, "attn.z", packed=True).chunk(row=7)):
        read.clear()
        results.append(es.top_contexts(x, cache))
        assert len(read) > 3
        assert np.concatenate(read).tolist() == list(range(sum(map(len, PROMPTS))))
    xr.testing.assert_equal(*results)


def test_a_lens_result(store):
    cache = es.open_cache(store)
    best = es.logit_lens(es.activations(cache, "resid.post", layer=-1), cache).probability
    runs = [tiny.shared()(torch.tensor([ids])).logits[0].softmax(1).amax(1).tolist() for ids in PROMPTS]
    values = {(p, q): v for p, run in enumerate(runs) for q, v in enumerate(run)}
    check(es.top_contexts(best.isel(top=0), cache), values, cache, 20, 16, 4)
    with pytest.raises(ValueError, match="'top' of its own"):
        es.top_contexts(best, cache)


def test_leaders_with_ties_infinities_and_rising_values():
    rng = np.random.default_rng(0)
    x = rng.choice([np.nan, -np.inf, 0, 1, 2, np.inf], (200, 40), p=[0.5, 0.3, 0.1, 0.05, 0.04, 0.01])
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = np.arange(200), 0, np.nan, -np.inf
    leaders = Leaders(40, 5, x.dtype)
    for block in np.split(x, [2, 50, 51, 120]):
        leaders.add(block)
    best = np.argsort(-x.T, kind="stable")[:, :5]
    expected = np.where(np.isnan(np.take_along_axis(x.T, best, 1)), -1, best)
    np.testing.assert_array_equal(np.take_along_axis(leaders.rows, leaders.order(), 1), expected)


def test_refusals(store, cache):
    own = es.open_cache(store)
    x = es.activations(own, "resid.post", layer=0).compute()
    for array, source, message in [
        (x.isel(prompt=[0]), cache, "other tokens"),
        (x, cache, "has 3 prompts"),
        (x.mean("prompt"), own, "no integer 'prompt'"),
        (x.to_dataset(), own, "Give a DataArray"),
        (x.input_str_token, own, "real numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.top_contexts(array, source)
    with pytest.raises(ValueError, match="before=-1"):
        es.top_contexts(x, own, before=-1)
