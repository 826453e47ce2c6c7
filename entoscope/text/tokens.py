"""Texts as labelled, padded tokens, and back."""

import itertools
from typing import Any, Literal

import numpy as np
import xarray as xr

from entoscope.errors import is_integer
from entoscope.internals.of_xarray import text_variable
from entoscope.text.encoder import CacheEncoder, Encoder, encoder_of
from entoscope.text.frames import Frame
from entoscope.text.prompts import as_ids, as_text, choose_frame, split_prompts
from entoscope.text.reader import each_prompt

Side = Literal["left", "right"]

_ROLES = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")


def token_table(
    encoder: Encoder,
    texts: Any,
    padding_side: Side,
    prepend_bos: bool | None,
    default_bos: bool,
    append_eos: bool,
    kind: str = "decoder",
) -> xr.Dataset:
    """`tokenize`, once the model's kind and its rule for the BOS are known."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side={padding_side!r} is unknown. Use 'left' or 'right'.")
    eos = [encoder.eos] if append_eos else []
    prompts = list(each_prompt(texts))
    strings = [text for prompt in prompts if (text := as_text(prompt, lambda: encoder)) is not None]
    if not prompts or len(strings) < len(prompts):
        raise ValueError(f"{repr(texts)[:60]} is not text to tokenize. Give a string or a chat, or a list of them.")
    encodings = encoder.vocabulary.encode(strings, offsets=True)
    ids = [encoding.ids for encoding in encodings]
    chosen = (choose_frame(encoder, kind, plain, prepend_bos, default_bos) for plain in (False, True))
    frames = [Frame(opening, Frame([], eos).around(closing)) for opening, closing in chosen]
    added = [part for p, row in zip(prompts, ids, strict=True) for part in frames[isinstance(p, str)].missing(row)]
    before, after = np.fromiter(map(len, added), np.int64).reshape(-1, 2).T
    counts = np.array([len(row) for row in ids])
    lengths = before + counts + after
    width = int(lengths.max())
    first = width - lengths if padding_side == "left" else np.zeros_like(lengths)

    place = np.arange(width)
    mask = (place >= first[:, None]) & (place < (first + lengths)[:, None])
    written = (place >= (first + before)[:, None]) & (place < (first + before + counts)[:, None])
    token = np.full(mask.shape, 0 if mask.all() else encoder.pad)
    token[written] = np.fromiter(itertools.chain.from_iterable(ids), np.int64)
    token[mask & ~written] = np.fromiter(itertools.chain.from_iterable(added), np.int64)
    spans = itertools.chain.from_iterable(itertools.chain.from_iterable(encoding.offsets for encoding in encodings))
    start, end = np.zeros((2, *mask.shape), np.int64)
    start[written], end[written] = np.fromiter(spans, np.int64).reshape(-1, 2).T
    special = ~written
    special[written] = np.isin(token[written], _special_ids(encoder))

    arrays = {"token": token, "str_token": encoder.vocabulary.labels(token), "attention_mask": mask}
    arrays |= {"special": special, "start": start, "end": end}
    coords = {"prompt": np.arange(len(ids)), "position": place - width * (padding_side == "left")}
    variables = {name: text_variable(("prompt", "position"), values) for name, values in arrays.items()}
    # What `find` needs, beside the labels.
    attrs = {"kind": kind} if kind != "decoder" else {}
    attrs |= {"word_rules": rules} if (rules := encoder.vocabulary.word_rules) else {}
    return xr.Dataset(variables, coords | {"prompt_length": ("prompt", lengths)}, attrs)


def _special_ids(encoder: Encoder) -> list[int]:
    return sorted({*encoder.source.all_special_ids, *encoder.vocabulary.special_ids})


def decode(tokenizer: Any, tokens: Any, *, skip_special: bool = False) -> xr.DataArray:
    """The text of each prompt, pads left out. `tokens` is the result of `tokenize`, or token ids.

    A BOS or EOS token is part of the text unless `skip_special` is set. `tokenizer` may be a cache.

    Example:
        >>> es.decode("gpt2", es.tokenize("gpt2", ["Hello world", "Hi"]), skip_special=True).values.tolist()
        ['Hello world', 'Hi']
    """
    encoder, labels = encoder_of(tokenizer), {}
    source = encoder.source
    if isinstance(tokens, xr.DataArray | xr.Dataset) and "prompt" in tokens.coords:
        labels = {"prompt": np.atleast_1d(tokens["prompt"].values)}
    rows = [as_ids(row) for row in split_prompts([tokens] if is_integer(tokens) else tokens)]
    # A pad that is also the EOS can be told from it only by a mask.
    ignored = [-1] if source.pad_token_id in (None, source.eos_token_id) else [-1, source.pad_token_id]
    rows = [row[~np.isin(row, ignored)] for row in rows]
    size = encoder.vocabulary.size
    if outside := [token for row in rows for token in row[(row < 0) | (row >= size)][:1]]:
        raise ValueError(f"Token {outside[0]} is outside this tokenizer. Use ids from 0 to {size - 1}.")
    texts = encoder.vocabulary.tokenizer.decode_batch([row.tolist() for row in rows], skip_special_tokens=skip_special)
    return xr.DataArray(np.array(texts, dtype=object), labels or {"prompt": np.arange(len(texts))}, "prompt", "text")


def vocabulary(tokenizer: Any) -> xr.DataArray:
    """The label of every token, over `vocab`.

    Example:
        >>> labels = es.vocabulary("gpt2")
        >>> labels.size, labels.sel(vocab=6342).item()
        (50257, ' Paris')
    """
    known = encoder_of(tokenizer).vocabulary
    labels = text_variable(("vocab",), known.first_labels(known.size))
    return xr.DataArray(labels, {"vocab": np.arange(known.size)}, name="str_token")


def special_tokens(tokenizer: Any) -> xr.Dataset:
    """`token` and `str_token` for each `role` that the tokenizer has.

    Beside "bos", "eos", "pad" and "unk", a marker in the chat template has the role "chat <text>", and any other
    special token "other <text>".

    Example:
        >>> es.special_tokens("gpt2").token.to_series().to_dict()
        {'bos': 50256, 'eos': 50256, 'unk': 50256}
    """
    encoder = encoder_of(tokenizer)
    if isinstance(encoder, CacheEncoder):
        encoder.refuse("the roles of special tokens")
    roles = {role: token for role in _ROLES if (token := getattr(encoder.source, f"{role}_token_id")) is not None}
    template, named = str(encoder.source.chat_template or ""), set(roles.values())
    for token in _special_ids(encoder):
        label = encoder.vocabulary.label(token)
        if label in template or token not in named:
            roles[f"{'chat' if label in template else 'other'} {label}"] = token
    ids = np.array(list(roles.values()), dtype=np.int64)
    variables = {"token": ("role", ids), "str_token": ("role", encoder.vocabulary.labels(ids))}
    return xr.Dataset(variables, {"role": np.array(list(roles), dtype=object)})
