"""The logit lens on other models, questions and shapes."""

import functools
import tempfile

import torch
import transformers
import xarray as xr
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import logit_readout

import entoscope as es
from benchmarks import harness
from benchmarks.harness import Work, header, race, row, seconds, show
from benchmarks.setting import CHUNK_SIZES, Setting
from benchmarks.stream import read
from entoscope.kernels.product import linear

OTHERS = {"EleutherAI/pythia-160m": 2e-2, "HuggingFaceTB/SmolLM2-135M": 1e-4, "openai-community/gpt2-medium": 1e-4}


def main(setting: Setting) -> None:
    harness.race_header("Other questions and shapes")
    questions(setting)
    templates(setting)
    harness.race_header("Other models: 64 tokens x every layer, from the loaded model")
    for name, tolerance in OTHERS.items():
        other = Setting(name, None)
        from_the_model(name, other, other.tokens(1, 64), tolerance)
    small = Setting("EleutherAI/pythia-70m-deduped", None)
    with_entropy(small, small.tokens(1, 256))
    capped = Setting("", None)
    capped.bridge = capped_model(setting)
    from_the_model("random Gemma-2, 256,000 tokens, soft cap", capped, setting.tokens(1, 64), 1e-4)
    many_rows(setting)


def capped_model(setting: Setting) -> TransformerBridge:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "head_dim": 64}
    torch.manual_seed(0)
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(initializer_range=0.1, **sizes)).eval()
    return TransformerBridge.boot_transformers("random", hf_model=model, tokenizer=setting.bridge.tokenizer).eval()


def from_the_model(name: str, setting: Setting, tokens: torch.Tensor, tolerance: float) -> None:
    def ours() -> object:
        cache = es.record(setting.model if setting.name else setting.bridge, tokens)
        return es.logit_lens(es.activations(cache, "resid.post"), cache).probability

    race(name, ours, setting.peer_lenses(tokens), tolerance=tolerance, rounds=3)


def with_entropy(setting: Setting, tokens: torch.Tensor) -> None:
    def ours() -> object:
        cache = es.record(setting.model, tokens)
        return es.logit_lens(es.activations(cache, "resid.post"), cache, top_k=50, measures="entropy").probability

    theirs = setting.peer_readouts(
        lambda: setting.peer_activations(tokens, "hook_resid_post"), top_k=50
    )  # with entropy
    race(f"pythia-70m, {tokens.numel()} tokens, the top 50 and entropy", ours, theirs, tolerance=2e-2, rounds=3)
    setting.floor("the same", ours, (tokens.numel(), tokens.numel() * len(setting.layers)))


def questions(setting: Setting) -> None:
    bridge, tokens, targets = setting.bridge, setting.tokens(1, 100), list(range(300, 50_000, 497))
    cache = es.record(bridge, tokens)
    x = es.activations(cache, "resid.post", prompt=0)
    states, rows = torch.tensor(x.values), f"{x.size // x.shape[-1]:,} rows"

    def lens(variable: str, x: xr.DataArray = x, **options: object) -> Work:
        return lambda: es.logit_lens(x, cache, **options)[variable]

    def peers(**options: object) -> list[Work]:
        return setting.peer_readouts(lambda: states, **options)

    def measures(size: int) -> torch.Tensor:
        final = logit_readout(bridge, states[-1], return_type="log_probs", chunk_size=size).values
        weights, found = final.exp(), []
        for layer in states:  # entropy comes with each call
            log_p = logit_readout(bridge, layer, return_type="log_probs", chunk_size=size).values
            found.append(((weights * (final - log_p)).sum(-1), log_p.topk(5)))
        return torch.stack([kl for kl, _ in found])

    for k in (1, 100):
        race(f"{rows}, top {k}", lens("probability", top_k=k), peers(top_k=k), rounds=3)
    for count in (1, 10):
        asked, sizes = targets[:count], [size // count for size in CHUNK_SIZES]  # it holds logits for each target
        ours, theirs = lens("target_probability", targets=asked), peers(top_k=None, targets=asked, sizes=sizes)
        race(f"{rows}, {count} target{'s' * (count > 1)} with ranks", ours, theirs, rounds=3)
    theirs = [functools.partial(measures, size) for size in (32, 64, 256)]
    race(f"{rows}, entropy and KL", lens("kl", measures=["entropy", "kl"]), theirs, tolerance=1e-3, rounds=3)
    race(
        f"{rows}, the logits of 2 tokens alone, against `ln_final(x) @ W_U[:, ids]`",
        lambda: es.unembed(x, cache, tokens=targets[:2]).values,
        [lambda: bridge.ln_final(states) @ bridge.W_U[:, targets[:2]] + bridge.b_U[targets[:2]]],
        tolerance=1e-3,
    )
    race("one row", lens("probability", x[-1, -1]), setting.peer_readouts(lambda: states[-1, -1]))


def templates(setting: Setting) -> None:
    bridge = setting.bridge
    tokens = torch.cat([setting.tokens(1, 3).expand(1000, 3), setting.tokens(1000, 2)], dim=1)

    def ours(tokens: torch.Tensor, **selection: object) -> object:
        cache = es.record(bridge, tokens, **selection)
        return es.logit_lens(es.activations(cache, "resid.post"), cache).probability

    def last_states(size: int) -> torch.Tensor:
        return torch.cat([bridge(part, stop_at_layer=len(setting.layers))[:, -1] for part in tokens.split(size)])

    last = functools.partial(ours, tokens, layer=-1, position=-1)
    theirs = [setting.peer_readouts(functools.partial(last_states, size))[i] for i, size in enumerate(CHUNK_SIZES)]
    race("1,000 prompts of 5 tokens, last layer and position", last, theirs, rounds=1)
    every = functools.partial(ours, tokens[:50])
    race(
        "50 of them, which share 3 tokens, every layer and position",
        every,
        setting.peer_lenses(tokens[:50]),
        rounds=3,
    )


def many_rows(setting: Setting) -> None:
    bridge = setting.bridge
    states = torch.randn(100, 10, 100, bridge.cfg.d_model)
    stream = xr.DataArray(states.numpy(), dims=("prompt", "layer", "position", "neuron"))
    readout = {"unembedding": bridge.W_U, "unembedding_bias": bridge.b_U, "norm": bridge.ln_final.original_component}
    cache = es.cache_from_arrays({"resid.post": stream}, **readout)

    def bare() -> None:
        for rows in states.flatten(0, 2).split(2000):
            for tile in bridge.W_U.T.split(2048):
                linear(rows, tile)

    few = setting.peer_readouts(lambda: states[0])
    best = few.index(harness.fastest(few))
    harness.agree(read(cache, prompt=0)(), few[best]())
    with tempfile.TemporaryDirectory() as folder:
        es.save_cache(cache, folder)
        works = {
            "entoscope, from memory": read(cache),
            "entoscope, from a store": read(es.open_cache(folder)),
            "the kernel's bare product": bare,
            "TransformerLens": setting.peer_readouts(lambda: states)[best],
        }
        times = list(map(seconds, works.values()))
    header("100,000 random rows, one run", "way", "time", "share of the bare product's rate", "speed-up")
    for name, time in zip(works, times, strict=True):
        row(name, show(time), f"{times[2] / time:.0%}", f"{times[3] / time:.1f}x")
