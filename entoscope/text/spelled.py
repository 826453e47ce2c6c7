"""A prompt as the bytes that its tokens spell, so that a text can be traced to tokens with no tokenizer."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import xarray as xr

from entoscope.text.labels import token_bytes


class Spelled(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    special: np.ndarray
    given: int  # the tokens that come before any answer or generated text
    adds_space: bool  # whether a space at the start may be the tokenizer's own, as in SentencePiece

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The first and last token of each occurrence: those in the prompt as it was given, if it has any."""
        pieces, wanted = list(map(token_bytes, self.labels, self.ids.tolist())), text.encode(errors="surrogatepass")
        whole, edges = b"".join(pieces), np.array([0, *itertools.accumulate(map(len, pieces))])
        opening = edges[self.special.argmin()] if self.adds_space and text.startswith(" ") else None
        ranked: dict[tuple[bool, bool], list[tuple[int, int]]] = {}
        start = -1
        while (start := whole.find(wanted, start + 1)) >= 0:
            end = start + len(wanted)
            first, last = (np.searchsorted(edges, [start, end - 1], side="right") - 1).tolist()
            # The "end" in <|endoftext|> is not a word of the prompt.
            if not (self.special[first] and start > edges[first]) and not (
                self.special[last] and end < edges[last + 1]
            ):
                ranked.setdefault((last >= self.given, start == opening), []).append((first, last))
        return ranked[min(ranked)] if ranked else []

    def shown(self) -> str:
        labels = self.labels if len(self.labels) <= 200 else [*self.labels[:100], "...", *self.labels[-100:]]
        return "'" + "|".join(labels) + "'"


def spelled_rows(tokens: xr.Dataset) -> list[Spelled]:
    """From the result of `tokenize`, over `(prompt, position)`."""
    names = ("token", "str_token", "special", "start", "end")
    columns = [tokens[name].transpose("prompt", "position").values for name in ("attention_mask", *names)]
    rows = []
    for mask, *padded in zip(*columns, strict=True):
        ids, labels, special, start, end = map(functools.partial(np.compress, mask), padded)
        adds_space = False
        if not special.all():  # an added space takes up no character of the text
            i = special.argmin()
            width = min([end[i], *start[i + 1 : i + 2][~special[i + 1 : i + 2] & (labels[i] == " ")]])
            spelling = token_bytes(labels[i], ids[i]).decode(errors="replace")
            adds_space = width - end[:i].max(initial=0) < len(spelling)
        rows.append(Spelled(ids, labels, special, len(ids), adds_space))
    return rows
