"""Heads, neurons, weights and the tuned lens."""

import numpy as np
import torch
from einops import einsum

import entoscope as es
from benchmarks import harness
from benchmarks.harness import header, medians, peak_megabytes, race, row, seconds, show
from benchmarks.setting import CHUNK_SIZES, Setting
from entoscope.translators.files import translator_dataset


def main(setting: Setting) -> None:
    harness.race_header("Heads, neurons and weights")
    heads(setting)
    neurons(setting)
    weights(setting)
    tuned(setting)
    memory(setting)


def heads(setting: Setting) -> None:
    bridge, tokens, layer = setting.bridge, setting.tokens(1, 1024), len(setting.layers) // 2
    cache = es.record(bridge, tokens, "attn.z", layer=layer)
    z, w_out = setting.peer_activations(tokens, "attn.hook_z")[0, layer, :, :4], bridge.blocks[layer].attn.W_O[:4]
    race(
        "4 heads x 1,024 positions",
        lambda: es.logit_lens(es.activations(cache, "attn.z", head=range(4)), cache).probability,
        setting.peer_readouts(lambda: einsum(z, w_out, "position head n, head n d_model -> position head d_model")),
    )
    short = setting.tokens(1, 15)

    def ours(model: object = setting.model) -> object:
        cache = es.record(model, short, "attn.z", position=-1)
        return es.logit_lens(es.activations(cache, "attn.z"), cache).probability

    def writes() -> torch.Tensor:
        last = setting.peer_activations(short, "attn.hook_z")[0, :, -1]
        return torch.stack([(z[:, None] @ block.attn.W_O)[:, 0] for z, block in zip(last, bridge.blocks, strict=True)])

    count = len(setting.layers) * bridge.cfg.n_heads
    ways = {f"{count} heads at the last of 15 positions": ours, "the same, on a bridge": lambda: ours(bridge)}
    harness.races(ways, setting.peer_readouts(writes))
    setting.floor("the first of these", ours, (short.numel(), count))


def neurons(setting: Setting) -> None:
    bridge, tokens, layer, chosen = setting.bridge, setting.tokens(1, 512), len(setting.layers) // 2, range(0, 800, 100)
    cache = es.record(bridge, tokens, "mlp.post", layer=layer)
    # The peer is given the same activations: the norm magnifies the rounding in one that is nearly zero.
    post = torch.tensor(es.activations(cache, "mlp.post", neuron=chosen).values)
    race(
        "8 lone neurons x 512 positions",
        lambda: es.logit_lens(es.activations(cache, "mlp.post", neuron=chosen), cache, sum_over=()).probability,
        setting.peer_readouts(lambda: post[..., None] * bridge.blocks[layer].mlp.W_out[list(chosen)]),
    )


def weights(setting: Setting) -> None:
    bridge, layer = setting.bridge, len(setting.layers) // 2
    cache, vectors = es.record(bridge, sites="mlp.post", layer=layer), bridge.blocks[layer].mlp.W_out

    def by_hand(size: int) -> harness.Work:
        return lambda: torch.cat([(part @ bridge.W_U).softmax(1).topk(5).values for part in vectors.split(size)])

    def ours() -> object:
        return es.parameter_lens(es.weights(cache, "mlp.post"), cache).probability

    race(f"parameter lens on {len(vectors):,} value vectors", ours, list(map(by_hand, CHUNK_SIZES)))
    setting.floor("the same", ours, (0, len(vectors)))


def tuned(setting: Setting) -> None:
    cache, depth, width = (
        es.record(setting.bridge, setting.tokens(1, 256)),
        len(setting.layers),
        setting.bridge.cfg.d_model,
    )
    noise = np.random.default_rng(0).normal(0, 0.01, (depth, width, width)).astype(np.float32)
    translators, x = translator_dataset(noise, noise[:, 0], range(depth), {}), es.activations(cache, "resid.post")
    times = medians([lambda: es.tuned_lens(x, cache, translators), lambda: es.logit_lens(x, cache)], 9)
    header("Tuned lens", "work", "tuned lens", "logit lens", "extra time")
    row(f"256 tokens x {depth} layers", *map(show, times), f"{times[0] / times[1] - 1:+.0%}")


def memory(setting: Setting) -> None:
    cache = es.record(setting.bridge, setting.tokens(1, 256), ["attn.z", "mlp.post"])
    header("Large readings", "work", "time", "peak MB above the cache")
    for name, work in {
        "every value vector": lambda: es.parameter_lens(es.weights(cache, "mlp.post"), cache),
        "every head x 256 positions": lambda: es.logit_lens(es.activations(cache, "attn.z"), cache),
    }.items():
        row(name, show(seconds(work)), f"{peak_megabytes(work):.0f}")
