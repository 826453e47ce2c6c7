"""What goes into a pass, and how its activations are reached."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from entoscope.sites import Site


class Batch(NamedTuple):
    """The tokens of one pass, and which prompt and position each is."""

    tokens: Int[Tensor, "batch position"]
    prompts: Int[np.ndarray, " batch"]
    positions: Int[np.ndarray, "batch position"]  # -1 on padding

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], prompts: Any = None, *, on_left: bool = False) -> "Batch":
        """Whole sequences. Padding repeats a token of its own row, which the model is sure to be able to embed."""
        lengths = np.array([[len(ids)] for ids in sequences])
        columns = np.arange(lengths.max()) - (lengths.max() - lengths) * on_left
        index = np.cumsum(lengths)[:, None] - lengths + columns.clip(0, lengths - 1)
        tokens = torch.from_numpy(np.concatenate(sequences, dtype=np.int64)[index])
        prompts = np.arange(len(sequences)) if prompts is None else np.asarray(prompts)
        return cls(tokens, prompts, np.where((columns >= 0) & (columns < lengths), columns, -1))


class Tap(NamedTuple):
    """`act` is shown the site's activation: `[batch, position, ...]`, or a pattern's `[batch, head, query, key]`.

    It returns None to read it, or the value that the model goes on with: another one, or one that keeps its gradient.
    """

    site: Site
    layer: int
    act: Callable[[Tensor, Batch], Tensor | None]
