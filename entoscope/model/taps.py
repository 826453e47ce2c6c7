"""What goes into a pass, and how its activations are reached."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.sites import BLOCK_OUTPUT, Site

Deliver = Callable[[Tensor], Tensor | None]  # is shown an activation, and may return one in its place


class Batch(NamedTuple):
    """The tokens of one pass, and which prompt and position each is."""

    tokens: Int[Tensor, "batch position"]
    prompts: Int[np.ndarray, " batch"]  # -1 where that does not matter
    positions: Int[np.ndarray, "batch position"]  # -1 on padding
    sources: Any = None  # what an encoder read for each prompt; `Model.run` fills it in

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], prompts: Any = None, *, on_left: bool = False) -> "Batch":
        """Whole sequences. Padding repeats a token of its own row, which the model is sure to be able to embed."""
        lengths = np.array([[len(ids)] for ids in sequences])
        columns = np.arange(lengths.max()) - (lengths.max() - lengths) * on_left
        index = np.cumsum(lengths)[:, None] - lengths + columns.clip(0, lengths - 1)
        tokens = torch.from_numpy(np.concatenate(sequences, dtype=np.int64)[index])
        prompts = np.full(len(sequences), -1) if prompts is None else np.asarray(prompts)
        return cls(tokens, prompts, np.where((columns >= 0) & (columns < lengths), columns, -1))

    def mask(self, device: torch.device) -> Int[Tensor, "batch position"]:
        return torch.tensor(self.positions >= 0, dtype=torch.int64, device=device)


class Tap(NamedTuple):
    """`act` is shown the site's activation: `[batch, position, ...]`, or a pattern's `[batch, head, query, key]`.

    If it `writes`, it may return the value that the model goes on with. Taps at one place act in the order given.
    """

    site: Site
    layer: int
    act: Callable[[Tensor, Batch], Tensor | None]
    writes: bool = False


def first_block(site: Site, layer: int) -> int:
    """The first block that must run again after a write here."""
    return layer + (site == BLOCK_OUTPUT)


class Start(NamedTuple):
    """Where a pass begins, in place of the first block."""

    layer: int
    stream: Float[Tensor, "batch position d_model"]  # as the block before left it, ahead of any tap
    as_output: Callable[[Tensor], Any]  # a stream in the form that blocks return
