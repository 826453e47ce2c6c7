"""Continuing prompts, with the best token at each step whatever the model's own settings ask for."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.devices import plain_arithmetic, to_tensor
from entoscope.model import checks
from entoscope.model.batching import batches
from entoscope.model.checks import Place
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.progress import progress_bar
from entoscope.sites import SITES

Seen = dict[Place, Tensor]  # one prompt's activations, as a pass over all of it would show them


def extend(
    model: Model,
    prompts: list[np.ndarray],
    count: int,
    places: Sequence[Place],
    batch_size: int | None,
    progress: bool | None,
) -> tuple[list[np.ndarray], dict[int, Seen]]:
    """Each prompt with up to `count` more tokens. It stops after an end token, or when the context is full.

    Where a later pass over the result would not repeat the activations that chose the tokens, those at `places` are
    returned too, by prompt.
    """
    lengths, extended, seen = np.array([len(prompt) for prompt in prompts]), list(prompts), {}
    rooms = np.minimum(count, model.context - lengths)
    switches = (lengths <= model.rotary_switch) & (lengths + rooms > model.rotary_switch)
    alone = switches | bool(model.hooks)
    with progress_bar(progress, "Generating", len(prompts), " prompts") as bar:
        for i in np.flatnonzero(alone).tolist():
            extended[i], seen[i] = _continue_alone(model, prompts[i], int(rooms[i]), places)
            bar.update()
        rest = np.flatnonzero(~alone)
        for batch in batches(model, lengths[rest], batch_size):
            for room, group in itertools.groupby(rest[batch].tolist(), rooms.__getitem__):
                indices = list(group)
                for i, ids in zip(indices, _continue(model, [prompts[i] for i in indices], room), strict=True):
                    extended[i] = ids
                bar.update(len(indices))
    return extended, seen


class _Steps:
    """The last state of each of some growing sequences, from whole passes or from a cache of keys and values."""

    def __init__(self, model: Model, *, cached: bool, **options: Any) -> None:
        from transformers import DynamicCache

        self._model, self._options = model, options
        self._cache, self._done = DynamicCache(config=model.config) if cached else None, 0

    def __call__(self, sequences: list[np.ndarray]) -> Float[Tensor, "batch d_model"]:
        batch = Batch.of(sequences, on_left=self._cache is not None)
        if self._cache is None:
            return self._model.run(batch, **self._options)[range(len(sequences)), [len(ids) - 1 for ids in sequences]]
        mask = torch.tensor(batch.positions >= 0, dtype=torch.int64, device=self._model.device)
        new = Batch(batch.tokens[:, self._done :], batch.prompts, batch.positions[:, self._done :])
        self._done = batch.tokens.shape[1]
        return self._model.run(new, past_key_values=self._cache, attention_mask=mask, **self._options)[:, -1]


def _cache_agrees(model: Model) -> bool:
    ids = checks.probe_ids(model.vocab)
    try:
        cached = _Steps(model, cached=True, in_float32=True)
        for extra in range(3):
            sequences = [ids[: 4 + extra], ids[2 : 4 + extra]]
            states = cached(sequences)
        return checks.gap(states, _Steps(model, cached=False, in_float32=True)(sequences)) <= checks.tolerance()
    except Exception:  # a model with another kind of cache can fail in any way
        return False


def _continue(model: Model, prompts: list[np.ndarray], count: int) -> list[np.ndarray]:
    steps = _Steps(model, cached=model.once("cache agrees", lambda: _cache_agrees(model)))
    sequences = list(prompts)
    finished: dict[int, np.ndarray] = {}
    for _ in range(count):
        for i, token in enumerate(_best_tokens(model, steps(sequences))):
            sequences[i] = np.append(sequences[i], np.int32(token))
            if token in model.end_tokens:
                finished.setdefault(i, sequences[i])
        if len(finished) == len(prompts):
            break
    return [finished.get(i, ids) for i, ids in enumerate(sequences)]


def _continue_alone(model: Model, ids: np.ndarray, count: int, places: Sequence[Place]) -> tuple[np.ndarray, Seen]:
    """By whole passes. Each position is kept from the first pass that has it, which is the one that chose the next."""
    pieces: dict[Place, list[Tensor]] = {place: [] for place in places}
    given, done = len(ids), 0

    def tap(place: Place) -> Tap:
        def keep(value: Tensor, batch: Batch) -> None:
            new = value[:, :, done:] if SITES[place[0]].space is None else value[:, done:]
            pieces[place].append(new.to("cpu", copy=True))

        return Tap(SITES[place[0]], place[1], keep)

    while True:
        final, done = model.run(Batch.of([ids]), list(map(tap, pieces))), len(ids)
        if done == given + count or (done > given and ids[-1] in model.end_tokens):
            break
        ids = np.append(ids, np.int32(_best_tokens(model, final[:, -1])[0]))
    seen = {}
    for place, parts in pieces.items():
        if SITES[place[0]].space is None:
            seen[place] = torch.cat([functional.pad(part, (0, done - part.shape[-1])) for part in parts], dim=2)
        else:
            seen[place] = torch.cat(parts, dim=1)
    return ids, seen


@plain_arithmetic()
def _best_tokens(model: Model, states: Float[Tensor, "batch d_model"]) -> list[int]:
    if not states.isfinite().all():
        raise ValueError(f"{model.name!r} computed a state that is not finite. Load it in float32 or bfloat16.")
    return model.readout().bind(to_tensor(states, model.device))(slice(None)).argmax(1).tolist()
