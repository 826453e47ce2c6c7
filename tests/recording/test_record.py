import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
import xarray as xr
from transformer_lens.model_bridge import TransformerBridge

import entoscope as es
from tests import tiny
from tests.oracle import Oracle, assert_close, ids_of


def stream(model, prompts="the cat", **options):
    return es.activations(es.record(model, prompts, **options), "resid.post")


@pytest.fixture
def bridge(folder):
    return TransformerBridge.boot_transformers(str(folder), device="cpu")


def test_a_folder_a_module_and_a_bridge_give_one_answer(folder, bridge):
    expected = stream(tiny.shared(), tokenizer=tiny.tokenizer())
    for model in (folder, str(folder), bridge):
        xr.testing.assert_allclose(stream(model), expected, atol=1e-5)


def test_every_form_of_prompts_gives_the_same_tokens(folder):
    ids = [0, *tiny.tokenizer().encode("the cat")]
    forms = [
        "the cat",
        "<s>the cat",
        ["the cat"],
        iter(["the cat"]),
        np.array(["the cat"]),
        io.StringIO("the cat\n\n"),
        ids,
        [ids],
        np.array(ids),
    ]
    forms += [torch.tensor([ids]), [torch.tensor(ids)], {"input_ids": [[1, *ids]], "attention_mask": [[0, 1, 1, 1]]}]
    assert [ids_of(es.record(folder, form)) for form in forms] == [ids] * len(forms)
    assert ids_of(es.record(folder, "the cat", prepend_bos=False)) == ids[1:]
    assert ids_of(es.record(folder, [5, 6], prepend_bos=True)) == [5, 6]
    assert ids_of(es.record(folder, [7] * 64 + [8], truncate=True)) == [7] * 64


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_a_prompt_does_not_depend_on_its_batch(batch_size):
    prompts, model = tiny.prompts(9, 1, 64, 30, 9, 2, 61), tiny.shared("Llama")
    together = stream(model, prompts, batch_size=batch_size)
    for i, prompt in enumerate(prompts):
        assert_close(together[i, :, : len(prompt)], Oracle(model).sites(prompt)["resid.post"])
        assert together[i, :, len(prompt) :].isnull().all()


def test_long_context_rotary_does_not_leak_between_prompts():
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
    model_type, settings = tiny.FAMILIES["Phi-3"]
    model = tiny.build(model_type, settings | {"original_max_position_embeddings": 16, "rope_parameters": rotary})
    prompts = tiny.prompts(16, 17)
    assert_close(stream(model, prompts)[0, :, :16], Oracle(model).sites(prompts[0])["resid.post"])


def test_only_what_was_asked_for_is_kept():
    cache = es.record(tiny.shared(), tiny.prompts(9, 4), "mlp.out", layer=-1, position=[0, -1])
    assert cache["activations/mlp.out/activation"].shape == (1, 4, tiny.WIDTH)
    assert list(cache["activations"].children) == ["mlp.out"] and "weights" not in cache.children
    whole = es.record(tiny.shared(), tiny.prompts(9, 4), "mlp.out")
    expected = es.activations(whole, "mlp.out", layer=[2], position=[0, -1])
    xr.testing.assert_allclose(es.activations(cache, "mlp.out"), expected)
    with pytest.raises(ValueError, match="Position 2 was not recorded.*0, -1"):
        es.activations(cache, "mlp.out", position=2)
    with pytest.raises(ValueError, match="no layer 0: it has layer 2"):
        es.activations(cache, "mlp.out", layer=0)


def test_a_position_for_each_prompt_can_be_recorded():
    position = xr.DataArray([7, -2], dims="prompt")
    expected = es.activations(es.record(tiny.shared(), tiny.prompts(9, 4)), "resid.post", position=position)
    xr.testing.assert_allclose(stream(tiny.shared(), tiny.prompts(9, 4), position=position), expected)


def test_the_callers_model_and_tokenizer_are_left_as_they_were():
    model, tokenizer = tiny.fresh().train(), copy.deepcopy(tiny.tokenizer())

    def state():
        modules = [(name, type(m), m.training, len(m._forward_hooks)) for name, m in model.named_modules()]
        weights = {name: (p.tolist(), p.requires_grad) for name, p in model.named_parameters()}
        return modules, weights, model.config.to_dict(), tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token

    before = state()
    result = stream(model, tokenizer=tokenizer)
    assert state() == before
    assert_close(result, stream(tiny.shared(), tokenizer=tokenizer))  # so no dropout


def test_a_bridge_keeps_its_mode_and_its_hooks_and_they_take_effect(bridge):
    plain = stream(bridge)

    def steer(value, hook):
        value[:, 2] += 1

    bridge.train()
    bridge.add_hook("blocks.0.hook_resid_post", steer)
    steered = stream(bridge, sites=["resid.post", "mlp.out"])
    assert_close((steered - plain)[0, 0, :, 0], [0, 0, 1])
    assert bridge.training and bridge.original_model.training
    assert sum(len(point.fwd_hooks) for point in set(bridge.hook_dict.values())) == 1


@pytest.mark.parametrize("name", ["lm_head.weight", "transformer.h.1.attn.c_attn.weight"])
def test_editing_a_model_changes_new_caches_and_not_old_ones(name):
    model, ids = tiny.fresh(), tiny.prompts(5)[0]

    def read(cache):
        return es.logit_lens(es.activations(cache, "resid.post", layer=-1, prompt=0), cache).logit

    old = es.record(model, ids)
    assert np.shares_memory(old["readout/unembedding"].values, es.record(model, [3])["readout/unembedding"].values)
    before = read(old)
    model.get_parameter(name).data.mul_(1.5)
    assert_close(read(es.record(model, ids)), model(torch.tensor([ids])).logits[0].topk(5).values)
    xr.testing.assert_identical(read(old), before)


def test_an_edit_to_a_bridges_unembedding_bias_is_seen(bridge):
    old = es.record(bridge, [3])
    bridge.b_U[7] = 100
    new = es.record(bridge, [3])
    assert (es.logit_lens(es.activations(new, "resid.post"), new).token.sel(top=0) == 7).all()
    assert old.attrs["fingerprint"] != new.attrs["fingerprint"]


def test_recording_does_not_keep_a_model_alive(folder):
    for model in (tiny.fresh, lambda: TransformerBridge.boot_transformers(str(folder), device="cpu")):
        model = model()
        es.record(model, [3, 4])
        watcher = weakref.ref(model)
        del model
        gc.collect()
        assert watcher() is None


def test_progress_shows_on_request(capsys):
    es.record(tiny.shared(), [3, 4], progress=True)
    assert "Recording" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "empty"),
        (["a", ""], {"prepend_bos": False}, "Prompt 1 has no tokens"),
        (["a", "b" * 70], {}, "Prompt 1 has 71 tokens.*64"),
        (["a", None], {}, "None is not a prompt"),
        ([[1.5, 2]], {}, "not a prompt"),
        ([[3, 300]], {}, "token id 300"),
        ("\ud800", {}, "not valid Unicode"),
        (7, {}, "type int cannot be read as prompts"),
        ("a", {"sites": ["resid"]}, "Unknown site 'resid'.*resid.post"),
        ("a", {"sites": []}, "sites is empty"),
        ("a", {"layer": 3}, "layer 3 is out of range.*0 to 2"),
        ("a", {"position": 2}, "Position 2 is out of range.*2 tokens"),
        ("a", {"dtype": "int8"}, "int8"),
        ("a", {"batch_size": 0}, "batch_size=0"),
        (None, {"sites": "resid.post"}, "names no weight"),
    ],
)
def test_bad_input_is_named(folder, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        es.record(folder, prompts, **options)


def test_unusable_models_are_named(tmp_path):
    for model, message in [
        ("./no/such/model", "'./no/such/model' could not be loaded"),
        (tmp_path, "could not be loaded"),
        (torch.nn.Linear(2, 2), "Linear is not a model"),
        (tiny.shared().transformer, "no language-model head"),
        (tiny.fresh(), "No tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.record(model, "a")


def test_values_in_sites_are_not_ignored():
    with pytest.raises(ValueError, match="mlp.post.*9"):
        es.record(tiny.shared(), [1, 2], {"mlp.post": [9]})
