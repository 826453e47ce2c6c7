"""Attribution, search and token pairs."""

import statistics

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import direct_logit_attribution

import entoscope as es
from benchmarks import harness
from benchmarks.harness import agree, header, medians, race, row, seconds, show
from benchmarks.setting import Setting


def main(setting: Setting) -> None:
    attribution(setting)
    search(setting)
    token_pairs("openai-community/gpt2-medium" if setting.name == "gpt2" else setting.name)


def attribution(setting: Setting) -> None:
    bridge = TransformerBridge.boot_transformers(setting.name, device="cpu").eval()
    bridge.enable_compatibility_mode(disable_warnings=True)  # which the peer needs
    tokens, (right, wrong) = setting.tokens(64, 15), setting.ids[-128:].view(2, 64)
    heads = len(setting.layers) * bridge.cfg.n_heads

    def ours() -> object:
        cache = es.record(bridge, tokens, ["embed", "attn.z", "mlp.out"], position=-1)
        return es.attribute(cache, right, wrong).attention

    def peer(**source: object) -> torch.Tensor:
        return (
            direct_logit_attribution(bridge, answer_tokens=right, incorrect_tokens=wrong, unit="head", **source)
            .attribution[:heads]
            .T
        )

    def from_a_lean_cache() -> torch.Tensor:
        wanted = ("attn.hook_z", f"{setting.layers[-1]}.hook_resid_post", "ln_final.hook_scale")
        return peer(cache=bridge.run_with_cache(tokens, names_filter=lambda name: name.endswith(wanted))[1])

    harness.race_header("Attribution")
    race(
        "by head, 64 prompts of 15 tokens, from the loaded model",
        ours,
        [lambda: peer(input=tokens), from_a_lean_cache],
        tolerance=1e-3,
    )


def search(setting: Setting) -> None:
    cache = es.record(setting.bridge, sites="mlp.post")
    vectors, direction = setting.bridge.W_out.flatten(0, 1), setting.bridge.W_U[:, 6342].contiguous()
    works = [lambda: es.search(es.weights(cache, "mlp.post"), cache, 6342), lambda: vectors @ direction]
    agree(works[0]().score, works[1]().topk(20).values)
    header("Search", "work", "entoscope", "one bare matrix-vector product")
    row(f"{len(vectors):,} neurons", *map(show, medians(works)))


def token_pairs(name: str) -> None:
    cache = es.record(name, sites=["attn.v", "attn.z"])
    readout, depth = cache["readout"], cache.attrs["n_layers"]
    embedding, unembedding = (
        torch.tensor(readout.get(key, readout["unembedding"]).values) for key in ("embedding", "unembedding")
    )

    def dense(layer: int, head: int, row_maxima: bool) -> torch.Tensor:
        value, output = (
            torch.tensor(es.weights(cache, s, layer=layer, head=head, per_query_head=True).values)
            for s in ("attn.v", "attn.z")
        )
        left, right = embedding @ value.T, output @ unembedding.T
        if row_maxima:
            left = left[torch.cat([(part @ right).amax(1) for part in left.split(128)]).topk(50).indices]
        return (
            torch.cat([(part @ right).topk(50).values.flatten().topk(50).values for part in left.split(128)])
            .topk(50)
            .values
        )

    times = []
    for i in range(12):
        layer, head = (2 * i + 1) * depth // 24, (5 * i) % cache.attrs["n_heads"]
        found = []
        works = [
            lambda: found.append(es.token_pairs(cache, "ov", layer=layer, head=head, top_k=50).score),  # noqa: B023
            *(lambda lean=lean: found.append(dense(layer, head, lean)) for lean in (False, True)),  # noqa: B023
        ]
        times.append([seconds(work) for work in works])
        agree(found[0], found[1], 1e-3)
        agree(found[0], found[2], 1e-3)
    header(f"Top 50 token pairs, over 12 heads of {name}", "way", "median", "slowest", "median against entoscope")
    names = [
        "entoscope",
        "dense product in chunks, with a top-k of each",
        "the same, searching only the 50 rows of largest maximum",
    ]
    for way, column in zip(names, zip(*times, strict=True), strict=True):
        row(
            way,
            show(statistics.median(column)),
            show(max(column)),
            f"{statistics.median(column) / statistics.median(t[0] for t in times):.1f}x",
        )
