"""Every residual state of a stream of text, a batch at a time, for fitting and evaluating lenses."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.errors import require_count
from entoscope.model.batching import batches
from entoscope.model.inputs import checked_ids, required_encoder
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_INPUT
from entoscope.text.encoder import Encoder
from entoscope.text.windows import windows

BATCH_TOKENS = 1024


class States(NamedTuple):
    states: Float[Tensor, "state row d_model"]
    final: Float[Tensor, "row d_model"]
    sequences: list[np.ndarray]  # whose tokens the rows are, in order

    def following(self) -> Int[Tensor, " row"]:
        """The next token, or -1."""
        tokens = np.concatenate([np.append(ids[1:], -1) for ids in self.sequences], dtype=np.int64)
        return torch.from_numpy(tokens).to(self.final.device)


class Replay:
    """Batches to go over again. As many as fit in 1 GB are kept, in float16, and the rest are run anew."""

    def __init__(self, model: Model, most_bytes: int = 10**9) -> None:
        self._model, self._room, self.tokens = model, most_bytes, 0
        self._batches: deque[tuple[list[np.ndarray], tuple[Tensor, Tensor, Tensor] | None]] = deque()

    def add(self, batch: States) -> None:
        self.tokens += len(batch.final)
        self._room -= 2 * batch.states.numel() + 4 * batch.final.numel()
        kept = None
        if self._room >= 0:
            sizes = torch.linalg.vector_norm(batch.states, dim=-1, keepdim=True).clamp(min=1e-20) / 2**14
            narrow = torch.div(batch.states, sizes, out=torch.empty_like(batch.states, dtype=torch.float16))
            kept = narrow, sizes, batch.final
        self._batches.append((batch.sequences, kept))

    def drain(self) -> Iterator[States]:
        while self._batches:
            sequences, kept = self._batches.popleft()
            if kept is None:
                yield from residual_states(self._model, sequences)
            else:
                narrow, sizes, final = kept
                yield States(narrow.float().mul_(sizes), final, sequences)


def model_windows(
    model: Model, texts: Any, encoder: Encoder | None, window: int, most_tokens: int | None
) -> Iterator[tuple[np.ndarray, bool]]:
    """`windows`, checked against the model. It stops reading at `most_tokens`."""
    window, left = min(require_count("window", window, 2), model.context), most_tokens
    for index, (ids, is_text) in enumerate(windows(texts, required_encoder(model, encoder), window)):
        if len(ids) > model.context:
            raise ValueError(
                f"Sequence {index} has {len(ids)} tokens, and the context of {model.name!r} holds {model.context}. "
                "Token ids are taken as given, so cut them into windows first."
            )
        if len(ids):
            yield checked_ids(model, ids[:left], f"Sequence {index}"), is_text
        if left is not None and (left := left - len(ids)) <= 0:
            return


def residual_states(model: Model, sequences: Iterable[np.ndarray]) -> Iterator[States]:
    sequences = iter(sequences)
    while group := list(itertools.islice(sequences, 256)):
        for batch in batches(model, np.array([len(ids) for ids in group]), None, most_tokens=BATCH_TOKENS):
            yield _states(model, [group[i] for i in batch])


def _states(model: Model, sequences: list[np.ndarray]) -> States:
    batch = Batch.of(sequences)
    real = torch.from_numpy(batch.positions >= 0)
    is_padded = not real.all()
    kept = torch.empty((model.n_layers, int(real.sum()), model.d_model), dtype=torch.float32, device=model.device)

    def rows(value: Tensor) -> Tensor:
        return value[real.to(value.device)] if is_padded else value.flatten(0, 1)

    def tap(layer: int) -> Tap:
        def keep(value: Tensor, batch: Batch) -> None:
            kept[layer] = rows(value)

        return Tap(BLOCK_INPUT, layer, keep)

    final = rows(model.run(batch, list(map(tap, range(model.n_layers))))).to(model.device, torch.float32)
    require_finite(model, kept, final)
    return States(kept, final, sequences)


def require_finite(model: Model, *states: Tensor) -> None:
    if not all(each.sum().isfinite() for each in states):
        raise ValueError(f"{model.name!r} computed a state that is not finite. Load it in float32 or bfloat16.")
