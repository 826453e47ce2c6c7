"""Batches of prompts of like length.

They are padded on the right and need no mask: in a causal model no position sees what comes after it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from entoscope.kernels.devices import sized_for
from entoscope.model.live import LiveModel

_MOST_TOKENS = {"cpu": 1024, "cuda": 16384}
_MOST_PADDING = 0.1  # of a row, in a batch that is already a quarter full


def batches(model: LiveModel, lengths: np.ndarray, batch_size: int | None, most_tokens: int = 0) -> Iterator[list[int]]:
    """The indices of the prompts in each batch, longest first."""
    budget = most_tokens or sized_for(model.device, _MOST_TOKENS)
    # Long-context rotary embeddings switch their frequencies for a whole batch at this length.
    rotary = getattr(model.config, "rope_parameters", None) or {}
    switch = rotary.get("original_max_position_embeddings", 0) if rotary.get("rope_type") == "longrope" else 0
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


def pad(prompts: Sequence[np.ndarray]) -> Int[Tensor, "batch position"]:
    """Each prompt repeats its last token, which is sure to be one that the model can embed."""
    tokens = np.empty((len(prompts), max(map(len, prompts))), dtype=np.int64)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)], row[len(prompt) :] = prompt, prompt[-1]
    return torch.from_numpy(tokens)
