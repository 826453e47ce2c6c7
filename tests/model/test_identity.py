"""Whatever is changed in a model, no later recording gives the old model's answer."""

import contextlib
import json
import shutil
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer_lens.model_bridge import TransformerBridge

import entoscope as es
from entoscope.model import forms, identity
from entoscope.recording import recipe
from entoscope.store import writer
from entoscope.store.location import root_checksum
from tests import tiny
from tests.oracle import assert_close
from tests.sampling import sample

IDS = tiny.prompts(7)[0]


def first(model):
    return model.model.layers[0]


def swap_keys_and_values(model):
    attention = first(model).self_attn
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj


EDITS = {
    "keys for values": swap_keys_and_values,
    "a block removed": lambda model: model.model.layers.__delitem__(1),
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


@pytest.mark.slow
def test_a_bridge_of_gpt2_opens_the_store_of_its_name(tmp_path):
    models = ["distilgpt2", TransformerBridge.boot_transformers("distilgpt2", device="cpu")]
    assert len({es.record(model, "Hi", layer=0, store=tmp_path / "s").attrs["store_id"] for model in models}) == 1


def test_reordered_blocks_make_another_model():
    model = tiny.fresh("Granite")
    old = es.record(model, IDS, "mlp.post")
    EDITS["the order of blocks"](model)
    with pytest.raises(ValueError, match="another model"):
        es.logit_lens(es.activations(es.record(model, IDS, "mlp.post"), "mlp.post"), old)


@pytest.mark.parametrize("family", sample(tiny.FAMILIES))
def test_a_folder_an_object_and_a_bridge_make_the_same_recording(family, tmp_path):
    folder, tokenizer = tmp_path / "model", tiny.tokenizer()
    for part in (tiny.shared(family), tokenizer):
        part.save_pretrained(folder)
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
    bridge(torch.tensor([IDS]))
    models = [folder, tiny.shared(family), bridge, bridge]
    stores = [es.record(model, IDS, tokenizer=tokenizer, store=tmp_path / "store") for model in models]
    assert len({store.attrs["store_id"] for store in stores}) == 1


def test_a_model_built_in_inference_mode_can_be_recorded_outside_it():
    with torch.inference_mode():
        model = tiny.fresh()
    assert_close(logits(es.record(model, IDS)), model(torch.tensor([IDS])).logits.topk(5).values)


def test_a_list_in_the_config_edited_in_place_makes_another_model(tmp_path):
    model = tiny.fresh("Gemma-2")
    old = es.record(model, IDS, store=tmp_path)
    model.config.layer_types[0] = "full_attention"
    with pytest.raises(FileExistsError, match=r"different model.*config\.layer_types"):
        es.record(model, IDS, store=tmp_path)
    new = es.record(model, IDS)
    assert_close(logits(new), model(torch.tensor([IDS])).logits.topk(5).values)
    assert all(new.attrs[name] != old.attrs[name] for name in ("fingerprint", "run"))


def half_written(model, store, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_ROWS", 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.StoreWriter, "finish", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        es.record(model, [IDS, IDS[::-1]], store=store)
    for chunk in store.glob("activations/*/activation/c/*/3"):
        shutil.rmtree(chunk)


def upgrade(monkeypatch, rename):
    """Newer libraries, under which settings may have other names."""
    newer, identify = recipe.library_versions() | {"transformers_version": "99"}, identity.identify
    monkeypatch.setattr(recipe, "library_versions", lambda: newer)

    def renamed(bridge):
        found = identify(bridge)
        return found._replace(settings={rename(name): value for name, value in found.settings.items()})

    monkeypatch.setattr(forms, "identify", renamed)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("rename", [str, str.upper], ids=["same names", "other names"])
def test_under_newer_libraries_only_the_same_model_goes_on(tmp_path, monkeypatch, finished, rename):
    prompts, changed = [IDS, IDS[::-1]], tiny.fresh("Granite")
    if finished:
        es.record(tiny.fresh("Granite"), prompts, store=tmp_path)
    else:
        half_written(tiny.fresh("Granite"), tmp_path, monkeypatch)
    upgrade(monkeypatch, rename)
    EDITS["the attention scale"](changed)
    with pytest.raises(FileExistsError, match="different model"):
        es.record(changed, prompts, store=tmp_path)
    cache = es.record(tiny.fresh("Granite"), prompts, store=tmp_path)
    assert_close(logits(cache), tiny.shared("Granite")(torch.tensor(prompts)).logits.topk(5).values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_that_inspection_cannot_see_is_found_by_running(tmp_path, monkeypatch, dtype):
    model = tiny.fresh("Llama").to(dtype)
    for _ in range(2):
        es.record(model, tiny.prompts(7, 12, 3), store=tmp_path, dtype="float16")
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.relu)
    with pytest.raises(FileExistsError, match="different model.*on prompt 1"):
        es.record(model, tiny.prompts(7, 12, 3), store=tmp_path, dtype="float16")


def test_a_store_that_kept_no_settings_is_still_its_models_and_no_others(tmp_path):
    old = es.record(tiny.shared("Granite"), IDS, store=tmp_path)
    root = json.loads((tmp_path / "zarr.json").read_text())
    for key in ("settings", "libraries", "end tokens"):  # as format 1 was written
        del root["attributes"]["store_recipe"][key]
    root["attributes"]["fingerprint"] = root["attributes"]["store_recipe"]["model"]
    root["attributes"]["store_checksum"] = root_checksum(root)
    (tmp_path / "zarr.json").write_text(json.dumps(root))
    again = es.record(tiny.shared("Granite"), IDS, store=tmp_path)
    assert again.attrs["store_id"] == old.attrs["store_id"]
    assert_close(
        es.logit_lens(es.activations(again, "resid.post", layer=-1), es.record(tiny.shared("Granite"))).logit,
        logits(old),
    )
    swapped = tiny.fresh("Granite")
    swap_keys_and_values(swapped)
    with pytest.raises(FileExistsError, match="different model"):
        es.record(swapped, IDS, store=tmp_path)


def test_gpt2_has_the_hash_of_weights_that_format_1_stored():
    assert es.record("gpt2", [1], layer=0).attrs["fingerprint"].startswith("0f4b963991a78662-")


def scalars(model):
    holders = [model.config, *model.modules()]
    return [(x, k) for x in holders for k, v in sorted(vars(x).items()) if type(v) in (float, bool) and k != "training"]


def change(model, kind, a, b):
    """One of many changes, chosen by two numbers. It goes round torch's own bookkeeping where it can."""
    parameters, modules = list(model.parameters()), list(model.modules())
    blocks = next(module for module in modules if isinstance(module, torch.nn.ModuleList))
    p, module = parameters[a % len(parameters)], modules[a % len(modules)]
    if kind == "value":
        p.data.view(-1)[b % p.numel()] += 1
    elif kind == "swap":
        alike = [other for other in parameters if other.shape == p.shape]
        other = alike[b % len(alike)]
        p.data, other.data = other.data, p.data
    elif kind == "setting":
        holder, name = scalars(model)[a % len(scalars(model))]
        vars(holder)[name] = not vars(holder)[name] if isinstance(vars(holder)[name], bool) else vars(holder)[name] * 3
    elif kind == "buffer":
        for buffer in list(model.buffers())[:1]:
            buffer.data.mul_(1.5)
    elif kind == "block":
        blocks[a % len(blocks)] = blocks[b % len(blocks)]
    elif kind == "hook":
        module.register_forward_hook(lambda m, args, out: out * 0.5 if isinstance(out, torch.Tensor) else None)
    elif kind == "forward":
        forward = module.forward
        module.forward = lambda *args, **kw: out * 2 if isinstance(out := forward(*args, **kw), torch.Tensor) else out
    elif layer_types := getattr(model.config, "layer_types", None):
        layer_types[a % len(layer_types)] = layer_types[b % len(layer_types)]


KINDS = st.sampled_from(["value", "swap", "setting", "buffer", "block", "hook", "forward", "layer types"])


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["GPT-2", "GPT-NeoX", "Gemma-2", "Granite"]),
    st.lists(st.tuples(KINDS, st.integers(0, 999), st.integers(0, 999)), min_size=1, max_size=2),
)
@torch.no_grad()
def test_any_change_gives_the_changed_models_answer_or_an_error(family, changes):
    model, prompts = tiny.fresh(family), tiny.prompts(9, 4)
    with tempfile.TemporaryDirectory() as store:
        es.record(model, prompts, layer=0, store=store)
        for each in changes:
            change(model, *each)
        try:
            expected = [model(torch.tensor([ids]), use_cache=False)[0][0].topk(5).values for ids in prompts]
        except Exception:  # the change broke the model itself
            return
        for options in ({"store": store, "layer": 0}, {}):
            with contextlib.suppress(ValueError, FileExistsError):
                cache = es.record(model, prompts, **options)
                result = es.readout(cache["states/final"].values, cache)
                assert_close(result.logit, torch.cat(expected), 1e-3)
