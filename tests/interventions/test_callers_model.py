"""Models that need whole passes, and the caller's model after a pass that was cut short."""

import numpy as np
import pytest
import torch

import entoscope as es
from entoscope.interventions.editor import Editor
from entoscope.model.forms import as_model
from entoscope.model.resuming import can_resume
from tests import tiny
from tests.edit_oracle import EditOracle, added, replaced
from tests.oracle import assert_close

PROMPTS, ALL = tiny.prompts(4, 7), slice(None)
VECTOR = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))


def test_a_state_space_model_gets_whole_passes():
    model = tiny.build("mamba", {"hidden_size": tiny.WIDTH, "num_hidden_layers": tiny.LAYERS})
    assert not can_resume(as_model(model), 7)
    x = es.place(VECTOR, "resid.post", position=-2)
    result = es.patch(model, PROMPTS, add=x, over="layer", target=7)
    tokens = es.generate(model, PROMPTS, 2, add=x, over="layer").token
    for prompt, layer in np.ndindex(result.patched.shape):
        ids, new = PROMPTS[prompt], tokens.values[prompt, layer].tolist()
        change = added((0, len(ids) - 2), VECTOR)
        with model.backbone.layers[layer].register_forward_hook(lambda *call, change=change: change(call[-1])):
            logits = model(torch.tensor([ids + new[:1]])).logits[0, -2:]
        assert_close(result.patched[prompt, layer], logits[0].log_softmax(0)[7])
        assert new == logits.argmax(1).tolist()


def mixing(x, hook=None):
    """Wrong on padding, on another row, and on part of a prompt."""
    return x + x.mean((0, 1))


@pytest.mark.parametrize("as_bridge", [False, True])
def test_a_model_with_hooks_gets_whole_passes(as_bridge):
    oracle, model = EditOracle(tiny.shared("Llama")), tiny.fresh("Llama")
    if as_bridge:
        (model := tiny.bridged(model)).add_hook("blocks.1.hook_resid_post", mixing)
    else:
        model.model.layers[1].register_forward_hook(lambda module, args, output: mixing(output))
    assert not can_resume(as_model(model), 7)
    arrays = {"add": es.place(VECTOR, "resid.mid", position=1), "replace": es.place(0.3, "attn.pattern", head=0)}
    result = es.patch(model, PROMPTS, **arrays, over="layer", target=7)
    tokens = es.generate(model, PROMPTS, 2, **arrays, over="layer").token
    for prompt, layer in np.ndindex(result.patched.shape):
        edits = [("resid.mid", layer, added(1, VECTOR)), ("attn.pattern", layer, replaced(0, 0.3))]
        edits.append(("resid.post", 1, lambda x: x + x.mean(0)))
        assert_close(result.patched[prompt, layer], oracle.run(PROMPTS[prompt], edits).logits[-1].log_softmax(0)[7])
        assert tokens[prompt, layer].values.tolist() == oracle.greedy(PROMPTS[prompt], 2, edits)


def test_across_a_rotary_switch_each_length_keeps_its_own_frequencies():
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
    settings = tiny.FAMILIES["Phi-3"][1] | {"original_max_position_embeddings": 16, "rope_parameters": rotary}
    oracle, prompts = EditOracle(tiny.build("phi3", settings)), tiny.prompts(15, 5, 18)
    x, edits = es.place(VECTOR, "resid.pre", position=2), [("resid.pre", 1, added(2, VECTOR))]
    result = es.patch(oracle.model, prompts, add=x, over="layer", target=7, measure_at=4).sel(layer=1)
    assert_close(result.patched, [oracle.run(ids, edits).logits[4].log_softmax(0)[7] for ids in prompts])
    tokens = es.generate(oracle.model, prompts, 4, add=x, over="layer").token.sel(layer=1)
    assert tokens.values.tolist() == [oracle.greedy(ids, 4, edits) for ids in prompts]


def state_of(model):
    inner = getattr(model, "original_model", model)
    modules = [*model.modules(), *inner.modules(), *getattr(model, "hook_dict", {}).values()]
    hooks = [[*m._forward_hooks, *m._forward_pre_hooks, *getattr(m, "fwd_hooks", ())] for m in modules]
    return hooks, [(m.training, vars(m).get("forward")) for m in modules], torch.is_grad_enabled()


@pytest.mark.parametrize("as_bridge", [False, True])
def test_the_callers_model_is_as_it_was_after_a_pass_is_cut_short(as_bridge, monkeypatch):
    model = (tiny.bridged(tiny.fresh("GPT-J")) if as_bridge else tiny.fresh("GPT-J")).eval()
    logits, before = model(torch.tensor(PROMPTS[1:]))[0], state_of(model.train())
    x = es.place(0.5, "attn.pattern", layer=[1, 2], position=-1)
    calls = [
        lambda: es.patch(model, PROMPTS, replace=x, over="layer", target=7).effect,
        lambda: es.generate(model, PROMPTS, 2, replace=x, over="layer").token,
        lambda: es.activations(es.record(model, PROMPTS, replace=x), "resid.post"),
    ]
    for call in calls:
        expected = call()
        for error in (RuntimeError, KeyboardInterrupt):

            def fail(*_, error=error):
                raise error("in mid-pass")

            with monkeypatch.context() as patch, pytest.raises(error, match="in mid-pass"):
                patch.setattr(Editor, "write", fail)
                call()
            assert state_of(model) == before
        assert_close(call(), expected, 0)
    assert torch.equal(model.eval()(torch.tensor(PROMPTS[1:]))[0], logits)
