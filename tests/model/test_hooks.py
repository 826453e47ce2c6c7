"""The caller's hooks get each prompt alone and whole, and their model is left as it was."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.models.llama import modeling_llama

import entoscope as es
from entoscope.cli import main
from entoscope.model.forms import as_model
from entoscope.model.taps import Batch, Tap
from tests import tiny
from tests.oracle import Oracle, assert_close, assert_reads_as, ids_of

PROMPTS = tiny.prompts(4, 11, 8)
VECTOR = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0)) * 3


def steer(x, hook=None):
    x[:, -1] += VECTOR
    x[:, 3] *= 0.5  # which no probe of three tokens could take
    return x


def on_bridge(model):
    bridge = tiny.bridged(model)
    bridge.add_hook("blocks.1.hook_resid_post", steer)
    return bridge


def on_module(model):
    block = model.model.layers[1]
    block.register_forward_hook(lambda module, args, output: steer(output) if module is block else None)
    return model


def on_forward(model):
    forward = model.model.layers[1].forward
    model.model.layers[1].forward = lambda *args, **kwargs: steer(forward(*args, **kwargs))
    return model.train()


every_way = pytest.mark.parametrize("hook", [on_bridge, on_module, on_forward])


def steered_logits(ids):
    return on_module(tiny.fresh("Llama"))(torch.tensor([ids])).logits[0]


def last_layer(cache, prompt, position):
    return es.logit_lens(es.activations(cache, "resid.post", layer=-1, prompt=prompt, position=position), cache)


@every_way
def test_a_hook_meets_each_prompt_as_when_it_is_alone(hook):
    cache = es.record(hook(tiny.fresh("Llama")), PROMPTS)
    for i, ids in enumerate(PROMPTS):
        assert_reads_as(last_layer(cache, i, range(len(ids))), steered_logits(ids))


@every_way
def test_under_hooks_the_recorded_activations_are_those_that_chose_the_tokens(hook, tmp_path):
    cache = es.record(hook(tiny.fresh("Llama")), PROMPTS, "resid.post", generate=4, store=tmp_path)
    for i, prompt in enumerate(PROMPTS):
        ids = ids_of(cache, i)
        expected = torch.stack([steered_logits(ids[:n])[-1] for n in range(len(prompt), len(ids) + 1)])
        assert_reads_as(last_layer(cache, i, range(len(prompt) - 1, len(ids))), expected)
        assert ids[len(prompt) :] == expected.argmax(1)[:-1].tolist() and len(ids) == len(prompt) + 4


def test_a_random_hooks_tokens_and_patterns_come_from_the_same_passes():
    bridge = tiny.bridged(tiny.fresh("Llama"))
    bridge.add_hook("hook_embed", lambda x, hook: x + torch.randn_like(x))
    cache = es.record(bridge, PROMPTS[0], ["resid.post", "attn.pattern"], generate=6)
    assert last_layer(cache, 0, range(3, 9)).token[:, 0].values.tolist() == ids_of(cache)[4:]
    assert_close(es.activations(cache, "attn.pattern").sum("key_position"), 1)


def test_a_hooked_run_is_told_from_a_clean_one(tmp_path, capsys):
    bridge = tiny.bridged(tiny.fresh("Llama"))
    clean = es.record(bridge, PROMPTS)
    with bridge.hooks([("blocks.1.hook_resid_post", steer)]):
        hooked = es.record(bridge, PROMPTS, store=tmp_path)
    with pytest.raises(ValueError, match="not this cache's own"):
        es.logit_lens(es.activations(hooked, "resid.post"), clean, measures="kl")
    assert es.record(bridge, PROMPTS).attrs["run"] == clean.attrs["run"]
    assert main(["info", str(tmp_path)]) == 0 and "hooks       'blocks.1.hook_out'" in capsys.readouterr().out


def test_a_hook_that_our_pass_would_miss_is_refused_unless_it_changes_nothing():
    def only_long(module, args, output):
        return (output[0] * 2, *output[1:]) if output[0].shape[1] == 11 else None

    model = tiny.fresh("Llama")
    model.model.layers[0].self_attn.register_forward_hook(only_long)
    assert_reads_as(last_layer(es.record(model, PROMPTS[0]), 0, None), model(torch.tensor(PROMPTS[:1])).logits[0])
    with pytest.raises(ValueError, match="Your code at model.layers.0.self_attn"):
        es.record(model, PROMPTS)
    bridge = tiny.bridged(tiny.fresh("Llama"))
    bridge.add_hook("ln_final.hook_out", steer)
    with pytest.raises(ValueError, match="Your code at ln_final.hook_out"):
        es.record(bridge, PROMPTS)


def test_a_patched_library_is_followed_or_refused(monkeypatch):
    model, forward = tiny.fresh("Llama"), modeling_llama.LlamaMLP.forward
    es.record(model, PROMPTS)
    with monkeypatch.context() as patch:
        patch.setattr(
            modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, x) + x[:, -1:] * (x.shape[1] > 6)
        )
        assert_reads_as(last_layer(es.record(model, PROMPTS), 2, range(8)), model(torch.tensor(PROMPTS[2:])).logits[0])
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda module, q, *a, **k: (q.transpose(1, 2), None))
    with pytest.raises(ValueError, match="differs from the model's own"):
        es.record(model, PROMPTS)


def test_threads_leave_a_hooked_bridge_as_it_was():
    expected, interval = steered_logits(PROMPTS[1]), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(5):
            bridge, start = on_bridge(tiny.fresh("Llama")).train(), threading.Barrier(2)

            def first_record(_, bridge=bridge, start=start):
                start.wait()
                return es.record(bridge, PROMPTS[1])

            with ThreadPoolExecutor(2) as pool:
                for cache in pool.map(first_record, range(2)):
                    assert_reads_as(last_layer(cache, 0, None), expected)
            assert bridge.training and not any(
                "forward" in vars(m) for m in bridge.modules() if type(m) is torch.nn.Linear
            )
            assert_close(bridge(torch.tensor(PROMPTS[1:2]))[0], expected)
    finally:
        sys.setswitchinterval(interval)


def test_a_tap_is_told_its_rows_and_may_write_or_keep_a_gradient():
    plain, batch, kept = tiny.fresh("Granite"), Batch.of(list(map(torch.tensor, PROMPTS[:2])), [5, 2]), []

    def act(value, rows):
        assert rows.prompts.tolist() == [5, 2] and rows.positions[0].tolist() == [0, 1, 2, 3] + [-1] * 7
        kept.append((value * 2).detach().requires_grad_())
        return kept[0]

    with torch.enable_grad():
        final = as_model(plain).run(batch, [Tap(es.SITES["mlp.out_pre_norm"], 1, act)], gradients=True)
        (gradient,) = torch.autograd.grad(final[1].sum(), kept)
        plain.model.layers[1].mlp.register_forward_hook(lambda m, args, out: kept.append(out * 2) or kept[1])
        plain.model.norm.register_forward_pre_hook(lambda m, args: kept.append(args[0]))
        plain(torch.tensor(PROMPTS[1:2]))
        (expected,) = torch.autograd.grad(kept[2].sum(), kept[1])
    assert_close(final[1].detach(), kept[2][0].detach())
    assert_close(gradient[1] * Oracle(plain).multiplier, expected[0])
