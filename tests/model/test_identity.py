"""Whatever is changed in a model, no later recording gives the old model's answer."""

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import entoscope as es
from entoscope.recording import contents
from tests import tiny
from tests.oracle import assert_close

IDS = tiny.prompts(7)[0]


def first(model):
    return model.model.layers[0]


EDITS = {
    "a patched forward": lambda model: setattr(first(model).mlp, "forward", lambda x: x * 0),
    "the attention scale": lambda model: setattr(first(model).self_attn, "scaling", 2.0),
    "a norm's epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
    "an activation function": lambda model: setattr(first(model).mlp, "act_fn", torch.nn.ReLU()),
    "the order of blocks": lambda model: setattr(model.model, "layers", model.model.layers[::-1]),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "the config": lambda model: setattr(model.config, "logits_scaling", 9.0),
}


def logits(cache):
    return es.logit_lens(es.activations(cache, "resid.post", layer=-1), cache).logit


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_is_seen_in_memory_and_by_a_store(edit, tmp_path):
    model = tiny.fresh("Granite")
    before = logits(es.record(model, IDS, store=tmp_path / "store"))
    edit(model)
    expected = model(torch.tensor([IDS]), use_cache=False).logits.topk(5).values
    assert abs(before - expected.numpy()).max() > 1e-3
    assert_close(logits(es.record(model, IDS)), expected)
    with pytest.raises(FileExistsError, match="different model"):
        es.record(model, IDS, store=tmp_path / "store")


def test_a_patched_class_a_global_hook_and_a_switch_are_seen_by_a_store(tmp_path, monkeypatch):
    model = tiny.fresh("Granite")

    def record():
        es.record(model, IDS, store=tmp_path / "store")

    record()
    for owner, name, value in [(type(first(model).mlp), "forward", lambda _, x: x), (model.config, "is_causal", False)]:
        with monkeypatch.context() as patch, pytest.raises(FileExistsError, match="different model"):
            patch.setattr(owner, name, value, raising=False)
            record()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.raises(FileExistsError):
        record()
    record()


def test_a_bridge_of_gpt2_opens_the_store_of_its_name(tmp_path):
    models = ["distilgpt2", TransformerBridge.boot_transformers("distilgpt2", device="cpu")]
    assert len({es.record(model, "Hi", layer=0, store=tmp_path / "s").attrs["store_id"] for model in models}) == 1


def test_reordered_blocks_make_another_model():
    model = tiny.fresh("Granite")
    old = es.record(model, IDS, "mlp.post")
    EDITS["the order of blocks"](model)
    with pytest.raises(ValueError, match="another model"):
        es.logit_lens(es.activations(es.record(model, IDS, "mlp.post"), "mlp.post"), old)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_folder_an_object_and_a_bridge_make_the_same_recording(family, tmp_path):
    folder, tokenizer = tmp_path / "model", tiny.tokenizer()
    for part in (tiny.shared(family), tokenizer):
        part.save_pretrained(folder)
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
    bridge(torch.tensor([IDS]))
    models = [folder, tiny.shared(family), bridge, bridge]
    stores = [es.record(model, IDS, tokenizer=tokenizer, store=tmp_path / "store") for model in models]
    assert len({store.attrs["store_id"] for store in stores}) == 1


def test_a_store_is_still_the_same_recording_under_newer_libraries(tmp_path, monkeypatch):
    old = es.record(tiny.shared(), IDS, store=tmp_path / "store")
    newer = contents.library_versions() | {"transformers_version": "99"}
    monkeypatch.setattr(contents, "library_versions", lambda: newer)
    monkeypatch.setattr("entoscope.recording.record.settings_hash", lambda _: "under other names")
    assert es.record(tiny.shared(), IDS, store=tmp_path / "store").attrs["store_id"] == old.attrs["store_id"]


def test_a_model_built_in_inference_mode_can_be_recorded_outside_it():
    with torch.inference_mode():
        model = tiny.fresh()
    assert_close(logits(es.record(model, IDS)), model(torch.tensor([IDS])).logits.topk(5).values)
