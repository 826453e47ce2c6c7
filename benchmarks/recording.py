"""Recording: a start that prompts share, a long prompt, and passes that stop early."""

import functools

import torch

import entoscope as es
from benchmarks import harness
from benchmarks.harness import header, medians, race, row, show
from benchmarks.setting import Setting


def main(setting: Setting) -> None:
    model, start = setting.model, setting.tokens(1, 200)
    tokens = torch.cat([start.expand(32, -1), setting.ids[200 : 200 + 32 * 8].view(32, 8)], dim=1)

    def ours() -> object:
        return es.activations(es.record(model, tokens, position=-1), "resid.post", position=-1)

    def theirs(size: int) -> torch.Tensor:
        return torch.cat([setting.peer_activations(part, "hook_resid_post")[:, :, -1] for part in tokens.split(size)])

    harness.race_header("Recording")
    peers = [functools.partial(theirs, size) for size in (2, 8)]
    race("32 prompts that share 200 tokens and add 8, the last position", ours, peers, tolerance=1e-2, rounds=1)
    long = setting.tokens(1, min(1024, model.context))

    def whole_prompt() -> object:
        return es.activations(es.record(model, long), "resid.post")[:, :, -1]

    peers = [lambda: setting.peer_activations(long, "hook_resid_post")[:, :, -1]]
    race(f"one prompt of {long.numel():,} tokens", whole_prompt, peers, tolerance=1e-2)
    setting.floor("the same", whole_prompt, (long.numel(), 0))

    prompts = setting.tokens(16, 128)
    works = [lambda final=final: es.record(model, prompts, layer=2, final_state=final) for final in (False, True)]
    short, whole = medians(works, 3)
    header("Stopping early", "work", "`final_state=False`", "with the final state", "speed-up")
    row("layer 2 of 16 prompts of 128 tokens", show(short), show(whole), f"{whole / short:.1f}x")
