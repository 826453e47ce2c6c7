"""What goes into a model beside a batch's tokens: a mask, or the prompts that an encoder-decoder's encoder reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from entoscope.model.taps import Batch
from entoscope.sites import Kind

_KEPT_NUMBERS = 2**24


class Sources:
    """The ids of each prompt. Its states are kept for a while, since a sweep or a continuation needs them again."""

    def __init__(self, ids: Sequence[np.ndarray]) -> None:
        self.ids, self.lengths = ids, np.array([len(each) for each in ids])
        self._states: dict[int, Tensor] = {}

    def encoded(self, encoder: Any, prompts: np.ndarray, *, keep: bool) -> Float[Tensor, "batch source d_model"]:
        """Padded on the right."""
        states, wanted = self._states if keep else {}, set(prompts.tolist())
        if new := sorted(wanted - states.keys()):
            if sum(map(Tensor.numel, states.values())) > _KEPT_NUMBERS:
                for prompt in states.keys() - wanted:
                    del states[prompt]
            found = encoder(**_masked(Batch.of([self.ids[i] for i in new]), encoder.device))[0]
            states |= {prompt: state[: self.lengths[prompt]] for prompt, state in zip(new, found, strict=True)}
        return pad_sequence([states[prompt] for prompt in prompts.tolist()], batch_first=True)


def sources_of(batch: Batch) -> tuple[Sources, np.ndarray]:
    """With the prompt of each row. The rows of a check have none, and all get the same few tokens."""
    if batch.sources is not None:
        return batch.sources, batch.prompts
    return Sources([np.array([5, 3, 6, 4])]), np.zeros_like(batch.prompts)


def plain_inputs(kind: Kind, batch: Batch, device: torch.device) -> dict[str, Any]:
    """As a `transformers` model takes them."""
    if kind == "masked":
        return _masked(batch, device)
    if kind == "decoder":
        return {"input_ids": batch.tokens.to(device), "use_cache": False}
    sources, prompts = sources_of(batch)
    given = _masked(Batch.of([sources.ids[prompt] for prompt in prompts]), device)
    return given | {"decoder_input_ids": batch.tokens.to(device), "use_cache": False}


def _masked(batch: Batch, device: torch.device) -> dict[str, Any]:
    return {"input_ids": batch.tokens.to(device), "attention_mask": batch.mask(device)}
