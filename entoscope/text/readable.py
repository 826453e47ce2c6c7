"""Token labels as running text."""

import bisect
import itertools
import re
from collections.abc import Sequence

from entoscope.text.labels import escape, token_bytes

_LOOSE_BYTE = re.compile(r"\\x[89a-f]")
_OPENING, _CLOSING = set("([{"), set(".,:;!?%)]}")


def readable(labels: Sequence[str], word_prefix: str = "") -> list[str]:
    """What each of these consecutive tokens adds to the text. `word_prefix` is WordPiece's `##`."""
    # Results of several models that were joined all have the first one's prefix, but WordPiece has no spaces.
    if word_prefix and not any(label.startswith(" ") for label in labels):
        # The first keeps any prefix, which shows that its word began earlier.
        return [*labels[:1], *(_spaced(label, before, word_prefix) for before, label in itertools.pairwise(labels))]
    return _whole_characters(labels) if any(map(_LOOSE_BYTE.search, labels)) else list(labels)


def _spaced(label: str, before: str, word_prefix: str) -> str:
    if label.startswith(word_prefix) and label != word_prefix:
        return label.removeprefix(word_prefix)
    return label if label in _CLOSING or before in _OPENING else " " + label


def _whole_characters(labels: Sequence[str]) -> list[str]:
    """A character goes to the token that holds its first byte."""
    pieces = [token_bytes(label, -1) for label in labels]
    ends, texts, at = list(itertools.accumulate(map(len, pieces))), [""] * len(pieces), 0
    for character in b"".join(pieces).decode(errors="surrogateescape"):
        texts[bisect.bisect_right(ends, at)] += character
        at += len(character.encode(errors="surrogateescape"))
    return list(map(escape, texts))
