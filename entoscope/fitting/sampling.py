"""Text that a model writes itself, at temperature 1, with the states that writing it computed."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from entoscope.fitting.states import BATCH_TOKENS, Example, States, require_finite, residual_states
from entoscope.kernels.devices import plain_arithmetic, sized_for, to_tensor
from entoscope.model.generation import Steps, can_cache
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_INPUT
from entoscope.text.encoder import Encoder

_MOST_BYTES = {"cpu": 1.6e9, "cuda": 4e9}  # of the keys, values and states of the sequences that grow together
_FEWEST_ROWS, _MOST_ROWS = 8, 256
_BLOCK = 256  # tokens


class Sampled(NamedTuple):
    ids: np.ndarray
    states: Float[Tensor, "state position d_model"] | None  # the final one last; None if they need a pass of their own


def sample(
    model: Model, encoder: Encoder | None, tokens: int, window: int, seed: int, *, states: bool
) -> Iterator[Sampled]:
    """`tokens` tokens, `window` at a time. Each window is sampled after a BOS, and every second one keeps it.

    With no BOS to be found, each starts with a token drawn evenly from the vocabulary.
    """
    generator, bos = torch.Generator().manual_seed(seed), _bos(model, encoder)
    count = math.ceil(tokens / window)
    fitting = int(sized_for(model.device, _MOST_BYTES) / (10 * window * model.n_layers * model.d_model))
    rows = 1 if model.hooks else min(max(fitting, _FEWEST_ROWS), _MOST_ROWS)
    rooms: dict[int, list[Tensor]] = {}
    for group in np.array_split(np.arange(count), math.ceil(count / rows)):
        keeps_start = (group % 2 == 1) | (bos is None)
        # Past the switch, a whole pass gives every position other states than the steps did.
        watched = keeps_start & states & (not 0 < model.rotary_switch < window)
        ids, seen = _grow(model, bos, window, watched, generator, rooms)
        for row, index in enumerate(group):
            length, start = min(window, tokens - index * window), int(not keeps_start[row])
            yield Sampled(ids[row, start : start + length], seen.pop(0)[:, :length] if watched[row] else None)


def sampled_states(model: Model, sequences: Iterable[Sampled], window: int) -> Iterator[States]:
    """Batches that mix sequences with and without a BOS. Only those whose states are unknown are run."""
    sequences = iter(sequences)
    while group := list(itertools.islice(sequences, max(BATCH_TOKENS // window, 1))):
        parts = [States(seen[:-1], seen[-1], [Example(ids)]) for ids, seen in group if seen is not None]
        parts += residual_states(model, (Example(ids) for ids, seen in group if seen is None))
        states, finals, examples = zip(*parts, strict=True)
        yield States(torch.cat(states, 1), torch.cat(finals), list(itertools.chain(*examples)))


def _bos(model: Model, encoder: Encoder | None) -> int | None:
    """An end token stands in for a BOS, since a new text follows it."""
    known: list[int | None] = [encoder.bos] if encoder and encoder.has_bos else []
    known += [getattr(model.config, "bos_token_id", None), *model.end_tokens]
    return next((token for token in known if token is not None and 0 <= token < model.vocab), None)


@plain_arithmetic()
def _grow(
    model: Model,
    bos: int | None,
    window: int,
    watched: np.ndarray,
    generator: torch.Generator,
    rooms: dict[int, list[Tensor]],
) -> tuple[Int[np.ndarray, "row window+1"], list[Float[Tensor, "state window d_model"]]]:
    """A start and `window` more tokens for each row, and the states of those that are `watched`."""
    ids, chosen = np.empty((len(watched), window + 1), np.int32), torch.from_numpy(np.flatnonzero(watched))
    ids[:, 0] = torch.randint(model.vocab, (len(ids),), generator=generator).numpy() if bos is None else bos
    seen = torch.empty(len(chosen), model.n_layers + 1, window, model.d_model, dtype=torch.float32, device=model.device)

    def tap(layer: int) -> Tap:
        def keep(value: Tensor, batch: Batch) -> None:
            seen[:, layer, int(batch.positions[0, -1])] = value[chosen.to(value.device), -1]

        return Tap(BLOCK_INPUT, layer, keep)

    cached = not model.needs_whole_passes(window) and can_cache(model)
    steps, readout = Steps(model, list(map(tap, range(model.n_layers))), cached=cached), model.readout()
    steps.reserve(window, rooms)
    ends = [token for token in model.end_tokens if token != bos]
    for position in range(window):
        final = to_tensor(steps(list(ids[:, : position + 1])), model.device)
        require_finite(model, final)
        seen[:, -1, position] = final[chosen.to(final.device)]
        ids[:, position + 1] = draw_tokens(readout.bind(final)(slice(model.vocab)), generator).cpu().numpy()
        if bos is not None:  # a new text starts, as where texts are packed for training
            ids[np.isin(ids[:, position], ends), position + 1] = bos
    return ids, list(seen)


def draw_tokens(logits: Float[Tensor, "row vocab"], generator: torch.Generator) -> Int[Tensor, " row"]:
    """A token from each row's softmax, which overwrites `logits`: first a block of tokens, then one within it."""
    weights, vocab = torch.softmax(logits, 1, out=logits), logits.shape[1]
    whole = vocab - vocab % _BLOCK
    masses = functional.pad(
        reduce(weights[:, :whole].unflatten(1, (-1, _BLOCK)), "row block n -> row block", "sum"), (0, 1)
    )
    masses[:, -1] = weights[:, whole:].sum(1)
    members = _draw_index(masses, generator) * _BLOCK + torch.arange(_BLOCK, device=logits.device)
    within = weights.gather(1, members.clamp(max=vocab - 1)) * (members < vocab)
    return rearrange(members.gather(1, _draw_index(within, generator)), "row 1 -> row")


def _draw_index(weights: Float[Tensor, "row n"], generator: torch.Generator) -> Int[Tensor, "row 1"]:
    totals = weights.cumsum(1)
    share = 1 - torch.rand(len(totals), 1, generator=generator, dtype=torch.float32)  # never 0, so no weight of 0 wins
    return torch.searchsorted(totals, share.to(totals.device) * totals[:, -1:])
