"""The remaining public functions, on a small input and a large one, and each command in a new process."""

import statistics
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from einops import einsum

import entoscope as es
from benchmarks.harness import Work, header, medians, row, seconds, show
from benchmarks.setting import Setting
from benchmarks.stream import PEER_PROCESS
from entoscope.translators.files import translator_dataset

Floors = dict[str, tuple[str, Work]]


def calls(setting: Setting, prompts: int, length: int, folder: Path) -> tuple[dict[str, Work], Floors]:
    """Each function's call and, for those that move many numbers, the bare work that they cannot avoid."""
    bridge, tokenizer, depth = setting.bridge, setting.bridge.tokenizer, len(setting.layers)
    cache = es.record(
        bridge, setting.tokens(prompts, length), ["embed", "resid.post", "attn.z", "mlp.out", "attn.pattern"]
    )
    model, width = es.record(bridge), cache.attrs["d_model"]
    x, z = es.activations(cache, "resid.post"), es.activations(cache, "attn.z", layer=-1)
    result, parts = es.logit_lens(x, cache, targets=[6342]), es.attribute(cache, 6342)
    noise = np.zeros((depth, width, width), np.float32)
    translators = translator_dataset(noise, noise[:, 0], range(depth), {})
    texts = textwrap.wrap(setting.text[: prompts * length * 5], length * 4)[:prompts]
    tokens, figure, vectors = es.tokenize(tokenizer, texts), es.plot_lens(result), es.to_residual(x, cache)
    small = es.TransformerModel(128, 32, 1, 64, 3).eval()
    ids, states = torch.randint(128, (prompts, length)), xr.DataArray(x.values, dims=x.dims)
    works = {
        "activations": lambda: es.activations(cache, "resid.post").values,
        "activations, attn.pattern": lambda: es.activations(cache, "attn.pattern", layer=0).values,
        "weights": lambda: es.weights(model, "mlp.post"),
        "at_position": lambda: es.at_position(result, -1),
        "next_tokens": lambda: es.next_tokens(cache),
        "to_residual, a layer's heads": lambda: es.to_residual(z, cache),
        "translate": lambda: es.translate(vectors, cache, translators),
        "unembed, one layer": lambda: es.unembed(vectors.isel(layer=0), cache).max().compute(),
        "attribute": lambda: es.attribute(cache, 6342),
        "singular_vectors": lambda: es.singular_vectors(model, "ov", layer=0, head=0),
        "save_cache": lambda: es.save_cache(cache, folder / "store", overwrite=True),
        "open_cache": lambda: es.open_cache(folder / "store"),
        "verify_store": lambda: es.verify_store(folder / "store"),
        "cache_from_arrays": lambda: es.cache_from_arrays({"resid.post": states}, unembedding=bridge.W_U),
        "save_translators, load_translators": lambda: (
            es.save_translators(translators, folder / "lens"),
            es.load_translators(folder / "lens", cache),
        ),
        "plot_lens": lambda: es.plot_lens(result),
        "save_html": lambda: es.save_html(figure, folder / "page.html"),
        "plot_trajectory": lambda: es.plot_trajectory(es.at_position(result, -1)),
        "plot_attribution": lambda: es.plot_attribution(parts),
        "plot_attention": lambda: es.plot_attention(es.activations(cache, "attn.pattern", prompt=0, layer=0, head=0)),
        "plot_tokens": lambda: es.plot_tokens(tokenizer, " ".join(texts)),
        "tokenize, decode": lambda: es.decode(tokenizer, es.tokenize(tokenizer, texts)),
        "vocabulary, special_tokens": lambda: (es.vocabulary(tokenizer), es.special_tokens(tokenizer)),
        "causal_mask": lambda: es.causal_mask(tokens),
        "embed, sinusoidal_positions": lambda: (es.embed(cache, tokens), es.sinusoidal_positions(length, width)),
        "train_bpe": lambda: es.train_bpe(texts, 1000),
        "bpe_steps": lambda: es.bpe_steps(tokenizer, texts[0]),
        "anatomy, split_qkv": lambda: (es.anatomy(bridge), es.split_qkv(small.encoder.layers[0].self_attn)),
        "TransformerModel": lambda: small(ids, ids),
    }
    stream, heads, w_out = (torch.tensor(array.values) for array in (x, z, es.weights(cache, "attn.z", layer=-1)))
    arrays = [variable.values for node in cache.subtree for variable in node.data_vars.values()]
    bare, shifts = folder / "bare", torch.from_numpy(noise)

    def write() -> None:
        with bare.open("wb") as file:
            file.writelines(array.data for array in arrays)

    return works, {
        "activations": ("one copy", x.values.copy),
        "to_residual, a layer's heads": ("einsum", lambda: einsum(heads, w_out, "b p h n, h n d -> b p h d")),
        "translate": ("torch's products", lambda: stream + einsum(stream, shifts, "b l p d, l e d -> b l p e")),
        "unembed, one layer": ("the bridge's", lambda: bridge.unembed(bridge.ln_final(stream[:, 0])).max()),
        "save_cache": ("writing one file", write),
        "verify_store": ("reading it", bare.read_bytes),
        "cache_from_arrays": ("one copy", lambda: (x.values.copy(), bridge.W_U.clone())),
        "save_translators, load_translators": ("torch's", lambda: (torch.save(shifts, bare), torch.load(bare))),
    }


def main(setting: Setting) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = {key: medians([work], 3, 0.1)[0] for key, work in calls(setting, 1, 6, folder)[0].items()}
        works, floors = calls(setting, 20, 128, folder)
        header("Other functions", "function", "1 prompt of 6 tokens", "20 prompts of 128", "a floor for the 20")
        for key, work in works.items():
            what, *floor = floors.get(key, ("",))
            large, *least = map(show, medians([work, *floor], 5, 0.1))
            row(key, show(small[key]), large, ": ".join([what, *least]))

        (folder / "prompts.txt").write_text("The capital of France is\nWater is made of\n")
        examples = Path(__file__).parents[1] / "examples" / "lens.yaml"
        model = ["--model", setting.name]
        capitals = [f"The capital of {country} is" for country in ("France", "Italy")]
        bridge_tokens = setting.bridge.to_tokens("The capital of France is").tolist()
        header("Commands, each in a new process", "command", "time")
        for title, arguments in {
            "`entoscope --help`": ["-m", "entoscope", "--help"],
            "floor with no model: importing torch, xarray and zarr": ["-c", "import torch, xarray, zarr"],
            "`entoscope info`": ["-m", "entoscope", "info", "store"],
            "`entoscope lens --cache`, 128 tokens": ["-m", "entoscope", "lens", "--cache", "store"],
            "floor with a model: importing TransformerLens": ["-c", "import transformer_lens.model_bridge"],
            "`entoscope tokens`": ["-m", "entoscope", "tokens", "Hello there", *model],
            "`entoscope lens`, 6 tokens": ["-m", "entoscope", "lens", "The capital of France is", *model],
            "the same by a TransformerLens script": ["-c", PEER_PROCESS, setting.name, str(bridge_tokens)],
            "`entoscope patch`, 6 tokens": ["-m", "entoscope", "patch", *capitals, "--target", " Paris", *model],
            "`entoscope record`, 2 prompts": ["-m", "entoscope", "record", "prompts.txt", "two", "--overwrite", *model],
            "`entoscope run`, 144 rows": ["-m", "entoscope", "run", examples, "head_logit_lens", *model],
        }.items():
            command = [sys.executable, *arguments]
            runs = [
                seconds(lambda c=command: subprocess.run(c, cwd=folder, check=True, capture_output=True))
                for _ in range(3)
            ]
            row(title, show(statistics.median(runs)))
