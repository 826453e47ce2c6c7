"""Continuing prompts, by entoscope's own choice of tokens whatever the model's settings ask for."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.devices import plain_arithmetic, to_tensor
from entoscope.model import checks
from entoscope.model.batching import batches, most_growing_tokens
from entoscope.model.checks import Place
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.progress import progress_bar
from entoscope.sites import SITES

Seen = dict[Place, Tensor]  # one prompt's activations, as a pass over all of it would show them
Choice = Callable[[Float[Tensor, "row vocab"], int], Tensor]  # a token for each row, at a step
States = Callable[[list[np.ndarray]], Float[Tensor, "row d_model"]]  # the last of each sequence


def best(logits: Tensor, step: int) -> Tensor:
    return logits.argmax(1)


def extend(
    model: Model,
    prompts: list[np.ndarray],
    count: int,
    places: Sequence[Place],
    writes: Callable[[np.ndarray], list[Tap]],
    batch_size: int | None,
    progress: bool | None,
) -> tuple[list[np.ndarray], dict[int, Seen]]:
    """Each prompt with up to `count` more tokens. `writes` gives the taps for a batch of prompts.

    Where a later pass over the result would not repeat the activations that chose the tokens, those at `places` are
    returned too, by prompt.
    """
    extended, seen = list(prompts), {}
    with progress_bar(progress, "Generating", len(prompts), " prompts") as bar:
        for group, room, alone in groups(model, np.array(list(map(len, prompts))), count, batch_size):
            chosen = [prompts[i] for i in group]
            if alone:
                watched = _Watched(model, group, writes(group), places)
                found = continued(model, chosen, room, watched)
                seen[int(group[0])] = watched.seen(found)
            else:
                steps = Steps(model, writes(group), cached=can_cache(model), prompts=group)
                found = continued(model, chosen, room, steps.reserve(max(map(len, chosen)) + room))
            for i, ids in zip(group, found, strict=True):
                extended[i] = ids
            bar.update(len(group))
    return extended, seen


def groups(
    model: Model, lengths: np.ndarray, count: int, batch_size: int | None
) -> Iterator[tuple[np.ndarray, int, bool]]:
    """Prompts that can grow together, by how many tokens before the context is full, and whether by whole passes."""
    if model.kind == "masked":
        raise ValueError(
            f"{model.name!r} is a masked model, which does not continue a text. Put its mask token in the prompt, and "
            "read that position."
        )
    rooms = np.minimum(count, model.context - lengths)
    alone = ((lengths <= model.rotary_switch) & (lengths + rooms > model.rotary_switch)) | bool(model.hooks)
    yield from ((np.array([i]), int(rooms[i]), True) for i in np.flatnonzero(alone))
    rest = np.flatnonzero(~alone)
    for batch in batches(model, lengths[rest], batch_size, most_growing_tokens(model), rest):
        for room, group in itertools.groupby(rest[batch], rooms.__getitem__):
            yield np.array(list(group)), int(room), False


@plain_arithmetic()
def continued(
    model: Model, prompts: list[np.ndarray], count: int, states: States, choose: Choice = best
) -> list[np.ndarray]:
    """Each prompt with up to `count` more tokens. It stops after an end token."""
    sequences, readout, ends = list(prompts), model.readout(), model.end_tokens
    finished: dict[int, np.ndarray] = {}
    for step in range(count):
        last = to_tensor(states(sequences), model.device)
        if not last.isfinite().all():
            raise ValueError(
                f"{model.name!r} computed a state that is not finite. Use float32 or bfloat16, or weaken any edit."
            )
        for i, token in enumerate(choose(readout.bind(last)(slice(None)), step).tolist()):
            sequences[i] = np.append(sequences[i], np.int32(token))
            if token in ends:
                finished.setdefault(i, sequences[i])
        if len(finished) == len(prompts):
            break
    return [finished.get(i, ids) for i, ids in enumerate(sequences)]


class Steps:
    """The last state of each of some growing sequences, from whole passes or from a cache of keys and values."""

    def __init__(self, model: Model, taps: Sequence[Tap], *, cached: bool, prompts: Any = None, **options: Any) -> None:
        self._model, self._taps, self._prompts, self._options = model, taps, prompts, options
        self._cache, self._done = _new_cache(model) if cached else None, 0
        self._first: Tensor | None = None

    def reserve(self, positions: int, rooms: dict[int, list[Tensor]] | None = None) -> "Steps":
        """Before the first step, set room aside for sequences this long. Other kinds of layer keep their own ways.

        `rooms` holds it by layer, for a later batch to use again: fresh memory is slow to touch.
        """
        from transformers.cache_utils import DynamicLayer

        from entoscope.model.reserved import ReservedLayer

        if self._cache is not None and self._model.kind == "decoder":
            layers, rooms = self._cache.layers, {} if rooms is None else rooms
            layers[:] = [
                ReservedLayer(positions, rooms.setdefault(i, [])) if type(layer) is DynamicLayer else layer
                for i, layer in enumerate(layers)
            ]
        return self

    def resumed(self, states: Float[Tensor, "row 1 d_model"], cache: Any) -> "Steps":
        """Take the first step from a pass that has been run."""
        self._first, self._cache, self._done = states[:, 0], cache, cache.get_seq_length()
        return self

    def __call__(self, sequences: list[np.ndarray]) -> Float[Tensor, "row d_model"]:
        model, first, self._first = self._model, self._first, None
        if first is not None:
            return first
        batch = Batch.of(sequences, self._prompts, on_left=self._cache is not None)
        if self._cache is None:
            ends = [len(ids) - 1 for ids in sequences]
            return model.run(batch, self._taps, **self._options)[range(len(sequences)), ends]
        count = self._done + 1 - batch.tokens.shape[1] if self._done else 0  # a cache may hold more padding
        mask = functional.pad(batch.mask(model.device), (count, 0))
        width, self._done = mask.shape[1] - self._done, mask.shape[1]
        new = Batch(batch.tokens[:, -width:], batch.prompts, batch.positions[:, -width:])
        return model.run(new, self._taps, past_key_values=self._cache, attention_mask=mask, **self._options)[:, -1]


def _new_cache(model: Model) -> Any:
    from transformers import DynamicCache, EncoderDecoderCache

    if model.kind == "encoder-decoder":
        return EncoderDecoderCache(DynamicCache(), DynamicCache())
    return DynamicCache(config=model.config)


def can_cache(model: Model) -> bool:
    return model.once("cache agrees", lambda: _cache_agrees(model))


def _cache_agrees(model: Model) -> bool:
    ids = checks.probe_ids(model.vocab)
    other = ids[2:]
    if model.kind == "encoder-decoder":  # whose sequences start alike, so it is their sources that are padded
        model, other = model.reading([ids, other]), ids[::-1]
    try:
        cached, whole = (Steps(model, (), cached=flag, prompts=[0, 1], in_float32=True) for flag in (True, False))
        for left in (2, 1, 0):
            sequences = [each[: len(each) - left] for each in (ids, other)]
            states = cached(sequences)
        return checks.gap(states, whole(sequences)) <= checks.tolerance()
    except Exception:  # a model with another kind of cache can fail in any way
        return False


class _Watched:
    """Whole passes over one sequence. Each position is kept from the first that has it, which chose the next token."""

    def __init__(self, model: Model, prompts: np.ndarray, writes: list[Tap], places: Sequence[Place]) -> None:
        self._pieces: dict[Place, list[Tensor]] = {place: [] for place in places}
        taps = [*writes, *map(self._tap, self._pieces)]
        self._steps, self._done = Steps(model, taps, cached=False, prompts=prompts), 0

    def _tap(self, place: Place) -> Tap:
        def keep(value: Tensor, batch: Batch) -> None:
            new = value[:, :, self._done :] if SITES[place[0]].is_pattern else value[:, self._done :]
            self._pieces[place].append(new.to("cpu", copy=True))

        return Tap(SITES[place[0]], place[1], keep)

    def __call__(self, sequences: list[np.ndarray]) -> Tensor:
        states, self._done = self._steps(sequences), len(sequences[0])
        return states

    def seen(self, sequences: list[np.ndarray]) -> Seen:
        """After one more pass, for the last token."""
        self(sequences)
        return {
            place: torch.cat([functional.pad(part, (0, parts[-1].shape[-1] - part.shape[-1])) for part in parts], dim=2)
            if SITES[place[0]].is_pattern
            else torch.cat(parts, dim=1)
            for place, parts in self._pieces.items()
        }
