"""A cache keeps its edits, and stands for its prompts with them."""

import numpy as np
import pytest
import torch
import transformers
import xarray as xr
from tokenizers import Tokenizer, models

import entoscope as es
from entoscope import place
from entoscope.cli import main
from tests import tiny
from tests.conftest import TEXTS
from tests.interventions.test_labels import (
    HEADS,
    LAYERS,
    OWN,
    PATTERN,
    PROMPTS,
    RESID,
    VECTOR,
    Z,
    along,
    close,
    patch,
    read,
    record,
)
from tests.store import recordings

STEER = place(VECTOR, RESID, layer=1)


def edits():
    """One of each shape."""
    return {
        "replace": [read(layer=0, position=[0, 1]), place(0, Z, layer=LAYERS, head=HEADS)],
        "remove": place(xr.DataArray(np.stack([VECTOR, VECTOR[::-1]]), dims=["rank", "neuron"]), "mlp.out"),
        "add": [place(2, "embed", position=OWN, neuron=[4, 2]), place(0.5, PATTERN, layer=1, key_position=-2), STEER],
    }


@pytest.mark.parametrize("way", ["memory", "saved", "streamed", "dask"])
def test_a_cache_stands_for_its_prompts_and_edits(way, tmp_path):
    cache = es.record(
        tiny.shared(), PROMPTS, layer=0, position=-1, store=tmp_path if way == "streamed" else None, **edits()
    )
    if way in ("saved", "dask"):
        es.save_cache(cache, tmp_path)
        cache = es.open_cache(tmp_path, chunks={} if way == "dask" else None)
    xr.testing.assert_identical(record(cache), record(**edits()))
    close(patch(cache, add=STEER).baseline, patch(**edits()).patched)
    xr.testing.assert_equal(es.generate(tiny.shared(), cache, 3), es.generate(tiny.shared(), PROMPTS, 3, **edits()))


def test_later_changes_to_the_array_do_not_reach_the_cache():
    source = read(layer=1, position=0).copy()
    edit = place(source, RESID, layer=1, position=OWN.copy())
    cache = es.record(tiny.shared(), PROMPTS, replace=edit)
    source.values[:] = 0  # a placed array is a read-only view of it
    assert not edit.values.any()
    edit["position"].values[:] = 0
    np.testing.assert_array_equal(record(cache), es.activations(cache, RESID))


def test_a_cache_outlives_the_store_that_its_edit_came_from(tmp_path):
    x = es.activations(es.record(tiny.shared(), PROMPTS, store=tmp_path, add=STEER), RESID, layer=1)
    expected = record(add=STEER)
    caches = [es.record(tiny.shared(), PROMPTS, replace=x, store=store, overwrite=True) for store in (None, tmp_path)]
    for cache in caches:
        close(record(cache), expected)


def test_kept_edits_come_before_the_calls(tmp_path):
    first = es.record(tiny.shared(), PROMPTS, add=STEER)
    second = es.record(tiny.shared(), first, replace=place(3, RESID, layer=1, neuron=[0, 1]), store=tmp_path)
    third = es.record(tiny.shared(), second, remove=place(1, RESID, layer=1, neuron=1))
    clean = record().sel(layer=1)
    expected = (clean + along("neuron", VECTOR)).where(clean.neuron > 1, 3 * (clean.neuron == 0)).where(clean.notnull())
    close(record(third).sel(layer=1), expected)
    assert [each.split()[0] for each in third.attrs["edits"]] == ["add", "replace", "remove"]


def test_a_generated_cache_stands_for_its_prompts_as_they_were_given():
    edit = place(VECTOR, RESID, layer=0, position=-1)
    close(record(es.record(tiny.shared(), PROMPTS, add=edit, generate=3)), record(add=edit))
    xr.testing.assert_identical(
        record(es.record(tiny.shared(), PROMPTS, add=STEER), generate=3), record(add=STEER, generate=3)
    )


OTHERS = [
    {},
    {"add": STEER * 1.0001},
    {"add": place(VECTOR, RESID, layer=2)},
    {"add": place(VECTOR, RESID, layer=1, position=-1)},
    {"add": place(VECTOR, "mlp.out", layer=1)},
    {"add": [STEER, STEER]},
    {"remove": STEER},
]


def test_each_edit_is_another_run():
    runs = [record(**each).run.item() for each in ({"add": STEER}, *OTHERS)]
    assert len(set(runs)) == len(runs) and record(add=STEER.copy()).run == runs[0]


def test_only_the_same_edited_recording_resumes_and_reopens(tmp_path, monkeypatch):
    prompts = recordings.PROMPTS[:12]

    def make(**options):
        return es.record(tiny.shared(), prompts, store=tmp_path, **options)

    def others_are_refused():
        for other in OTHERS:
            with pytest.raises(FileExistsError, match="different edits"):
                make(**other)

    recordings.shrink(monkeypatch)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        recordings.interrupt(patched, after=2)
        make(add=STEER)
    others_are_refused()
    cache = make(add=STEER)
    close(es.activations(cache, RESID), record(prompts, add=STEER))
    assert make(add=[STEER.copy()]).attrs["store_id"] == cache.attrs["store_id"]
    others_are_refused()
    es.verify_store(tmp_path)


def test_an_edit_is_refused_by_an_unedited_store_and_a_bad_one_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match="infinite"):
        record(add=STEER * np.inf, store=tmp_path / "a")
    assert not list(tmp_path.iterdir())
    record(store=tmp_path)
    with pytest.raises(FileExistsError, match="different edits"):
        record(add=STEER, store=tmp_path)


def test_info_shows_the_edits(tmp_path, capsys):
    record(replace=place(0, Z, layer=1, head=[0, 3]), add=place(1, "embed", position=OWN), store=tmp_path)
    assert main(["info", str(tmp_path)]) == 0
    assert "replace attn.z (layer 1; head 0, 3), add embed (position by prompt)" in capsys.readouterr().out


def test_a_cache_that_cannot_be_repeated_is_refused(cache):
    hooked = tiny.fresh()
    hooked.transformer.h[0].register_forward_hook(lambda module, arguments, output: output * 2)
    other = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    edited = es.record(tiny.shared(), PROMPTS, add=STEER)
    for message, prompts, options in (
        ("under your own hooks", es.record(hooked, PROMPTS), {}),
        ("another tokenizer", cache, {"tokenizer": other}),
        ("already tokens", cache, {"prepend_bos": False}),
        ("weights alone", es.record(tiny.shared()), {}),
        ("lost the edits", edited.drop_nodes("edits"), {}),
        ("sliced", edited.isel(prompt_index=[0]), {}),
        ("sliced", edited.isel(value_0=slice(3)), {}),
    ):
        for call in (record, patch, lambda prompts, **rest: es.generate(tiny.shared(), prompts, 1, **rest)):
            with pytest.raises(ValueError, match=message):
                call(prompts, add=STEER, **options)
    close(record(cache, tokenizer=tiny.tokenizer()), record(TEXTS, tokenizer=tiny.tokenizer()))


def test_kept_edits_must_fit_the_model():
    square = tiny.shared("GPT-2, square MLP")
    for edit in (place(np.ones(tiny.NEURONS), "mlp.post"), place(1, "mlp.post", neuron=39)):
        with pytest.raises(ValueError, match="sizes are not those of"):
            es.record(square, es.record(tiny.shared(), PROMPTS, add=edit))


@pytest.mark.parametrize("family", ["GPT-2", "Gemma-2"])
@pytest.mark.parametrize("neurons", [False, True])
def test_attribution_of_an_edited_run_adds_up(family, neurons):
    def attribute(**edits):
        cache = es.record(tiny.shared(family), PROMPTS, ["embed", Z, "mlp.post", RESID], **edits)
        return es.attribute(cache, 5, 9, neurons=neurons), cache

    assert "edits" not in attribute()[0]
    close(attribute(replace=place(0, Z, layer=1, head=2), add=place(1, "embed"))[0].edits, 0)
    result, cache = attribute(add=STEER)
    parts = result.drop_vars("total")
    close(sum(parts.sum([dim for dim in parts.dims if dim != "prompt"]).values()), result.total)

    final, plain = torch.tensor(es.activations(cache, RESID, layer=-1, position=-1).values), tiny.shared(family)
    if family == "GPT-2":
        share = (VECTOR - VECTOR.mean()) * plain.transformer.ln_f.weight.numpy(force=True)
        final = final - final.mean(1, keepdim=True)
    else:
        share = VECTOR * (1 + plain.model.norm.weight.numpy(force=True))
    asked = (plain.lm_head.weight[5] - plain.lm_head.weight[9]).numpy(force=True)
    close(result.edits, share @ asked / final.square().mean(1).sqrt().numpy())
