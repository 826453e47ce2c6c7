"""Every form of `prompts`, as one array of token ids for each prompt."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
import xarray as xr

from entoscope.errors import argument
from entoscope.kernels.devices import as_array
from entoscope.text.encoder import USUAL_MASKS, Encoder
from entoscope.text.frames import Frame

_FORMS = "Give a string, token ids or a chat, or a list of those."
_BYTES = bytes | bytearray | memoryview  # NumPy and `iter` would make token ids of them


def split_prompts(prompts: Any) -> Iterator[Any]:
    """The texts, records or sequences of token ids in `prompts`, read lazily. Padded batches lose their padding."""
    if isinstance(prompts, xr.Dataset) and {"token", "attention_mask"} <= set(prompts):
        padded = _with_positions(prompts[["token", "attention_mask"]])
        return _unpadded(padded["token"].values, padded["attention_mask"].values)
    if isinstance(prompts, xr.DataArray) and "position" in (*prompts.dims, *prompts.coords):
        ids = _with_positions(prompts)
        if "prompt_length" in ids.coords:  # as in the `token` that tokenize gives
            inside = (-ids["prompt_length"] <= ids["position"]) & (ids["position"] < ids["prompt_length"])
            return _unpadded(ids.values, inside.transpose(*ids.dims).values)
        prompts = ids
    if isinstance(prompts, Mapping) and {"input_ids", "attention_mask"} <= set(prompts):
        return _unpadded(prompts["input_ids"], prompts["attention_mask"])
    if isinstance(prompts, str):
        return iter([prompts])
    if isinstance(prompts, torch.Tensor | xr.DataArray | np.ndarray):
        prompts = np.atleast_1d(as_array(prompts))
    if isinstance(prompts, _BYTES | Mapping | set | frozenset) or not isinstance(prompts, Iterable):
        raise ValueError(
            f"A value of type {type(prompts).__name__} cannot be read as prompts. Give a string, token ids, a chat, a "
            "list of those or of records, one table, or a Path."
        )
    items = iter(prompts)
    head = list(itertools.islice(items, 1))
    if head and isinstance(head[0], Integral):
        return iter([[*head, *items]])
    return itertools.chain(head, items)


def _with_positions(tokens: Any) -> Any:
    """`position` as the last dimension, even if a single one was selected."""
    return (tokens if "position" in tokens.dims else tokens.expand_dims("position")).transpose(..., "position")


def encode_prompts(
    prompts: Iterable[Any],
    encoder: Callable[[], Encoder],
    *,
    prepend_bos: bool | None,
    default_bos: bool,
    kind: str = "decoder",
) -> Iterator[np.ndarray]:
    """Token ids for each prompt. Ids are taken as given."""
    items = iter(prompts)
    while batch := list(itertools.islice(items, 1024)):
        texts = {i: text for i, item in enumerate(batch) if (text := as_text(item, encoder)) is not None}
        encodings = dict(zip(texts, encoder().vocabulary.encode(list(texts.values())), strict=True)) if texts else {}
        frames: dict[bool, Frame] = {}
        for i, item in enumerate(batch):
            if i not in encodings:
                yield as_ids(item)
                continue
            if kind == "masked":
                _refuse_foreign_mask(texts[i], encodings[i].ids, encoder())
            plain = isinstance(item, str)
            if plain not in frames:
                frames[plain] = choose_frame(encoder(), kind, plain, prepend_bos, default_bos)
            yield np.array(frames[plain].around(encodings[i].ids), dtype=np.int64)


def _refuse_foreign_mask(text: str, ids: list[int], encoder: Encoder) -> None:
    typed = next((mask for mask in USUAL_MASKS if mask in text), None)
    if typed and encoder.mask is not None and encoder.mask not in ids:
        raise ValueError(
            f"{text[:80]!r} holds {typed!r}, which is plain text to this tokenizer. Write its own mask token, "
            f"{encoder.vocabulary.label(encoder.mask)!r}; to mean the text itself, give token ids."
        )


def as_text(prompt: Any, encoder: Callable[[], Encoder]) -> str | None:
    """The text of a string or a chat; None for anything else."""
    if isinstance(prompt, str):
        return str(prompt)
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return encoder().render(prompt)
    return None


def choose_frame(encoder: Encoder, kind: str, plain: bool, prepend_bos: bool | None, default_bos: bool) -> Frame:
    """What goes around a `plain` text, or else a chat, whose template writes its own special tokens."""
    if kind != "decoder":
        return encoder.vocabulary.frame if plain else Frame([], [])
    wanted = plain and default_bos and encoder.has_bos if prepend_bos is None else prepend_bos
    return Frame([encoder.bos] if wanted else [], [])


def refuse_bos(kind: str, prepend_bos: bool | None) -> None:
    if kind != "decoder" and prepend_bos is not None:
        raise ValueError(
            f"{argument('prepend_bos', prepend_bos)} has no meaning for this {kind} model, whose texts get the "
            "tokenizer's own special tokens. Leave it out; to choose every token yourself, give token ids."
        )


def with_bos(ids: list[int], bos: int | None) -> list[int]:
    return Frame([] if bos is None else [bos], []).around(ids)


def as_ids(prompt: Any) -> np.ndarray:
    try:
        ids = as_array(prompt)
        if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size) and not isinstance(prompt, _BYTES):
            return ids.astype(np.int64)
    except ValueError:  # ragged
        pass
    raise ValueError(f"{repr(prompt)[:80]} is not a prompt. {_FORMS}")


def _unpadded(tokens: Any, masks: Any) -> Iterator[np.ndarray]:
    if len(tokens) and as_array(tokens[0]).ndim == 0:
        tokens, masks = [tokens], [masks]
    return (as_array(row)[as_array(mask).astype(bool)] for row, mask in zip(tokens, masks, strict=True))
