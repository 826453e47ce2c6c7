import itertools
import json
import random

import pandas as pd
import pytest
import torch

import entoscope as es
from entoscope import Filter, Lens, LensConfig, LensInput, ModelLocatorConfig
from entoscope.configs import collector, reading
from tests import hub, other_kinds, tiny, tiny_tokenizers
from tests.model.test_more_decoders import built
from tests.oracle import Oracle, assert_close

IDS = tiny.prompts(5)[0]
ORACLE = Oracle(tiny.shared())
SIZES = {"layer": tiny.LAYERS, "head": tiny.HEADS, "neuron": 8, "position": 5}


def config(site="attn.z", location=("layer", "head", "position"), method="logit_lens", top_k=2, **locator):
    return LensConfig(method=method, top_k=top_k, source=ModelLocatorConfig(site, list(location), **locator))


def apply(config, prompt=IDS, model=ORACLE.model, **options):
    return Lens(model).apply(LensInput(config, prompt), return_collector=True, verbose=False, **options)


def expected_probability(place):
    """Of the best token, for what the given heads and neurons write."""
    z = ORACLE.sites(IDS)["attn.z"][place["layer"], place["position"]]
    writes = z[..., None] * ORACLE.weights(place["layer"])["attn.z"]
    for axis in ("head", "neuron"):
        writes = writes[torch.tensor(place.get(axis, range(len(writes)))).reshape(-1)].sum(0)
    return ORACLE.logits(writes).softmax(-1).max()


def test_the_enums_spell_the_sites():
    assert list(es.ModelLayerLocation) == list(es.SITES) and es.ModelAxis("Layer") is es.ModelAxis.LAYER


@pytest.mark.parametrize("seed", range(25))
def test_a_random_filter_keeps_the_rows_that_a_plain_loop_does(seed, monkeypatch):
    chance = random.Random(seed)
    if seed % 2:
        monkeypatch.setattr(reading, "_is_compact", lambda cells, rows, small: cells <= 2 * rows)
    location = chance.sample(["layer", "position", *chance.sample(["head", "neuron"], chance.randint(0, 2))], 2)
    location = list(dict.fromkeys([*location, "layer", "position"]))

    def term(depth=0):
        def value(size):
            low = chance.randrange(size)
            return chance.choice([low - size, [low, -1], {"range": [low, chance.randrange(low, size)]}])

        made = {axis: value(SIZES[axis]) for axis in chance.sample(location, chance.randint(1, 2))}
        return made | ({"not": term(depth + 1)} if depth < 2 and chance.random() < 0.4 else {})

    def matches(term, row):
        def holds(axis, value):
            if isinstance(value, dict):
                return value["range"][0] <= row[axis] <= value["range"][1]
            return row[axis] in [index % SIZES[axis] for index in ([value] if isinstance(value, int) else value)]

        return all(not matches(value, row) if key == "not" else holds(key, value) for key, value in term.items())

    terms = [term() for _ in range(3)]
    everything = itertools.product(*(range(SIZES[axis]) for axis in location))
    rows = [row for cell in everything if any(matches(t, row := dict(zip(location, cell, strict=True))) for t in terms)]
    run = config(location=location, filter=Filter.from_config(terms))
    assert Lens(ORACLE.model).plan(LensInput(run, IDS)).index.to_dict("records") == rows
    found = apply(run)
    assert found.result[[f"source_{axis}" for axis in location]].values.tolist() == [list(r.values()) for r in rows]
    for i in chance.sample(range(len(rows)), min(len(rows), 4)):
        assert_close(found.result.probability_0[i], expected_probability(rows[i]))
    assert pd.notna(found.figures[1].data[0].z).sum() == len(rows) == (found.dataset.token >= 0).sum() / 2


def test_a_group_is_summed_in_every_row_and_a_pin_is_not_a_column():
    result = apply(config(location=["head", "layer"], filter={"position": -1}, group={"head": [-1, 1]})).result
    columns = "source_head source_layer source_activation token_0 str_token_0 probability_0"
    assert list(result)[:6] == columns.split() and set(result.source_head) == {"[1, 3]"}
    assert_close(
        result.probability_0, [expected_probability({"layer": i, "position": 4, "head": [1, 3]}) for i in range(3)]
    )


def test_coordinates_are_the_rows_in_the_order_given():
    places = [
        {"layer": 2, "head": [0, 3], "position": -1},
        {"layer": 0, "head": 1, "position": 2, "neuron": [4, 5]},
        {"layer": -1, "head": [0, 3], "position": 1},
    ]
    found = apply(config(location=["layer", "head"], coordinates=places))
    assert found.result[["source_layer", "source_head"]].values.tolist() == [[2, "[0, 3]"], [0, "1"], [2, "[0, 3]"]]
    assert_close(found.result.probability_0, [expected_probability(place) for place in places])
    assert found.figures[0].data[0].y[0].startswith("L2 H[0, 3]")


def test_a_run_may_have_a_single_row_or_no_layer():
    found = apply(config(location=[], filter={"layer": 1, "position": 0}))
    assert_close(found.result.probability_0, [expected_probability({"layer": 1, "position": 0})])
    assert len(found.figures) == 2 and len(apply(config("embed", ["position"])).result) == 5


def test_the_parameter_lens_sums_what_is_left_out():
    method = es.ParameterLensConfig(projection="embedding", scale=-2)
    result = apply(config(location=["layer", "head"], method=method), None).result
    vectors = torch.cat([ORACLE.weights(layer)["attn.z"].sum(1) for layer in range(3)])
    assert_close(result.probability_0, (-2 * vectors @ ORACLE.embedding.T).softmax(-1).amax(-1))


def test_a_cache_stands_in_for_the_model(cache, folder):
    run = config(filter={"position": -1})
    pd.testing.assert_frame_equal(apply(run, "a", cache).result, apply(run, "a", folder).result, atol=1e-5)
    assert Lens(cache).plan(LensInput(run, "a")).forward_passes == 0
    with pytest.raises(ValueError, match="'b' is not among this cache's 3"):
        apply(run, "b", cache)


def test_planning_runs_nothing_and_translators_wait_for_apply(tmp_path, monkeypatch):
    model, passes = tiny.fresh(), []
    model.config.name_or_path = "small"
    model.transformer.h[0].register_forward_pre_hook(lambda *_: passes.append(1))
    hub.write_translators(tmp_path / "small", tiny.WIDTH, tiny.LAYERS, "small")
    lens = Lens(model, tokenizer=tiny.tokenizer())
    run = LensInput(config("resid.post", ["layer", "position"], es.TunedLensConfig()), IDS)
    with hub.serve(tmp_path, monkeypatch) as requests:
        plan = lens.plan(run)
        assert (len(plan.index), plan.forward_passes, passes, requests) == (15, 1, [], [])
        result = lens.apply(run, return_collector=True).dataset
    cache = es.record(model, IDS, tokenizer=tiny.tokenizer())
    expected = es.tuned_lens(es.activations(cache, "resid.post", prompt=0), cache, tmp_path / "small", top_k=2)
    assert_close(result.probability, expected.probability)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LensInput(config(), None), "Give a prompt"),
        (lambda: LensInput(config(), ["a", "b"]), "not one prompt"),
        (lambda: LensInput(config(location=["layer"], method="parameter_lens"), "a"), "takes no prompt"),
        (lambda: config(location=["layer"]), "several positions"),
        (lambda: config(location=["position"], filter=[{"layer": [1, 2]}]), "several layers"),
        (lambda: config(location=["position"], filter=[{"layer": 1}, {"position": 1}]), "several layers"),
        (lambda: config(group={"layer": [1, 2]}), "several layers"),
        (lambda: config(coordinates=[{"layer": 0, "head": 0, "position": [1, 2]}]), "several positions"),
        (lambda: config("attn.pattern"), "cannot be read out"),
        (lambda: config("attn.q", method="tuned_lens"), "other side"),
        (lambda: config("mlp.in", ["layer", "position"], "tuned_lens"), "cannot read 'mlp.in'"),
        (lambda: config(method="parameter_lens"), "'position' is not an axis"),
        (lambda: config("resid.post", ["layer"], "parameter_lens"), "names no weight"),
        (lambda: config("resid.post"), "'head' is not an axis"),
        (lambda: config(top_k=0), "greater than or equal to 1"),
        (lambda: config(top_k=True), "not a whole number"),
        (lambda: config(method={"type": "logit_lens", "scale": 2}), "scale"),
        (lambda: config(filter={"neuron": 1}), "use group"),
        (lambda: config(filter={"layers": 1}), "'layers' is unknown"),
        (lambda: config(filter={"layer": {"range": [1]}}), "not a range"),
        (lambda: config(filter=[]), "not a filter"),
        (lambda: config(filter={"layer": 1}, coordinates=[{"layer": 0}]), "outright"),
        (lambda: config(coordinates=[{"layer": 0}]), "lacks 'head'"),
    ],
)
def test_what_needs_no_model_is_refused_when_built(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("family", "run", "message"),
    [
        ("Llama", config("attn.k"), "grouped-query"),
        ("Llama", config("attn.v"), "grouped-query"),
        ("GPT-2", config("mlp.pre_linear", ["layer", "position"]), "not gated"),
        ("GPT-2", config(filter={"layer": 1, "not": {"layer": 1}}), "matches no row"),
        ("GPT-2", config(filter={"head": 4}), "head 4 is out of range"),
        ("GPT-2", config(location=["layer"], filter=[{"position": 1}, {"position": 2}]), "several values of position"),
        ("GPT-2", config(top_k=301), "top_k=301"),
    ],
)
def test_the_rest_is_refused_when_planned(family, run, message):
    with pytest.raises(ValueError, match=message):
        Lens(tiny.shared(family)).plan(LensInput(run, IDS))


def test_ten_million_rows_are_refused():
    with pytest.raises(ValueError, match="18,874,368 rows"):
        Lens("distilgpt2").plan(LensInput(config("mlp.post", ["layer", "neuron", "position"]), [1] * 1024))


def test_the_csv_reads_back_whatever_the_tokens_are(real, tmp_path):
    run = config("embed", ["position"], top_k=50257)
    table = apply(run, "a", real("distilgpt2")).dataset.isel(position=0)
    tokens = pd.DataFrame({"token_0": table.token, "str_token_0": table.str_token})
    (tmp_path / "a.csv").write_text(collector.csv_text(tokens), encoding="utf-8")
    assert len((tmp_path / "a.csv").read_text(encoding="utf-8").splitlines()) == 50258
    read = pd.read_csv(tmp_path / "a.csv", keep_default_na=False).str_token_0
    risky = {t for t in tokens.str_token_0 if len(t.lstrip()) > 1 and t.lstrip()[0] in "=+-@"}
    assert read.tolist() == [f"'{t}" if t in risky else t for t in tokens.str_token_0]
    assert {"NA", "null", ",", '"', "'==", "-"} <= set(read)


def test_files_appear_together_and_others_are_left_alone(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    apply(config(), save_dir=tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert set(before) == {"notes.txt", "result.csv", "result.html", "config.json"}
    assert json.loads(before["config.json"])[tmp_path.name]["prompt"] == IDS
    monkeypatch.setattr(collector, "page", lambda specs: "\ud800")  # fails only as it is written
    with pytest.raises(UnicodeError):
        apply(config(top_k=1), save_dir=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("family", "tokenizer"), [("T5", "unigram"), ("BERT", "wordpiece")])
def test_other_kinds_of_model_from_the_model_and_from_a_cache(family, tokenizer):
    model, tokenizer = other_kinds.shared(family), getattr(tiny_tokenizers, tokenizer)()
    cache = es.record(model, ["cat", "the cat"], tokenizer=tokenizer)
    expected = es.logit_lens(es.activations(cache, "resid.post", prompt=1), cache, top_k=2).probability
    run = LensInput(config("resid.post", ("layer", "position")), "the cat")
    for lens in (Lens(model, tokenizer=tokenizer), Lens(cache)):
        assert_close(lens.apply(run, return_collector=True, verbose=False).dataset.probability, expected)


def test_in_a_hybrid_the_rows_are_of_the_layers_that_have_the_site():
    assert set(apply(config(), model=built("LFM2")).dataset.layer.values) == {1}
