"""Batches of prompts of like length.

They are padded on the right, where a causal model needs no mask: no position sees what comes after it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from entoscope.kernels.devices import sized_for
from entoscope.model.interface import Model

_MOST_TOKENS = {"cpu": 1024, "cuda": 16384}
_KEYS_PER_TOKEN = 8  # that a pass may copy in a layer
_MOST_PADDING = 0.1  # of a row, in a batch that is already a quarter full


def most_tokens_for(model: Model) -> int:
    """In one pass."""
    return sized_for(model.device, _MOST_TOKENS)


def most_growing_tokens(model: Model) -> int:
    """In the first pass of a continuation. It is more, since each later step reads all weights for only these rows."""
    return 4 * most_tokens_for(model)


def most_resumed_rows(model: Model, length: int) -> int:
    """In a pass that goes on from kept keys, which it copies for each row of this length."""
    return max(_KEYS_PER_TOKEN * most_tokens_for(model) // length, 1)


def batches(
    model: Model, lengths: np.ndarray, batch_size: int | None, most_tokens: int = 0, prompts: Any = slice(None)
) -> Iterator[list[int]]:
    """The indices of the sequences in each batch, longest first. The caller's hooks get each alone, in order.

    They are those of `prompts`, whose sources count towards their lengths.
    """
    if model.hooks:
        yield from ([index] for index in range(len(lengths)))
        return
    budget = most_tokens or most_tokens_for(model)
    lengths = lengths if model.sources is None else lengths + model.sources.lengths[prompts]
    switch = model.rotary_switch
    batch: list[int] = []
    for index in np.argsort(-lengths, kind="stable").tolist():
        if batch:
            longest, length = lengths[batch[0]], lengths[index]
            full = len(batch) >= (batch_size or budget // longest)
            wasteful = length < (1 - _MOST_PADDING) * longest and (len(batch) + 1) * longest > budget // 4
            if full or wasteful or length <= switch < longest:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch
