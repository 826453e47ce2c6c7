"""The special tokens around a text: a decoder's BOS, or those that an encoder's tokenizer adds."""

from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer


class Frame(NamedTuple):
    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Frame":
        """What the tokenizer itself puts around one text."""
        encoding = tokenizer.encode("a")
        own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return cls(encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else cls([], [])

    def missing(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """What must go before and after `ids`. A part that was typed is not doubled."""
        opening, closing = self
        return [] if ids[: len(opening)] == opening else opening, [] if self._closes(ids) else closing

    def around(self, ids: list[int]) -> list[int]:
        before, after = self.missing(ids)
        return before + ids + after

    def truncated(self, ids: np.ndarray, length: int) -> np.ndarray:
        """The start of `ids`, and the closing tokens if it has them."""
        kept = len(self.closing) * self._closes(ids.tolist())
        return np.concatenate([ids[: length - kept], ids[len(ids) - kept :]])

    def _closes(self, ids: list[int]) -> bool:
        return ids[len(ids) - len(self.closing) :] == self.closing
