"""Every residual state of a stream of text, a batch at a time, for fitting and evaluating lenses."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from entoscope.errors import require_count
from entoscope.model.batching import batches
from entoscope.model.inputs import checked_ids, required_encoder
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_INPUT
from entoscope.text.encoder import Encoder
from entoscope.text.windows import windows


class States(NamedTuple):
    states: Float[Tensor, "state row d_model"]
    final: Float[Tensor, "row d_model"]
    following: Int[Tensor, " row"]  # the next token, or -1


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
        for batch in batches(model, np.array([len(ids) for ids in group]), None, most_tokens=1024):
            yield _states(model, [group[i] for i in batch])


def _states(model: Model, sequences: list[np.ndarray]) -> States:
    batch = Batch.of(sequences)
    real = torch.from_numpy(batch.positions >= 0)
    kept = torch.empty((model.n_layers, int(real.sum()), model.d_model), dtype=torch.float32, device=model.device)

    def tap(layer: int) -> Tap:
        def keep(value: Tensor, batch: Batch) -> None:
            kept[layer] = value[real.to(value.device)]

        return Tap(BLOCK_INPUT, layer, keep)

    final = model.run(batch, list(map(tap, range(model.n_layers))))
    final = final[real.to(final.device)].to(model.device, torch.float32)
    if not (kept.sum() + final.sum()).isfinite():
        raise ValueError(f"{model.name!r} computed a state that is not finite. Load it in float32 or bfloat16.")
    following = batch.tokens.roll(-1, 1).masked_fill(~functional.pad(real[:, 1:], (0, 1)), -1)
    return States(kept, final, following[real].to(model.device))
