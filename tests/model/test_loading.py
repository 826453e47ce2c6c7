import gc
import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import xarray as xr
from huggingface_hub import constants

import entoscope as es
from entoscope.cli import main
from entoscope.model import forms, loading
from tests import hub, tiny
from tests.oracle import Oracle, assert_close, assert_reads_as

IDS = tiny.prompts(7)[0]
COMMITS = {"main": "a" * 40, "step1": "b" * 40}


def last_layer(model):
    cache = es.record(model, IDS)
    return es.logit_lens(es.activations(cache, "resid.post", layer=-1, prompt=0), cache)


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """The hub's cache, offline, with two revisions of `someone/tiny`, and published translators for it."""
    root = tmp_path / "hub"
    for seed, (branch, commit) in enumerate(COMMITS.items()):
        for part in (tiny.shared("GPT-NeoX", seed), tiny.tokenizer()):
            part.save_pretrained(root / "models--someone--tiny/snapshots" / commit)
        (root / "models--someone--tiny/refs").mkdir(exist_ok=True)
        (root / "models--someone--tiny/refs" / branch).write_text(commit)
    space = root / "spaces--AlignmentResearch--tuned-lens"
    hub.write_translators(space / "snapshots/c/lens/someone/tiny", tiny.WIDTH, tiny.LAYERS, "someone/tiny")
    (space / "refs").mkdir()
    (space / "refs/main").write_text("c")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return root


def test_a_loaded_model_goes_wherever_a_model_does_and_is_never_hashed_again(folder, monkeypatch):
    model = es.load(folder)
    for name in ("state_of", "identify"):
        monkeypatch.setattr(forms, name, None)
    assert_reads_as(last_layer(model), tiny.shared()(torch.tensor([IDS])).logits[0])
    config = es.LensConfig(method="logit_lens", source=es.ModelLocatorConfig("resid.post", ["layer", "position"]))
    assert len(es.Lens(model).apply(es.LensInput(config, "the cat"), return_collector=True).result) == 9
    assert es.evaluate_lenses(model, [IDS]).kl.shape == (1, tiny.LAYERS)
    assert es.tokenize(model, "the cat").equals(es.tokenize(folder, "the cat"))


@pytest.mark.parametrize("dtype", ["float32", "auto", torch.float16])
def test_caches_refer_to_its_weights_which_read_as_float32(dtype, tmp_path):
    tiny.fresh("Llama").bfloat16().save_pretrained(tmp_path / "model")
    model = es.load(tmp_path / "model", dtype=dtype)
    oracle = Oracle(tiny.fresh("Llama").bfloat16().to(model.dtype).float())
    cache = es.record(model, IDS, ["embed", "attn.z", "attn.v", "mlp.post", "resid.post"])
    assert cache.attrs["model_dtype"] == {"auto": "bfloat16", torch.float16: "float16"}.get(dtype, dtype)
    es.save_cache(cache, tmp_path / "store")
    stored = es.open_cache(tmp_path / "store")
    w = es.weights(cache, "mlp.post")
    assert w.dtype == np.float32
    assert_close(w, [oracle.weights(layer)["mlp.post"] for layer in range(tiny.LAYERS)], 0)
    assert_close(w.isel(layer=[2, 0], neuron=[5, 1]), w.values[[2, 0]][:, [5, 1]], 0)
    assert_reads_as(es.parameter_lens(w, cache), torch.tensor(w.values) @ oracle.unembedding.T)
    for read in [
        lambda c: es.logit_lens(es.activations(c, "attn.z"), c, targets=[4, 9], measures="kl"),
        lambda c: es.search(es.weights(c, "mlp.post"), c, 7, projection="embedding"),
        lambda c: es.attribute(c, 5, 6),
        lambda c: es.token_pairs(c, "ov", layer=1, head=1),
        lambda c: es.unembed(es.activations(c, "resid.post"), c, tokens=[9, 3]).compute(),
        lambda c: es.embed(c, [3, -1]),
    ]:
        xr.testing.assert_allclose(read(cache), read(stored), atol=1e-5)
    if dtype == "float32":
        first, second = (es.weights(each, "mlp.post", layer=1).values for each in (cache, es.record(model)))
        assert np.shares_memory(first, second) and not first.flags.writeable


def test_dropping_a_model_and_its_caches_frees_its_weights_at_once(folder):
    gc.disable()
    try:
        model = es.load(folder)
        cache = es.record(model, IDS, "mlp.post")
        unused = weakref.ref(model.weights(es.SITES["attn.z"], [0])[0].untyped_storage())
        expected = es.weights(cache, "mlp.post").values.copy()
        del model
        assert unused() is None
        assert_close(es.weights(cache, "mlp.post"), expected, 0)
    finally:
        gc.enable()


def test_writing_over_its_files_does_not_change_a_loaded_model(tmp_path):
    for seed in (0, 1):
        tiny.shared("Llama", seed).save_pretrained(tmp_path / str(seed))
    model = es.load(tmp_path / "0")
    last_layer(tmp_path / "0")
    shutil.copyfile(tmp_path / "1/model.safetensors", tmp_path / "0/model.safetensors")
    for form, seed in ((model, 0), (tmp_path / "0", 1)):
        assert_reads_as(last_layer(form), tiny.shared("Llama", seed)(torch.tensor([IDS])).logits[0])


def test_a_lora_folder_loads_merged_with_its_bases_tokenizer(folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted = tiny.with_lora(base, ["c_attn", "c_fc"], fan_in_fan_out=True)
    adapted.save_pretrained(tmp_path)
    assert_reads_as(last_layer(es.load(tmp_path)), adapted(torch.tensor([IDS])).logits[0])
    assert es.activations(es.record(tmp_path, "the", "attn.q"), "attn.q").input_str_token[0, 1] == "the"
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": ["c_attn", "c_proj"]}))
    with pytest.raises(ValueError, match="missing adapter keys"):
        es.load(tmp_path)


def test_a_model_that_will_not_fit_is_refused_before_it_is_read(folder, tmp_path, monkeypatch, capsys):
    shutil.copy(folder / "config.json", tmp_path)
    count = tiny.shared().num_parameters()
    monkeypatch.setattr(loading, "free_memory", lambda device: 3 * count)
    with pytest.raises(MemoryError, match="in float32.*dtype='bfloat16'"):
        es.load(tmp_path)
    assert main(["lens", "a", "--model", str(tmp_path)]) == 1 and "--model-dtype bfloat16" in capsys.readouterr().err
    monkeypatch.setattr(loading, "free_memory", lambda device: count)
    with pytest.raises(MemoryError, match="smaller model"):
        es.load(tmp_path, dtype="float16")


def test_bad_arguments_are_named(folder, branches):
    for name, options, message in [
        (folder, {"dtype": "int8"}, "'int8'.*bfloat16"),
        (folder, {"revision": "step1"}, "a folder, which has no revisions"),
        (folder, {"tokenizer": 3}, "not a `transformers` tokenizer"),
        ("someone/tiny", {"revision": "step2"}, "at revision 'step2'"),
        (tiny.shared(), {}, "not a GPT2LMHeadModel"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.load(name, **options)


def test_a_revision_is_loaded_kept_shown_and_repeated(branches, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    early = es.load("someone/tiny", revision="step1")
    assert_reads_as(last_layer(early), tiny.shared("GPT-NeoX", 1)(torch.tensor([IDS])).logits[0])
    Path("p.txt").write_text("the cat")
    options = ["--model", "someone/tiny", "--revision", "step1", "--model-dtype", "bfloat16"]
    assert main(["record", "p.txt", "s", *options]) == main(["info", "s"]) == 0
    assert all(text in capsys.readouterr().out for text in [f"bfloat16)\nrevision    step1 ({COMMITS['step1']})"])
    Path("c.yaml").write_text("a: {prompt: the, method: logit_lens, source: {activation: embed, location: position}}")
    assert main(["run", "c.yaml", *options]) == main(["run", "runs/a/config.json", "--out", "again"]) == 0
    assert Path("runs/a/result.csv").read_text() == Path("again/a/result.csv").read_text()
    assert main(["lens", "--cache", "s", "--revision", "step1"]) == 1


def test_another_checkpoints_translators_are_refused_unless_named(branches):
    def plain(revision):
        return transformers.AutoModelForCausalLM.from_pretrained("someone/tiny", revision=revision)

    for model in ("someone/tiny", es.load("someone/tiny", revision="main"), plain("main"), plain("main").bfloat16()):
        assert es.load_translators(None, es.record(model, IDS)).sizes["state"] == tiny.LAYERS
    adapted = tiny.with_lora(plain("main"), ["query_key_value"])
    for model in (es.load("someone/tiny", revision="step1"), plain("step1"), adapted):
        cache = es.record(model, IDS)
        with pytest.raises(ValueError, match="one checkpoint of it.*translators='someone/tiny'"):
            es.load_translators(None, cache)
        assert es.load_translators("someone/tiny", cache).sizes["state"] == tiny.LAYERS


def rewrite(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_files_that_do_not_belong_together_are_refused_with_the_cause(folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    adapted = tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained(base), ["c_attn", "c_fc"])
    adapted.save_pretrained(tmp_path / "lora")
    rewrite(tmp_path / "lora/adapter_config.json", target_modules=["c_attn"])
    with pytest.raises(ValueError, match="unexpected adapter keys"):
        es.load(tmp_path / "lora")
    rewrite(base / "config.json", n_inner=8)
    with pytest.raises(ValueError, match=r"adapter_config.json of .*lora.* in the shape \(40,\).*asks for \(8,\)"):
        es.load(tmp_path / "lora")
    with pytest.raises(ValueError, match="it is a file"):
        es.load(base / "config.json")
