"""`top_contexts` for every neuron of a layer, against reading the store. The store is synthetic."""

import tempfile

import numpy as np
import torch
import transformers
import xarray as xr
import zarr

import entoscope as es
from benchmarks.harness import against, agree, header, medians, peak_megabytes, row, show
from benchmarks.setting import Setting

NEURONS, TOP_K, ROWS_AT_ONCE = 3072, 20, 1024


def write_store(folder: str, tokens: int) -> None:
    """A random one-layer model with as many neurons as gpt2, on random prompts as uneven as sentences."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 0.6, tokens // 2).clip(2, 128).astype(int)
    ends = np.cumsum(lengths)
    prompts = np.split(rng.integers(0, 1000, tokens), ends[ends < tokens])
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_inner": NEURONS, "vocab_size": 1000}
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    es.record(model, prompts, "mlp.post", store=folder, final_state=False)


def stored(folder: str) -> xr.Variable:
    return es.open_cache(folder)["activations/mlp.post"].variables["activation"]


def read(folder: str) -> None:
    """The store's own array, a block at a time, with nothing done to it."""
    values = stored(folder)
    for start in range(0, values.sizes["row"], ROWS_AT_ONCE):
        values.isel(row=slice(start, start + ROWS_AT_ONCE)).load()


def by_hand(folder: str) -> torch.Tensor:
    """Plain zarr and a running `topk`, which finds the values and no contexts."""
    array, best = zarr.open_array(f"{folder}/activations/mlp.post/activation"), torch.empty(0, NEURONS)
    for start in range(0, array.shape[1], 4 * ROWS_AT_ONCE):
        best = torch.cat([best, torch.from_numpy(array[0, start : start + 4 * ROWS_AT_ONCE])]).topk(TOP_K, 0).values
    return best


def contexts(folder: str, packed: bool) -> xr.Dataset:
    cache = es.open_cache(folder)
    return es.top_contexts(es.activations(cache, "mlp.post", layer=0, packed=packed), cache, top_k=TOP_K)


def measure(tokens: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_store(folder, tokens)
        expected = -np.sort(-stored(folder).isel(layer=0, neuron=7).values)[:TOP_K]
        works = {"padded": lambda: contexts(folder, False), "packed": lambda: contexts(folder, True)}
        for work in works.values():
            agree(work()["value"].sel(neuron=7), expected, 0)
        agree(by_hand(folder)[:, 7], expected, 0)
        reading, peer, *times = medians([lambda: read(folder), lambda: by_hand(folder), *works.values()], 3)
        for (name, work), time in zip(works.items(), times, strict=True):
            row(
                f"{tokens:,}",
                name,
                show(time),
                *against(time, peer),
                show(reading),
                f"{time / reading:.2f}x",
                f"{peak_megabytes(work):.0f}",
            )


def main(setting: Setting) -> None:
    title = f"`top_contexts` for {NEURONS:,} neurons, over a synthetic store"
    header(
        title,
        "tokens",
        "array",
        "time",
        "zarr and `topk`",
        "speed-up",
        "reading the store",
        "against reading",
        "peak MB",
    )
    for tokens in (25_000, 100_000):
        measure(tokens)
