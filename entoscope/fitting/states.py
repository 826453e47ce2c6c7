"""Every residual state of a stream of text, a batch at a time, for fitting and evaluating lenses."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.errors import require_count
from entoscope.model.batching import batches, pad
from entoscope.model.forward import Sink, run
from entoscope.model.inputs import checked_ids, required_encoder
from entoscope.model.live import LiveModel
from entoscope.model.parameters import width
from entoscope.text.encoder import Encoder
from entoscope.text.windows import windows


class States(NamedTuple):
    states: Float[Tensor, "state row d_model"]
    final: Float[Tensor, "row d_model"]
    following: Int[Tensor, " row"]  # the next token, or -1


def model_windows(
    model: LiveModel, texts: Any, encoder: Encoder | None, window: int, most_tokens: int | None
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


def residual_states(model: LiveModel, sequences: Iterable[np.ndarray]) -> Iterator[States]:
    sequences = iter(sequences)
    while group := list(itertools.islice(sequences, 256)):
        for batch in batches(model, np.array([len(ids) for ids in group]), None, most_tokens=1024):
            yield _states(model, [group[i] for i in batch])


def _states(model: LiveModel, sequences: list[np.ndarray]) -> States:
    tokens, lengths = pad(sequences), torch.tensor([[len(ids)] for ids in sequences])
    real = torch.arange(tokens.shape[1]) < lengths
    shape = model.n_layers + 1, int(lengths.sum()), width(model.bridge)
    kept = torch.empty(shape, dtype=torch.float32, device=model.device)

    def sink(place: Tensor) -> Sink:
        def keep(value: Tensor) -> None:
            place.copy_(value[real.to(value.device)])

        return keep

    places = [*(("resid.pre", layer) for layer in range(model.n_layers)), ("resid.post", model.n_layers - 1)]
    with model.running():
        run(model.bridge, tokens, list(zip(places, map(sink, kept), strict=True)), logits=False)
    if not kept.sum().isfinite():
        raise ValueError(f"{model.name!r} computed a state that is not finite. Load it in float32 or bfloat16.")
    following = tokens.roll(-1, 1).masked_fill(torch.arange(tokens.shape[1]) + 1 >= lengths, -1)
    return States(kept[:-1], kept[-1], following[real].to(model.device))
