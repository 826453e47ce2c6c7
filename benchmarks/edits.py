"""Edits, gradients, generation and the tools around them, each beside plain `transformers` or a floor."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
import torch
import transformers
import xarray as xr
import zarr
from torch import Tensor

import entoscope as es
from benchmarks import harness
from benchmarks.harness import Work, against, agree, header, medians, row, show
from benchmarks.product import on_our_product
from benchmarks.setting import Setting
from benchmarks.stream import read

SIZES = (1, 12), (16, 96)  # prompts and tokens
Line = tuple[str, Work, str, Work | None]  # ours, and what it is set against


def main(setting: Setting) -> None:
    harness.race_header("Against hooks on the plain model", "plain `transformers`")
    plain = transformers.AutoModelForCausalLM.from_pretrained(setting.name).eval().requires_grad_(False)
    for size in SIZES:
        passes(setting, plain, setting.tokens(*size))
    header(
        "Zeroing each head of other kinds", "work", "entoscope", "a hook loop", "speed-up", "on our product", "speed-up"
    )
    for name in ("google/flan-t5-small", "google-bert/bert-base-cased"):
        other_kind(name, setting.text)
    header("Tools", "function", "1 prompt of 12 tokens", "16 of 96", "the same from a store", "a floor for the 16")
    with tempfile.TemporaryDirectory() as folder:
        cases = [(SIZES[0], None), (SIZES[1], None), (SIZES[1], Path(folder, "store"))]
        for lines in zip(
            *(tools(setting, setting.tokens(*size), store, Path(folder)) for size, store in cases), strict=True
        ):
            name, _, what, least = lines[1]
            times = list(map(show, medians([*(line[1] for line in lines), *filter(None, [least])], 3, 0.3)))
            row(name, *times[:3], f"{what}: {times[3]}" if least else "")
        array = zarr.open_array(Path(folder, "store/activations/resid.post/activation"))
        row("plain zarr, reading the first line's array", "", "", show(*medians([lambda: array[:]])), "")


def passes(setting: Setting, plain: transformers.PreTrainedModel, tokens: Tensor) -> None:
    model, size, blocks = setting.model, "{} x {} tokens".format(*tokens.shape), plain.base_model.h
    vector = torch.linspace(-1, 1, model.d_model)

    def steered() -> Tensor:
        with blocks[5].register_forward_hook(lambda module, args, output: output + vector):
            return torch.stack(
                plain.base_model(tokens, output_hidden_states=True, use_cache=False).hidden_states[:-1], 1
            )

    def recorded() -> xr.DataArray:
        cache = es.record(model, tokens, "resid.pre", add=es.place(vector, "resid.post", layer=5))
        return es.activations(cache, "resid.pre")

    harness.race(
        f"`record` with an edit, {size}",
        lambda: recorded()[:, -1],
        [lambda: steered()[:, -1]],
        tolerance=2e-2,
        rounds=3,
    )
    setting.floor("the same", recorded, (tokens.numel(), 0))

    def autograd() -> Tensor:
        with torch.enable_grad():
            inputs = plain.get_input_embeddings()(tokens).requires_grad_()
            output = plain.base_model(inputs_embeds=inputs, output_hidden_states=True, use_cache=False)
            metric = output.last_hidden_state[:, -1] @ plain.lm_head.weight[[6342, 10598]].T
            return torch.stack(torch.autograd.grad((metric[:, 0] - metric[:, 1]).sum(), output.hidden_states[:-1]), 1)

    def slopes() -> xr.DataArray:
        cache = es.record(model, tokens, "resid.pre", gradients_of={"target": 6342, "versus": 10598})
        return es.gradients(cache, "resid.pre")

    harness.race(f"`record` with gradients, {size}", slopes, [autograd], tolerance=1e-2, rounds=3)
    setting.floor("the same", slopes, *[(tokens.numel(), 0)] * 2)

    def continued() -> xr.DataArray:
        return es.generate(model, tokens, 16).token

    options = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": 0, "attention_mask": torch.ones_like(tokens)}
    theirs = [lambda: plain.generate(tokens, **options)[:, -16:]]
    harness.race(f"`generate`, 16 more after {size}", continued, theirs, rounds=3)
    setting.floor("the same", continued, (tokens.numel(), len(tokens)), *[(len(tokens), len(tokens))] * 15)


def other_kind(name: str, text: str) -> None:
    """The loop is timed on one head of each layer, and unembeds only where the metric is."""
    model, tokenizer = es.load(name, device="cpu"), transformers.AutoTokenizer.from_pretrained(name)
    texts = [text[i : i + 400] for i in range(0, 3200, 400)]
    ids, target = tokenizer(texts, truncation=True, max_length=20, return_tensors="pt").input_ids, 1000
    logits: Callable[[], Tensor]
    if model.kind == "masked":
        ids[:, 10] = tokenizer.mask_token_id
        plain = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
        site, outputs = "attn.z", [block.attention.output.dense for block in plain.bert.encoder.layer]
        logits = lambda: plain.cls(plain.bert(ids)[0][:, 10])  # noqa: E731
    else:
        plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
        site, outputs = "cross.z", [block.layer[1].EncDecAttention.o for block in plain.decoder.block]
        inputs = {"encoder_outputs": plain.encoder(ids), "decoder_input_ids": torch.zeros_like(ids[:, :1])}
        logits = lambda: plain(**inputs, use_cache=False).logits[:, 0]  # noqa: E731

    def without_first_head(module: torch.nn.Module) -> Tensor:
        kept = torch.arange(module.in_features) >= module.in_features // model.n_heads
        with module.register_forward_pre_hook(lambda _, args: args[0] * kept):
            return logits().log_softmax(1)[:, target]

    def ours() -> xr.DataArray:
        return es.patch(model, ids, replace=es.place(0, site), over=["layer", "head"], target=target).patched

    def theirs() -> Tensor:
        return torch.stack(list(map(without_first_head, outputs)), 1)

    agree(ours()[..., 0], theirs(), 1e-3)
    own, *peers = medians([ours, theirs, on_our_product(theirs)], 3)
    row(
        f"{name}, `{site}`, 8 prompts of 20 tokens", show(own), *against(own, *(time * model.n_heads for time in peers))
    )


def tools(setting: Setting, tokens: Tensor, store: Path | None, folder: Path) -> Iterator[Line]:
    model, count = setting.model, len(tokens)
    asked = {"answers": " the end", "gradients_of": {"target": 6342}, "store": store}
    cache = es.record(model, tokens, ["resid.post", "attn.z"], **asked)
    x, z = es.activations(cache, "resid.post"), es.activations(cache, "attn.z")
    held, last = x.compute().values, functools.partial(es.activations, cache, "resid.post", position=-1)
    yield "`activations`, packed", lambda: es.activations(cache, "resid.post", packed=True).values, "a copy", held.copy
    yield "`gradients`", lambda: es.gradients(cache, "resid.post").values, "a copy", held.copy
    yield "`place`", lambda: es.place(x.isel(layer=3), "resid.post", layer=5).values, "", None
    yield "`answer_tokens`", lambda: es.answer_tokens(cache), "", None
    words = [re.findall("[a-z]+", model.own_tokenizer().decode(ids))[-1] for ids in tokens]
    yield "`find`", lambda: es.find(cache, words, occurrence=0), "", None
    yield "`word_starts`", lambda: es.word_starts(cache, ["Paris"] * count), "", None
    yield "`token_directions`", lambda: es.token_directions(cache, " Paris"), "", None
    top1 = functools.partial(es.logit_lens, cache=cache, measures="top1")
    yield "a lens with `top1`, last position", lambda: top1(last()), "with none", read(cache, position=-1)
    result = top1(x.isel(layer=[5, 11]), targets=6342)
    yield "`prediction_depth`", lambda: es.prediction_depth(result), "", None
    yield "`top_contexts`, a layer", lambda: es.top_contexts(x.isel(layer=6), cache), "", None
    sweep = functools.partial(es.patch, model, tokens.flip(1), over="head", target=6342)
    edit = z.isel(layer=11, position=slice(tokens.shape[1]))
    once = functools.partial(es.record, model, tokens, layer=0)
    yield "`patch`, the last layer's heads", lambda: sweep(replace=edit), "one pass", once
    effects, shades = sweep(replace=edit), result.probability.isel(layer=0, top=0)
    yield "`plot_effects`", lambda: es.plot_effects(effects), "", None
    yield "`plot_text`", lambda: es.plot_text(shades), "", None
    lines = es.at_position(result, -1)
    yield "`plot_trajectory`, a mean", lambda: es.plot_trajectory(lines, mean="prompt"), "", None
    table = folder / f"{count}.csv"
    pd.DataFrame({"text": words * 1000, "id": 1}).to_csv(table, index=False)
    yield (
        "`read_prompts`, 1,000 lines a prompt",
        lambda: list(es.read_prompts(table)),
        "pandas",
        lambda: pd.read_csv(table),
    )
