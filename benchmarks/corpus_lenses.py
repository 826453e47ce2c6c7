"""Lenses on a packed corpus, and with thousands of sets or targets."""

import numpy as np
import torch
import transformers

import entoscope as es
from benchmarks.harness import agree, header, medians, peak_megabytes, row, show
from benchmarks.setting import Setting


def main(setting: Setting) -> None:
    header("Lenses on a corpus", "work", "measured", "goal")
    _packed()
    cache = es.record(setting.model, setting.tokens(1, 5))
    x, vocab = es.activations(cache, "resid.post"), cache["readout"].sizes["vocab"]
    rows, generator = x.size // x.sizes["neuron"], np.random.default_rng(0)

    sets = {f"set {i}": pair for i, pair in enumerate(generator.integers(vocab, size=(5000, 2)).tolist())}
    es.logit_lens(x, cache)
    peak = peak_megabytes(lambda: es.logit_lens(x, cache, token_sets=sets))
    row(f"5,000 two-token sets, {rows} rows", f"{peak:.0f} MB", "under 200 MB")

    targets = generator.permutation(vocab)[:50_000]
    works = [
        lambda: es.logit_lens(x, cache, targets=targets).target_rank.values,
        lambda: es.logit_lens(x, cache, top_k=vocab).token.values,
        lambda: torch.from_numpy(es.unembed(es.to_residual(x, cache), cache).values).sort(descending=True),
    ]
    agree(works[0](), works[1]().argsort(-1)[..., targets], 2)  # near ties may round either way
    ours, *sorts = medians(works, rounds=3)
    for name, time in zip(("`top_k` of the whole vocabulary", "`unembed` and `torch.sort`"), sorts, strict=True):
        work = f"{len(targets):,} targets with ranks, {rows} rows, against {name}"
        row(work, f"{show(ours)} / {show(time)} = {ours / time:.1f}x", "within 3x")


def _packed() -> None:
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=300, n_embd=32, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0)
    prompts = [*torch.randint(300, (20_000, 5)).tolist(), torch.randint(300, (1000,)).tolist()]
    cache = es.record(transformers.GPT2LMHeadModel(config).eval(), prompts)

    def read() -> None:
        x = es.activations(cache, "resid.post", packed=True)
        es.logit_lens(x, cache, targets=es.next_tokens(cache, packed=True))

    work = "a packed lens with targets, 20,000 five-token prompts and one of 1,000, on a tiny model"
    row(work, f"{peak_megabytes(read):.0f} MB", "under 400 MB")
