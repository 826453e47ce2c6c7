"""Running prompts in batches, and packing what was asked for into arrays."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from entoscope.cache.layout import Tokens, activation_dims
from entoscope.errors import argument
from entoscope.interventions.editor import Editor
from entoscope.interventions.edits import Edit
from entoscope.model.batching import batches, most_resumed_rows, most_tokens_for
from entoscope.model.checks import Place
from entoscope.model.generation import Seen
from entoscope.model.interface import Model
from entoscope.model.resuming import Prefix, can_share
from entoscope.model.taps import Batch, Tap
from entoscope.recording.gradients import Objective
from entoscope.recording.selection import Kept, kept_tokens, shared_positions
from entoscope.recording.sharing import shared_starts
from entoscope.sites import BLOCK_INPUT, BLOCK_OUTPUT, Site


@dataclasses.dataclass(frozen=True, eq=False)
class Capture:
    """One packed array of a cache, and where in the model it comes from."""

    path: str
    dims: tuple[str, ...]
    site: Site
    layers: list[int]
    inner_shape: tuple[int, ...]
    units: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    positions: Mapping[str, Any] | None = None  # by default, those of the cache's states

    @property
    def is_gradient(self) -> bool:
        return self.path.startswith("gradients/")

    @property
    def places(self) -> list[Place]:
        return [(self.site.name, layer) for layer in self.layers]

    @property
    def pairs(self) -> bool:
        return "pair" in self.dims

    def shape(self, rows: int) -> tuple[int, ...]:
        return (len(self.layers),) * ("layer" in self.dims) + (rows, *self.inner_shape)

    @property
    def row_size(self) -> int:
        return math.prod(self.shape(1))


def plan_captures(model: Model, kept: Sequence[Kept], final_state: bool, gradients: bool) -> list[Capture]:
    """The sites asked for; the final state, for KL; and with `embed` the first state, which adds positions to it."""
    captures, are_alike = [], shared_positions(kept) is not None
    for site, layers, positions, units in kept:
        sizes = zip(site.axes, model.site_shape(site, layers), strict=False)
        shape = tuple(len(units[axis]) if axis in units else size for axis, size in sizes)
        path, own = f"activations/{site.name}/activation", None if are_alike else positions
        captures.append(Capture(path, activation_dims(site), site, layers if site.layered else [0], shape, units, own))
    captures += [dataclasses.replace(c, path=f"gradients/{c.site.name}/activation") for c in captures if gradients]
    states = {"final": (BLOCK_OUTPUT, model.n_layers - 1)} if final_state else {}
    if any(each.site.attributed and not each.site.layered for each in kept):
        states["initial"] = BLOCK_INPUT, 0
    for name, (site, layer) in states.items():
        captures.append(Capture(f"states/{name}", ("row", "d_model"), site, [layer], (model.d_model,)))
    return captures


class Recorder:
    """Fills the packed arrays for any run of consecutive prompts. Those in `seen` have been run already."""

    def __init__(
        self,
        model: Model,
        tokens: Tokens,
        captures: list[Capture],
        dtype: str,
        batch_size: int | None = None,
        seen: Mapping[int, Seen] | None = None,
        edits: Sequence[Edit] = (),
        objective: Objective | None = None,
    ) -> None:
        self.model, self.tokens, self.captures, self._objective = model, tokens, captures, objective
        # Gradients are often too small for float16.
        self.dtypes = {c: np.dtype("float32" if c.is_gradient else dtype) for c in captures}
        self._batch_size, self._seen, self.edits = batch_size, seen or {}, edits
        self.kept = {c: tokens.kept if c.positions is None else kept_tokens(tokens, c.positions) for c in captures}
        patterns = {c: c.site if c.pairs else None for c in captures}
        distinct = {(id(kept), patterns[c]): kept for c, kept in self.kept.items()}
        offsets = {key: tokens.keeping(kept).offsets(key[1]) for key, kept in distinct.items()}
        self._offsets = {c: offsets[id(kept), patterns[c]] for c, kept in self.kept.items()}
        self._key_counts = {site: tokens.key_counts(site) for site in patterns.values() if site}
        self._starts = {c: offsets[tokens.starts] for c, offsets in self._offsets.items()}
        self.bytes_before = np.sum([self.starts(c) * c.row_size * self.dtypes[c].itemsize for c in captures], axis=0)

    def starts(self, capture: Capture) -> np.ndarray:
        """The first row of each prompt in this array, then the number of rows."""
        return self._starts[capture]

    def record(
        self, first: int, stop: int, advance: Callable[[int], object], *, in_float32: bool = False
    ) -> dict[str, np.ndarray]:
        """The rows of prompts `first` to `stop`, by path. `advance` hears of each batch's tokens."""
        model, lengths, of_prompt = self.model, self.tokens.lengths, self.tokens.of_prompt
        arrays = {
            c.path: np.empty(c.shape(self.starts(c)[stop] - self.starts(c)[first]), self.dtypes[c])
            for c in self.captures
        }
        options = {"in_float32": in_float32, "stop_early": "states/final" not in arrays}

        def taps(batch: Batch, *, gradients: bool = False) -> list[Tap]:
            chosen = (c for c in self.captures if c.is_gradient == gradients)
            return [tap for c in chosen for tap in self._taps(c, arrays[c.path], batch, first)]

        def keep(seen: Seen, batch: Batch, *, gradients: bool = False) -> None:
            for tap in taps(batch, gradients=gradients):
                tap.act(seen[tap.site.name, tap.layer], batch)

        done = [prompt for prompt in self._seen if first <= prompt < stop]
        for prompt in done:
            keep(self._seen[prompt], Batch.of([of_prompt(prompt)], [prompt]))
            advance(int(lengths[prompt]))
        if self._objective:
            places, every = [place for c in self.captures for place in c.places], slice(first, stop)
            for chosen in batches(model, lengths[every], self._batch_size, most_tokens_for(model) // 2, every):
                batch = Batch.of([of_prompt(first + i) for i in chosen], first + np.array(chosen))
                gradients, activations = self._objective.slopes(model, batch, self.edits, places)
                keep(gradients, batch, gradients=True)
                if activations and not self._seen:  # so they need no pass of their own
                    keep(activations, batch)
                    done += batch.prompts.tolist()
                    advance(int(lengths[batch.prompts].sum()))
        left = np.setdiff1d(np.arange(first, stop), done)
        sharing = list(self._sharing(left))
        for group, shared in sharing:
            start = Batch.of([of_prompt(group[0])[:shared]])
            for_all = Batch(start.tokens, group, np.broadcast_to(start.positions, (len(group), shared)))
            prefix = Prefix(model, of_prompt(group[0])[:shared], taps(for_all), **options)
            most = most_resumed_rows(model, lengths[group].max())
            for chosen in batches(model, lengths[group] - shared, self._batch_size):
                for prompts in np.array_split(group[chosen], math.ceil(len(chosen) / most)):
                    rest = prefix.rest(list(map(of_prompt, prompts)), prompts)
                    prefix.run(rest, taps(rest))
                    advance(int(lengths[prompts].sum()))
        left = np.setdiff1d(left, np.concatenate([left[:0], *(group for group, _ in sharing)]))
        for prompts in (left[chosen] for chosen in batches(model, lengths[left], self._batch_size, prompts=left)):
            batch = Batch.of(list(map(of_prompt, prompts)), prompts)
            model.run(batch, [*Editor(model, self.edits, prompts).taps(), *taps(batch)], **options)
            advance(int(lengths[prompts].sum()))
        return arrays

    def _sharing(self, prompts: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """An edit may differ between prompts; and a pass that stops in the first block may leave no keys."""
        if not self.edits and max(max(c.layers) for c in self.captures):
            for group, shared in shared_starts(list(map(self.tokens.of_prompt, prompts))):
                if can_share(self.model, self.tokens.lengths[prompts[group]].max()):
                    yield prompts[group], shared

    def _taps(self, capture: Capture, array: np.ndarray, batch: Batch, first: int) -> list[Tap]:
        """A batch with one row of tokens for several prompts gives its values to each."""
        index = self.tokens.index(batch.prompts[:, None], batch.positions)
        wanted, rows = (index >= 0) & self.kept[capture][index], self._offsets[capture][index]
        if capture.pairs:
            counts = np.where(index < 0, 0, self._key_counts[capture.site][index])
            keys = np.arange(counts.max())
            wanted, rows = wanted[:, :, None] & (keys < counts[:, :, None]), rows[:, :, None] + keys
        places, count = torch.from_numpy(rows[wanted] - self.starts(capture)[first]), len(batch.tokens) * wanted[0].size
        picks = {} if wanted.all() and count == wanted.size else {0: np.flatnonzero(wanted) % count}
        picks |= {1 + capture.site.axes.index(axis): held for axis, held in capture.units.items()}
        pattern = "batch head query key -> (batch query key) head" if capture.pairs else "b p ... -> (b p) ..."

        def tap(destination: Tensor, layer: int) -> Tap:
            def keep(value: Tensor, batch: Batch) -> None:
                value = rearrange(value, pattern)
                for axis in sorted(picks, key=lambda axis: len(picks[axis]) / value.shape[axis]):
                    value = value.index_select(axis, torch.from_numpy(picks[axis]).to(value.device))
                destination.index_copy_(0, places, _narrow(value, destination.dtype, capture.site, layer).cpu())

            return Tap(capture.site, layer, keep)

        by_layer = torch.from_numpy(array if "layer" in capture.dims else array[None])
        return [tap(by_layer[i], layer) for i, layer in enumerate(capture.layers)]


def _narrow(value: Tensor, dtype: torch.dtype, site: Site, layer: int) -> Tensor:
    narrow = value.to(dtype)
    if dtype == torch.float16 and (lost := narrow.isinf() & value.isfinite()).any():
        raise ValueError(
            f"{site.name} reaches {value[lost].abs().max():.6g} in layer {layer}, which would overflow float16 "
            f"(at most 65504). Record with {argument('dtype', 'float32')}."
        )
    return narrow
