"""Edits at every site of every family, against hooks on the plain `transformers` modules."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.interventions import engine, patching
from entoscope.model import generation
from entoscope.model.forms import as_model
from entoscope.model.resuming import can_resume
from entoscope.sites import SITES
from tests import tiny
from tests.edit_oracle import EditOracle, added, replaced
from tests.oracle import assert_close
from tests.sampling import sample

pytestmark = pytest.mark.filterwarnings("error:A hook on")

PROMPTS, SOURCES = tiny.prompts(6, 9), tiny.prompts(6, 9, seed=1)  # the sliding windows are of 4
ASKED = {"target": [7, 8], "versus": [9, 10]}
LAYERS, ALL = range(tiny.LAYERS), slice(None)
VARIANTS = [*(name for name in tiny.VARIANTS if "square" not in name), "OPT-350m"]
every_family = pytest.mark.parametrize("family", sample([*tiny.FAMILIES, *VARIANTS]))


@functools.cache
def case(family):
    oracle = EditOracle(tiny.build(*tiny.OPT_350M) if family == "OPT-350m" else tiny.shared(family))
    return oracle, as_model(oracle.model), [oracle.run(ids) for ids in SOURCES]


def difference(oracle, prompt, edits=()):
    logits = oracle.run(PROMPTS[prompt], edits).logits[-1]
    return float(logits[ASKED["target"][prompt]] - logits[ASKED["versus"][prompt]])


def index_of(site, cell):
    axes = ["head", "position", "key_position"] if site == "attn.pattern" else ["position", *SITES[site].axes]
    return tuple(cell.get(axis, ALL) for axis in axes)


def assert_cells_agree(family, site, result, count):
    """The strongest cell of each layer, the prompts in turn, and `count` others."""
    oracle, _, sources = case(family)
    effect, random = result.effect, np.random.default_rng(0)
    cells = [dict(zip(effect.dims, at.tolist(), strict=True)) for at in np.argwhere(effect.notnull().values)]
    sizes = abs(effect.values[effect.notnull().values])
    strongest = {(cells[i]["prompt"], cells[i].get("layer", 0)): i for i in sizes.argsort()}
    chosen = [i for (prompt, layer), i in strongest.items() if prompt != layer % 2]
    assert sizes.max() > 2e-3
    for cell in (cells[i] for i in [*chosen, *random.choice(len(cells), count)]):
        layer, index = cell.get("layer", 0), index_of(site, cell)
        edit = site, layer, replaced(index, sources[cell["prompt"]].seen[site, layer][index])
        expected = difference(oracle, cell["prompt"], [edit])
        assert result.patched.values[tuple(cell.values())] == pytest.approx(expected, abs=1e-4), (site, cell)


@every_family
def test_the_oracles_agree_on_a_pass_with_no_edit(family):
    oracle, _, (source, _) = case(family)
    assert_close(source.logits, oracle.model(torch.tensor(SOURCES[:1])).logits[0])
    expected = oracle.sites(SOURCES[0])
    lacking = {"embed", "resid.mid", "attn.out", "mlp.out"} if family == "OPT-350m" else set()
    assert set(oracle.site_names) == set(expected) - lacking
    for site in oracle.site_names:
        assert_close(source.site(site), expected[site])


@pytest.mark.parametrize("family", ["GPT-2", "Falcon", "Gemma-2", "Granite"])
def test_the_oracles_gradients_are_the_slopes_of_its_edits(family):
    oracle = EditOracle(tiny.fresh(family).double())
    with torch.enable_grad():
        run = oracle.run(PROMPTS[0])
        places = [(site, int(site != "embed")) for site in oracle.site_names]
        gradients = torch.autograd.grad(run.logits[-1, 7], [run.seen[place] for place in places])
    for place, gradient in zip(places, gradients, strict=True):
        step = 1e-3 * gradient / gradient.norm()
        up, down = (oracle.run(PROMPTS[0], [(*place, added(ALL, s))]).logits[-1, 7] for s in (step, -step))
        assert float(up - down) == pytest.approx(2 * float((step * gradient).sum()), rel=0.02), place


@pytest.mark.parametrize("family", sample([*tiny.FAMILIES, "OPT-350m"]))
def test_patching_each_site_by_the_fast_path(family, monkeypatch):
    model = case(family)[1]
    monkeypatch.setattr(engine.Whole, "_run", None)
    source = es.record(model, SOURCES, case(family)[0].site_names)
    for site in case(family)[0].site_names:
        over = [axis for axis in SITES[site].places if axis in ("layer", "position")]
        result = es.patch(model, PROMPTS, replace=es.activations(source, site), over=over, **ASKED)
        assert (result.effect.isnull() == (result.position >= result.prompt_length)).all()
        assert_cells_agree(family, site, result, 0)


@pytest.mark.parametrize("family", ["GPT-Neo", "Phi-3", "Gemma-3"])
@pytest.mark.parametrize(
    ("site", "over"),
    [
        ("attn.k", ["layer", "head"]),
        ("attn.z", ["head", "position", "layer"]),
        ("attn.v", ["layer", "head", "neuron"]),
        ("mlp.pre", ["neuron", "layer"]),
        ("attn.pattern", ["layer", "key_position"]),
        ("attn.pattern", ["layer", "head", "position", "key_position"]),
    ],
)
def test_patching_heads_neurons_and_keys(family, site, over):
    model = case(family)[1]
    x = es.activations(es.record(model, SOURCES, site), site)
    result = es.patch(model, PROMPTS, replace=x, over=over, **ASKED)
    assert result.effect.dims == ("prompt", *over)
    assert_cells_agree(family, site, result, 4)


@every_family
def test_the_fast_path_equals_whole_passes(family, monkeypatch):
    oracle, model, _ = case(family)
    assert can_resume(model, 9) and generation.can_cache(model)
    edits = {"add": es.place(0.5, "attn.v", head=0), "replace": es.place(0.3, "attn.pattern", key_position=[1, 4])}
    fast = es.patch(model, PROMPTS, **edits, over=["layer", "position"], **ASKED)
    monkeypatch.setattr(patching, "can_resume", lambda *_: False)
    xr.testing.assert_allclose(es.patch(model, PROMPTS, **edits, over=["layer", "position"], **ASKED), fast, atol=1e-4)
    assert_close(fast.baseline, [difference(oracle, 0), difference(oracle, 1)])


@every_family
def test_recording_with_an_edit_at_every_site(family):
    """Noise is added everywhere at once, so a write that fails to reach anything shows in all that follows."""
    oracle, model, sources = case(family)
    random, arrays, edits = np.random.default_rng(0), [], []
    for site in case(family)[0].site_names:
        row = SITES[site]
        shape = (tiny.HEADS, 1) if site == "attn.pattern" else sources[0].seen[site, 0].shape[1:]
        noise = random.normal(0, 0.2, (tiny.LAYERS, *shape)).astype(np.float32)
        x = xr.DataArray(noise, dims=("layer", *row.axes)).squeeze([a for a in row.axes if a == "key_position"])
        arrays.append(es.place(x if row.layered else x[0], site, position=[1, -1]))
        index = index_of(site, {"position": [1, -1]})
        values = noise[..., None] if site == "attn.pattern" else noise
        edits += [(site, layer, added(index, values[layer])) for layer in (LAYERS if row.layered else [0])]
    cache = es.record(model, PROMPTS, oracle.site_names, add=arrays)
    expected = [oracle.run(ids, edits) for ids in PROMPTS]
    for site in oracle.site_names:
        found = es.activations(cache, site)
        for prompt, ids in enumerate(PROMPTS):
            own = {"prompt": prompt, "position": slice(len(ids)), "key_position": slice(len(ids))}
            assert_close(found.isel(own, missing_dims="ignore"), expected[prompt].site(site))


@pytest.mark.parametrize("family", sample(tiny.FAMILIES))
def test_a_runs_own_activations_have_no_effect(family):
    oracle, model, _ = case(family)
    cache = es.record(model, PROMPTS, oracle.site_names)
    result = es.patch(model, PROMPTS, replace=[es.activations(cache, site) for site in oracle.site_names], **ASKED)
    assert (result.effect == 0).all()


@every_family
def test_generating_over_layers(family):
    oracle, model, _ = case(family)
    vector = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0)) * 2
    add, replace = es.place(vector, "resid.post", position=-2), es.place(0.4, "attn.pattern", head=1)
    result = es.generate(model, PROMPTS, 3, add=add, replace=replace, over="layer")
    for prompt, layer in [(0, 0), (1, 1), (0, 2)]:
        edits = [("resid.post", layer, added(len(PROMPTS[prompt]) - 2, vector))]
        expected = oracle.greedy(PROMPTS[prompt], 3, [*edits, ("attn.pattern", layer, replaced(1, 0.4))])
        assert result.token.values[prompt, layer].tolist() == [*expected, -1, -1][:3]
