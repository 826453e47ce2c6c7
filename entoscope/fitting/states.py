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


class Example(NamedTuple):
    """A sequence whose states are read."""

    ids: np.ndarray
    source: np.ndarray | None = None  # what an encoder-decoder's encoder reads
    targets: np.ndarray | None = None  # the token that each position should predict, or -1; by default, the next
    read: np.ndarray | None = None  # the positions that give a row; by default, all

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        return values if self.read is None else values[self.read]


def tokens_in(examples: Iterable[Example]) -> int:
    return sum(len(example.ids) for example in examples)


class States(NamedTuple):
    states: Float[Tensor, "state row d_model"]
    final: Float[Tensor, "row d_model"]
    examples: list[Example]  # whose positions the rows are, in order

    def targets(self) -> Int[Tensor, " row"]:
        """The token that each row should predict, or -1."""
        parts = [x.at_rows(np.append(x.ids[1:], -1) if x.targets is None else x.targets) for x in self.examples]
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(self.final.device)


class Replay:
    """Batches to go over again. As many as fit in 1 GB are kept, in float16, and the rest are run anew."""

    def __init__(self, model: Model, most_bytes: int = 10**9) -> None:
        self._model, self._room, self.tokens = model, most_bytes, 0
        self._batches: deque[tuple[list[Example], tuple[Tensor, Tensor, Tensor] | None]] = deque()

    def add(self, batch: States) -> None:
        self.tokens += tokens_in(batch.examples)
        self._room -= 2 * batch.states.numel() + 4 * batch.final.numel()
        kept = None
        if self._room >= 0:
            sizes = torch.linalg.vector_norm(batch.states, dim=-1, keepdim=True).clamp(min=1e-20) / 2**14
            narrow = torch.div(batch.states, sizes, out=torch.empty_like(batch.states, dtype=torch.float16))
            kept = narrow, sizes, batch.final
        self._batches.append((batch.examples, kept))

    def drain(self) -> Iterator[States]:
        while self._batches:
            examples, kept = self._batches.popleft()
            if kept is None:
                yield from residual_states(self._model, examples)
            else:
                narrow, sizes, final = kept
                yield States(narrow.float().mul_(sizes), final, examples)


def model_windows(
    model: Model, texts: Any, encoder: Encoder | None, window: int, most_tokens: int | None
) -> Iterator[tuple[np.ndarray, bool]]:
    """`windows`, checked against the model. It stops reading at `most_tokens`."""
    window, left = min(require_count("window", window, 2), model.context), most_tokens
    for index, (ids, is_text) in enumerate(windows(texts, required_encoder(model, encoder), window)):
        if len(ids):
            yield checked_sequence(model, ids, index, left), is_text
        if left is not None and (left := left - len(ids)) <= 0:
            return


def checked_sequence(model: Model, ids: np.ndarray, index: int, most_tokens: int | None = None) -> np.ndarray:
    if len(ids) > model.context:
        raise ValueError(
            f"Sequence {index} has {len(ids)} tokens, and the context of {model.name!r} holds {model.context}. "
            "Token ids are taken as given, so cut them into windows first."
        )
    return checked_ids(model, ids[:most_tokens], f"Sequence {index}")


def residual_states(model: Model, examples: Iterable[Example]) -> Iterator[States]:
    examples = iter(examples)
    while group := list(itertools.islice(examples, 256)):
        reading = model.reading([x.source for x in group if x.source is not None] or None)
        for batch in batches(reading, np.array([len(x.ids) for x in group]), None, most_tokens=BATCH_TOKENS):
            yield _states(reading, [group[i] for i in batch], None if reading.sources is None else batch)


def _states(model: Model, examples: list[Example], prompts: list[int] | None) -> States:
    batch = Batch.of([x.ids for x in examples], prompts)
    width = batch.tokens.shape[1]
    read = np.concatenate([i * width + x.at_rows(np.arange(len(x.ids))) for i, x in enumerate(examples)])
    is_whole = np.array_equal(read, np.arange(batch.tokens.numel()))
    kept = torch.empty((model.n_layers, len(read), model.d_model), dtype=torch.float32, device=model.device)

    def rows(value: Tensor) -> Tensor:
        return value.flatten(0, 1)[slice(None) if is_whole else torch.from_numpy(read).to(value.device)]

    def tap(layer: int) -> Tap:
        def keep(value: Tensor, batch: Batch) -> None:
            kept[layer] = rows(value)

        return Tap(BLOCK_INPUT, layer, keep)

    final = rows(model.run(batch, list(map(tap, range(model.n_layers))))).to(model.device, torch.float32)
    require_finite(model, kept, final)
    return States(kept, final, examples)


def require_finite(model: Model, *states: Tensor) -> None:
    if not all(each.sum().isfinite() for each in states):
        raise ValueError(f"{model.name!r} computed a state that is not finite. Load it in float32 or bfloat16.")
