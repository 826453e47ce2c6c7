"""The main job: the logit lens on the residual stream."""

import json
import subprocess
import sys
import tempfile

import torch

import entoscope as es
from benchmarks import harness
from benchmarks.harness import Work, against, agree, header, medians, peak_megabytes, race, row, seconds, show
from benchmarks.setting import Setting
from entoscope.kernels.product import linear
from entoscope.model.forms import as_model

OUR_PROCESS = """
import sys, entoscope as es
cache = es.open_cache(sys.argv[1])
print(es.logit_lens(es.activations(cache, "resid.post"), cache).probability.values.tolist())
"""
PEER_PROCESS = """
import json, sys, torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import logit_lens
torch.set_grad_enabled(False)
model = TransformerBridge.boot_transformers(sys.argv[1], device="cpu").eval()
tokens, layers = torch.tensor(json.loads(sys.argv[2])), range(1, model.cfg.n_layers + 1)
print(logit_lens(model, tokens, layers=layers, positions=None, top_k=5, return_type="probs").values.tolist())
"""


def read(cache: object, **selection: object) -> Work:
    return lambda: es.logit_lens(es.activations(cache, "resid.post", **selection), cache).probability


def main(setting: Setting) -> None:
    bridge, depth = setting.bridge, len(setting.layers)

    def lens(tokens: torch.Tensor, model: object = bridge) -> Work:
        return lambda: read(es.record(model, tokens))()

    long, short = setting.tokens(1, 256), setting.tokens(1, 6)
    harness.race_header("Logit lens")
    first = seconds(lens(short)), seconds(setting.peer_lenses(short)[0])
    row("first call on a bridge, 6 tokens", show(first[0]), *against(*first), "", "", "")
    for tokens in (short, long):
        ours = {
            f"{tokens.numel()} tokens x {depth} layers": lens(tokens, setting.model),
            "the same, on a bridge": lens(tokens),
        }
        harness.races(ours, setting.peer_lenses(tokens))
        setting.floor("the first of these", lens(tokens, setting.model), (tokens.numel(), tokens.numel() * depth))
    cache, states = es.record(bridge, long), setting.peer_activations(long, "hook_resid_post")
    race(f"{256 * depth:,} recorded rows", read(cache), setting.peer_readouts(lambda: states))
    setting.floor("the same", read(cache), (0, 256 * depth))
    for tokens in (short, long):
        new_processes(setting, tokens)
    short_prompt(setting, short, lens(short, setting.model))
    rates(setting, cache, states.flatten(0, 2))
    scaling(setting)


def new_processes(setting: Setting, tokens: torch.Tensor) -> None:
    def process(*arguments: str) -> Work:
        command = [sys.executable, "-c", *arguments]
        return lambda: json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])

    with tempfile.TemporaryDirectory() as folder:
        es.record(setting.bridge, tokens, store=folder)
        ours, peer = process(OUR_PROCESS, folder), process(PEER_PROCESS, setting.name, json.dumps(tokens.tolist()))
        agree(ours(), peer())
        times = medians([ours, peer], 3)
    row(
        f"a new process, {tokens.numel()} tokens: a store / the model",
        show(times[0]),
        *against(*times),
        *[""] * 3,
    )


def short_prompt(setting: Setting, tokens: torch.Tensor, whole: Work) -> None:
    bridge, rows = setting.bridge, setting.peer_activations(tokens, "hook_resid_post").flatten(0, 2)
    works = {
        "entoscope's whole call, on `load`'s model": whole,
        "the bridge's bare forward pass, with no unembedding": lambda: bridge(tokens, stop_at_layer=len(bridge.blocks)),
        "the kernel's bare product": lambda: linear(rows, bridge.W_U.T),
        "seeing whether a bridge has changed": lambda: as_model(bridge),
    }
    header(f"Floors for {tokens.numel()} tokens", "work", "time")
    for name, time in zip(works, medians(list(works.values()), 25), strict=True):
        row(name, show(time))


def rates(setting: Setting, cache: object, states: torch.Tensor) -> None:
    bridge = setting.bridge
    rows, unembedding = bridge.ln_final(states[None])[0], bridge.W_U.T

    def plain() -> torch.Tensor:
        return torch.cat([(part @ unembedding.T + bridge.b_U).softmax(1).topk(5).values for part in rows.split(512)])

    def bare(product: object) -> Work:
        return lambda: [product(rows, tile).shape for tile in unembedding.split(2048)]

    works = {
        "entoscope's lens": read(cache),
        "plain torch: product, softmax, top-k": plain,
        "bare product, `torch.mm`": bare(lambda a, b: torch.mm(a, b.T)),
        "bare product, NumPy": bare(lambda a, b: a.numpy() @ b.detach().numpy().T),
        "bare product, the kernel's own": bare(linear),
    }
    agree(read(cache)(), plain())
    times = medians(list(works.values()))
    header(
        f"Arithmetic rate on {len(rows):,} rows", "work", "time", "GFLOP/s", "the lens's rate against this", "peak MB"
    )
    for (name, work), time in zip(works.items(), times, strict=True):
        rate = 2 * len(rows) * unembedding.numel() / time / 1e9
        row(name, show(time), f"{rate:.0f}", f"{time / times[0]:.0%}", f"{peak_megabytes(work):.0f}")


def scaling(setting: Setting) -> None:
    header("Growth with rows", "rows", "time", "µs a row", "peak MB above the cache")
    for prompts in (1, 10):
        work = read(es.record(setting.bridge, setting.tokens(prompts, 250)))
        (time,), rows = medians([work], 3), prompts * 250 * len(setting.layers)
        row(f"{rows:,}", show(time), f"{time / rows * 1e6:.0f}", f"{peak_megabytes(work):.0f}")
