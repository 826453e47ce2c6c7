"""Patching and steering. A peer runs a whole pass for each cell, so it is timed on a sample of them."""

import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

import entoscope as es
from benchmarks.harness import against, agree, header, medians, row, show
from benchmarks.product import on_our_product
from benchmarks.setting import Setting

os.environ.setdefault("TQDM_DISABLE", "1")

SAMPLE = 8
HOOKS = {"resid.pre": "hook_resid_pre", "attn.z": "attn.hook_z"}
# The indirect-object prompts of TransformerLens's demo, after Wang et al. (2022).
SENTENCES = [
    ("When", "John", "Mary", "the shops", "the bag"),
    ("When", "Tom", "James", "the park", "the ball"),
    ("When", "Dan", "Sid", "the shops", "an apple"),
    ("After", "Martin", "Amy", "the park", "a drink"),
]


def indirect_objects(setting: Setting) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Clean and corrupt prompts, and the right and the wrong name for each."""
    texts, names = [], []
    for start, a, b, where, what in SENTENCES:
        texts += [f"{start} {a} and {b} went to {where}, {giver} gave {what} to" for giver in (a, b)]
        names += [f" {b}", f" {a}"]
    clean, swap = setting.bridge.to_tokens(texts), torch.arange(len(texts)) ^ 1
    right = setting.bridge.to_tokens(names, prepend_bos=False)[:, 0]
    return clean, clean[swap], right, right[swap]


def main(setting: Setting) -> None:
    columns = "work", "entoscope", "`transformer_lens.patching`", "speed-up", "a plain hook loop", "speed-up"
    header("Patching", *columns, "the loop on our product", "speed-up")
    clean, corrupt, *names = indirect_objects(setting)
    sweep(setting, "8 prompts, `resid.pre` by layer and position", clean, corrupt, names, "resid.pre", ["position"])
    sweep(setting, "`attn.z` by layer and head", clean, corrupt, names, "attn.z", ["head"])
    sweep(setting, "the same with the `kl` metric", clean, corrupt, None, "attn.z", ["head"])
    sweep(setting, "`attn.z` by layer, head and position", clean, corrupt, names, "attn.z", ["position", "head"])
    unlike = setting.tokens(*clean.shape)
    sweep(setting, "heads, on prompts that differ from the first token", unlike, corrupt, names, "attn.z", ["head"])
    long, few = setting.tokens(4, 200), [each[:4] for each in names]
    sweep(setting, "zeroing each head at the last of 200 tokens, 4 prompts", None, long, few, "attn.z", ["head"])
    other = Setting("HuggingFaceTB/SmolLM2-135M", None)
    clean, corrupt, *names = indirect_objects(other)
    sweep(other, "SmolLM2-135M, `resid.pre` by layer and position", clean, corrupt, names, "resid.pre", ["position"])
    sweep(other, "SmolLM2-135M, `attn.z` by layer and head", clean, corrupt, names, "attn.z", ["head"])
    steering(setting)


def sweep(
    setting: Setting,
    name: str,
    clean: Tensor | None,
    tokens: Tensor,
    names: Sequence[Tensor] | None,
    site: str,
    axes: list[str],
) -> None:
    """With no `clean` prompts it writes zeros at the last position, and with no `names` it measures KL."""
    from transformer_lens import patching

    bridge, model, over = setting.bridge, setting.model, ["layer", *axes]
    edit = es.place(0, site, position=-1) if clean is None else es.activations(es.record(model, clean, site), site)
    _, source = bridge.run_with_cache(
        tokens if clean is None else clean, names_filter=lambda n: n.endswith(HOOKS[site])
    )
    measured = {"metric": "kl"} if names is None else dict(zip(("target", "versus"), names, strict=True))
    before = bridge(tokens)[:, -1].log_softmax(-1)

    def ours() -> xr.DataArray:
        return es.patch(model, tokens, replace=edit, over=over, **measured).patched.mean("prompt")

    def write(x: Tensor, cell: Sequence[int], values: Tensor) -> Tensor:
        at = dict(zip(over, cell, strict=True))
        key = slice(None), -1 if clean is None else at.get("position", slice(None)), at.get("head", slice(None))
        x[key] = 0 if clean is None else values[key]
        return x

    def metric(logits: Tensor) -> Tensor:
        if names is None:
            return (before.exp() * (before - logits[:, -1].log_softmax(-1))).sum(1).mean()
        return (logits[range(len(tokens)), -1, names[0]] - logits[range(len(tokens)), -1, names[1]]).mean()

    result = ours()
    cells = list(itertools.product(*map(range, result.shape)))
    sample = [cells[i] for i in np.random.default_rng(0).choice(len(cells), SAMPLE, replace=False)]

    def theirs() -> Tensor:
        activation, table = HOOKS[site].rpartition("hook_")[2], pd.DataFrame(sample, columns=over)
        return patching.generic_activation_patch(bridge, tokens, source, metric, write, activation, index_df=table)

    def one(cell: Sequence[int]) -> Tensor:
        point = f"blocks.{cell[0]}.{HOOKS[site]}"
        with bridge.hooks([(point, lambda x, hook: write(x, cell, source[point]))]):
            last = bridge.ln_final(bridge(tokens, stop_at_layer=len(setting.layers))[:, -1:])
        if names is None:
            return metric(bridge.unembed(last))
        direction, bias = bridge.W_U.T[names[0]] - bridge.W_U.T[names[1]], bridge.b_U[names[0]] - bridge.b_U[names[1]]
        return ((last[:, 0] * direction).sum(1) + bias).mean()

    peers = [theirs, lambda: torch.stack(list(map(one, sample)))]
    for peer in peers:
        agree([result.values[cell] for cell in sample], peer(), 1e-3)
    report(name, [ours, *peers], len(cells) / SAMPLE)


def report(name: str, works: list[Callable[[], object]], scale: float) -> None:
    """The last of `works` is the best peer."""
    ours, *peers = medians([*works, on_our_product(works[-1])], 3)
    row(name, show(ours), *against(ours, *(time * scale for time in peers)))


def steering(setting: Setting) -> None:
    bridge, model, count = setting.bridge, setting.model, 20
    tokens, strengths = bridge.to_tokens("I think that"), np.linspace(0, 14, 8, dtype=np.float32)
    vector = bridge.W_U[:, bridge.to_single_token(" love")]
    edit = es.place(vector, "resid.post") * xr.DataArray(strengths, {"strength": strengths})
    sample = [(layer, 2 * i + 1) for i, layer in enumerate(setting.layers[::3])][:4]

    def ours() -> xr.DataArray:
        return es.generate(model, tokens, count, add=edit, over=["layer", "strength"]).token[0]

    def one(layer: int, strength: int) -> Tensor:
        with bridge.hooks(
            [(f"blocks.{layer}.hook_resid_post", lambda x, hook: x + float(strengths[strength]) * vector)]
        ):
            return bridge.generate(tokens, count, do_sample=False, stop_at_eos=False, verbose=False)[0, -count:]

    def theirs() -> Tensor:
        return torch.stack([one(*cell) for cell in sample])

    result = ours()
    agree([result.values[cell] for cell in sample], theirs(), 0)
    header("Steering", "work", "entoscope", "a hooked `generate` for each", "speed-up", "on our product", "speed-up")
    report(
        f"{count} tokens for {len(setting.layers)} layers x 8 strengths",
        [ours, theirs],
        result[..., 0].size / len(sample),
    )
