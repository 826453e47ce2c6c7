"""Finding the prompts that start alike, so that their start is run once."""

from collections.abc import Iterator, Sequence

import numpy as np

_COST = 128  # of a group's own passes, in tokens
_LEAST_SHARE = 0.1  # of a group's tokens, since each pass also copies the start's keys


def shared_starts(sequences: Sequence[np.ndarray]) -> Iterator[tuple[list[int], int]]:
    """Groups that are worth it, with the length of their start. Each member keeps a token of its own."""
    if sum(map(len, sequences)) <= _COST:
        return
    group: list[int] = []
    shared = 0
    for i in [*sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()), None]:
        common = 0 if i is None or not group else min(shared, _common(sequences[group[-1]], sequences[i]))
        saved = (len(group) - 1) * shared
        if i is not None and common and len(group) * common >= saved - _COST:
            group.append(i)
            shared = common
            continue
        if saved > max(_COST, _LEAST_SHARE * sum(len(sequences[member]) for member in group)):
            yield group, shared
        if i is not None:
            group, shared = [i], len(sequences[i]) - 1


def _common(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b)) - 1
    return int(np.append(a[:count] != b[:count], True).argmax())
