"""Text as users put it to a masked model or an encoder-decoder, which cannot just be cut into windows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from entoscope.errors import argument, require_count
from entoscope.fitting.sampling import draw_tokens
from entoscope.fitting.states import Example, checked_sequence
from entoscope.model.batching import batches
from entoscope.model.generation import Steps, can_cache, continued
from entoscope.model.inputs import checked_ids, required_encoder
from entoscope.model.interface import Model
from entoscope.text.encoder import Encoder
from entoscope.text.frames import Frame
from entoscope.text.reader import each_prompt
from entoscope.text.windows import windows

T = TypeVar("T")

_MASKED_SHARE = 0.15  # as BERT was trained
_MOST_SAID = 32  # tokens of an answer
_PROMPTS_AT_ONCE, _TOKENS_AT_ONCE = 128, 8192


def framed_prompts(model: Model, texts: Any, encoder: Encoder | None, window: int) -> Iterator[np.ndarray]:
    """Each string alone, with its special tokens, in as many windows as it needs. Ids and chats are left whole."""
    frame = encoder.vocabulary.frame if encoder else Frame([], [])
    added = len(frame.opening + frame.closing)
    if (room := min(require_count("window", window, 2), model.context) - added) < 1:
        raise ValueError(f"{argument('window', window)} leaves no room beside {added} special tokens. Raise it.")
    for index, prompt in enumerate(each_prompt(texts, running=True)):
        if isinstance(prompt, str):
            prompt = prompt.rstrip("\r\n") if prompt.strip() else ""  # as `record` reads a file's lines
        for ids, is_text in windows([prompt], required_encoder(model, encoder), room):
            if len(ids):
                yield checked_sequence(model, np.array(frame.around(ids.tolist())) if is_text else ids, index)


def examples_from(
    model: Model, prompts: Iterable[np.ndarray], encoder: Encoder | None, seed: int, most_tokens: int | None
) -> Iterator[Example]:
    """As many as it takes to reach `most_tokens`. Those of a masked model are read at their masks."""
    examples = _masked(model, prompts, encoder, seed) if model.kind == "masked" else _answered(model, prompts, seed)
    return until(most_tokens, examples, lambda example: len(example.ids))


def until(most_tokens: int | None, items: Iterable[T], length: Callable[[T], int]) -> Iterator[T]:
    """None is cut short, which would lose its closing tokens."""
    total = 0
    for item in items:
        yield item
        if most_tokens is not None and (total := total + length(item)) >= most_tokens:
            return


def _masked(model: Model, prompts: Iterable[np.ndarray], encoder: Encoder | None, seed: int) -> Iterator[Example]:
    """A prompt that has masks of its own gets no more. One with nothing to mask is left out."""
    if encoder is None or (mask := encoder.mask) is None:
        raise ValueError(
            f"Lenses on {model.name!r} are fitted and measured at masks, and no tokenizer with a mask token was found "
            "for it. Pass its own as tokenizer=."
        )
    checked_ids(model, np.array([mask]), "The tokenizer's mask")
    random = np.random.default_rng(seed)
    for ids in prompts:
        masked = ids.copy()
        if mask not in ids and len(ordinary := np.flatnonzero(~np.isin(ids, encoder.vocabulary.special_ids))):
            masked[random.choice(ordinary, max(round(_MASKED_SHARE * len(ordinary)), 1), replace=False)] = mask
        if mask in masked:
            yield Example(masked, targets=np.where(masked == ids, -1, ids), read=np.flatnonzero(masked == mask))


def _answered(model: Model, prompts: Iterable[np.ndarray], seed: int) -> Iterator[Example]:
    """The decoder's start, and what it goes on to say at temperature 1."""
    generator, prompts, start = torch.Generator().manual_seed(seed), iter(prompts), model.decoder_start
    count, cached = min(_MOST_SAID, model.context - len(start)), not model.hooks and can_cache(model)
    while sources := list(itertools.islice(prompts, _PROMPTS_AT_ONCE)):
        reading, said = model.reading(sources), dict[int, np.ndarray]()
        for group in batches(reading, np.full(len(sources), len(start) + count), None, _TOKENS_AT_ONCE):
            steps = Steps(reading, (), cached=cached, prompts=group)
            found = continued(reading, [start] * len(group), count, steps, lambda x, _: draw_tokens(x, generator))
            said |= zip(group, found, strict=True)
        yield from (Example(said[i], source) for i, source in enumerate(sources))
