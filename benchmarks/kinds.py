"""The logit lens on an encoder-decoder and a masked encoder, which TransformerLens's lens refuses."""

import functools
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

import entoscope as es
from benchmarks import harness
from benchmarks.setting import CHUNK_SIZES, Setting
from benchmarks.stream import read

TOKENS = 256


def main(setting: Setting) -> None:
    harness.race_header(f"Other kinds of model: {TOKENS} tokens x every layer", "plain `transformers`")
    for name in ("google/flan-t5-small", "google-bert/bert-base-cased"):
        one(name, setting.text[: 20 * TOKENS])


def one(name: str, text: str) -> None:
    model, tokenizer = es.load(name, device="cpu"), transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    answers = None if model.kind == "masked" else ids[:, 1:].tolist()
    states, unembed = _masked(name, ids) if answers is None else _encoder_decoder(name, ids)

    def theirs(size: int) -> Tensor:
        return torch.cat([unembed(part).softmax(1).topk(5).values for part in states().split(size)])

    def ours() -> object:
        return read(es.record(model, ids, answers=answers))()

    harness.race(name, ours, [functools.partial(theirs, size) for size in CHUNK_SIZES])


def _masked(name: str, ids: Tensor) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    return lambda: torch.cat(model.bert(ids, output_hidden_states=True).hidden_states[1:]).flatten(0, 1), model.cls


def _encoder_decoder(name: str, ids: Tensor) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
    """The encoder reads `ids`, and the decoder as many tokens."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    said = torch.cat([torch.tensor([[model.config.decoder_start_token_id]]), ids[:, 1:]], dim=1)

    def states() -> Tensor:
        read = model.encoder(ids).last_hidden_state
        *earlier, last = model.decoder(said, encoder_hidden_states=read, output_hidden_states=True, use_cache=False)[1][
            1:
        ]
        return torch.cat([model.decoder.final_layer_norm(torch.cat(earlier)), last]).flatten(0, 1)

    return states, model.lm_head
