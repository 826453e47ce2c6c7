"""Recording a corpus, and reading it back."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import entoscope as es
from benchmarks import harness
from benchmarks.harness import agree, header, medians, row, show
from benchmarks.product import on_our_product
from benchmarks.setting import Setting

GROWTH = """
import json, pathlib, re, sys, time, entoscope as es
job, model, store, prompts = sys.argv[1:]
if job == "recording":
    es.record(model, [1])
    work = lambda: es.record(model, json.loads(pathlib.Path(prompts).read_text()), store=store) and 0
else:
    cache = es.open_cache(store)
    work = lambda: es.logit_lens(es.activations(cache, "resid.post", layer=[3, 5]), cache).nbytes
start = time.perf_counter()
result = work()
seconds = time.perf_counter() - start
print(seconds, int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024 - result)
"""


def mixed_prompts(setting: Setting, count: int) -> list[torch.Tensor]:
    """Lengths as uneven as sentences': a median of 20 tokens, and up to 128."""
    lengths = np.random.default_rng(0).lognormal(3, 0.6, count).clip(2, 128).astype(int).tolist()
    return list(setting.ids[: sum(lengths)].split(lengths))


def main(setting: Setting) -> None:
    bridge, prompts = setting.bridge, mixed_prompts(setting, 500)

    def last_states(cache: object) -> object:
        return es.activations(cache, "resid.post", layer=0, position=-1)

    def peer(order: list[int], size: int) -> torch.Tensor:
        kept = {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            states = setting.peer_activations(pad_sequence([prompts[i] for i in batch], True), "hook_resid_post")
            kept |= {i: state[:, : len(prompts[i])] for i, state in zip(batch, states, strict=True)}
        return torch.stack([kept[i][0, -1] for i in range(len(prompts))])

    scratch = tempfile.TemporaryDirectory()  # emptied afterwards, so that deleting is not timed

    def stored() -> object:
        return last_states(es.record(bridge, prompts, store=tempfile.mkdtemp(dir=scratch.name))).load()

    by_length = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    sorted_peer = harness.fastest(functools.partial(peer, by_length, size) for size in (8, 32, 128))
    works = [lambda: last_states(es.record(bridge, prompts)), stored, sorted_peer, on_our_product(sorted_peer)]
    agree(stored(), sorted_peer(), 1e-3)
    times = medians(works, 3)
    scratch.cleanup()
    header(f"Recording 500 prompts, {sum(map(len, prompts)):,} tokens", "way", "time", "against entoscope in memory")
    names = [
        "entoscope, in memory",
        "entoscope, to a store",
        "`run_with_cache`, in batches sorted by length",
        "the same, on our product",
    ]
    for name, time in zip(names, times, strict=True):
        row(name, show(time), f"{time / times[0]:.2f}x")

    with tempfile.TemporaryDirectory() as folder:
        cache = es.record(bridge, prompts[:100])
        es.save_cache(cache, folder)
        works = [lambda: read(es.open_cache(folder)), lambda: read(cache)]
        agree(works[0](), works[1](), 0)
        times = medians(works, 3)
    header("A lens over 100 prompts", "work", "a store, opening included", "memory", "extra time")
    row("every layer and position", *map(show, times), f"{times[0] / times[1] - 1:+.0%}")
    if sys.platform == "linux":
        growth(setting)


def read(cache: object) -> object:
    return es.logit_lens(es.activations(cache, "resid.post"), cache).probability


def growth(setting: Setting) -> None:
    harness.header(
        "Growth with a corpus, each in a new process", "work", "prompts", "time", "peak MB, the result aside"
    )
    for count in (200, 2000):
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder, "prompts.json")
            prompts.write_text(json.dumps([prompt.tolist() for prompt in mixed_prompts(setting, count)]))
            for job in ("recording", "reading two layers"):
                command = [sys.executable, "-c", GROWTH, job, setting.name, f"{folder}/store", str(prompts)]
                seconds, peak = map(float, subprocess.run(command, capture_output=True, check=True).stdout.split()[-2:])
                row(job, f"{count:,}", show(seconds), f"{peak / 1e6:,.0f}")
