"""Running text as windows of tokens, in bounded memory."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from entoscope.text.encoder import Encoder
from entoscope.text.prompts import encode_prompts
from entoscope.text.reader import each_prompt

_PIECE = 2**16  # characters tokenized at a time
_LAST_WORD_BREAK = re.compile(r".*\S(?= \S)", re.S)


def windows(texts: Any, encoder: Callable[[], Encoder], window: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Token ids, each with whether it was cut from text. Strings are joined and cut; ids and chats are left whole."""
    for is_text, run in itertools.groupby(each_prompt(texts, running=True), lambda item: isinstance(item, str)):
        if not is_text:
            yield from ((ids, False) for ids in encode_prompts(run, encoder, prepend_bos=None, default_bos=False))
            continue
        tokens = itertools.chain.from_iterable(encoder().vocabulary.encode([piece])[0].ids for piece in _pieces(run))
        while ids := list(itertools.islice(tokens, window)):
            yield np.array(ids), True


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    """The texts end to end, with a newline between two that would touch. Cuts fall before a space where they can."""
    held, last = "", "\n"
    for text in filter(None, texts):
        held += "" if last.isspace() else "\n"
        last = text[-1]
        for start in range(0, len(text), _PIECE):
            held += text[start : start + _PIECE]
            if len(held) >= _PIECE:
                cut = match.end() if (match := _LAST_WORD_BREAK.match(held)) else len(held)
                yield held[:cut]
                held = held[cut:]
    yield held
