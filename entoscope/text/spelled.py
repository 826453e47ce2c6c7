"""A prompt as the bytes that its tokens spell, so that a text can be traced to tokens with no tokenizer."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from entoscope.text.labels import token_bytes
from entoscope.text.wordpiece import piece_spelling, respelled


class Spelled(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    special: np.ndarray
    given: int  # the tokens that come before any answer or generated text
    adds_space: bool  # whether a space at the start may be the tokenizer's own, as in SentencePiece
    kind: str = "decoder"
    word_rules: str = ""

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The first and last token of each occurrence: those in the prompt as it was given, if it has any."""
        pieces = self._pieces()
        whole, edges = b"".join(pieces), np.array([0, *itertools.accumulate(map(len, pieces))])
        opening = edges[self.special.argmin()] if self.adds_space and text.startswith(" ") else None
        ranked: dict[tuple[bool, bool], list[tuple[int, int]]] = {}
        for start, end in self._matches(text, whole):
            first, last = (np.searchsorted(edges, [start, end - 1], side="right") - 1).tolist()
            # The "end" in <|endoftext|> is not a word of the prompt.
            if not (self.special[first] and start > edges[first]) and not (
                self.special[last] and end < edges[last + 1]
            ):
                ranked.setdefault((last >= self.given, start == opening), []).append((first, last))
        return ranked[min(ranked)] if ranked else []

    def _pieces(self) -> list[bytes]:
        pieces = list(map(token_bytes, self.labels, self.ids.tolist()))
        if not self.word_rules:
            return pieces
        return [
            piece if special else piece_spelling(self.word_rules, piece.decode()).encode()
            for piece, special in zip(pieces, self.special, strict=True)
        ]

    def _matches(self, text: str, whole: bytes) -> Iterator[tuple[int, int]]:
        if self.kind != "decoder" or self.word_rules:
            yield from (match.span(1) for match in re.finditer(self._pattern(text), whole))
            return
        start, wanted = -1, text.encode(errors="surrogatepass")
        while (start := whole.find(wanted, start + 1)) >= 0:
            yield start, start + len(wanted)

    def _pattern(self, text: str) -> bytes:
        """Spaces beside a special token do not count: `<mask>` swallows one, and T5 adds one after `<extra_id_0>`."""
        names = "|".join(map(re.escape, sorted(set(self.labels[self.special]), key=len, reverse=True)))
        parts = re.split(rf"\s*({names})\s*", text) if names else [text]  # every second one is special
        ending = ""
        if self.word_rules:  # no token holds a space, which marks only the edge of a word
            lead, ending = " " * parts[0][:1].isspace(), rf"(?: |$|{names or '$'})" * parts[-1][-1:].isspace()
            parts[::2] = [respelled(self.word_rules, part) for part in parts[::2]]
            parts[0] = parts[0] and lead + parts[0]
        body = r"\s*".join(map(re.escape, filter(None, parts))) or "(?!)"
        return f"(?=({body}){ending})".encode(errors="surrogatepass")

    def shown(self) -> str:
        labels = self.labels if len(self.labels) <= 200 else [*self.labels[:100], "...", *self.labels[-100:]]
        return "'" + "|".join(labels) + "'"


def spelled_rows(tokens: xr.Dataset) -> list[Spelled]:
    """From the result of `tokenize`, over `(prompt, position)`."""
    names = ("token", "str_token", "special", "start", "end")
    columns = [tokens[name].transpose("prompt", "position").values for name in ("attention_mask", *names)]
    rows, kind, rules = [], tokens.attrs.get("kind", "decoder"), tokens.attrs.get("word_rules", "")
    for mask, *padded in zip(*columns, strict=True):
        ids, labels, special, start, end = map(functools.partial(np.compress, mask), padded)
        adds_space = bool(rules)
        if not rules and not special.all():  # an added space takes up no character of the text
            i = special.argmin()
            width = min([end[i], *start[i + 1 : i + 2][~special[i + 1 : i + 2] & (labels[i] == " ")]])
            spelling = token_bytes(labels[i], ids[i]).decode(errors="replace")
            adds_space = width - end[:i].max(initial=0) < len(spelling)
        rows.append(Spelled(ids, labels, special, len(ids), adds_space, kind, rules))
    return rows
