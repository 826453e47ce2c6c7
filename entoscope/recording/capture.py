"""Running prompts in batches, and packing what was asked for into arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from entoscope.cache.layout import Tokens, activation_dims
from entoscope.errors import argument
from entoscope.interventions.editor import Editor
from entoscope.interventions.edits import Edit
from entoscope.model.batching import batches
from entoscope.model.generation import Seen
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_INPUT, BLOCK_OUTPUT, Site


class Capture(NamedTuple):
    """One packed array of a cache, and where in the model it comes from."""

    path: str
    dims: tuple[str, ...]
    site: Site
    layers: tuple[int, ...]
    inner_shape: tuple[int, ...]

    @property
    def pairs(self) -> bool:
        return "pair" in self.dims

    def shape(self, rows: int) -> tuple[int, ...]:
        return (len(self.layers),) * ("layer" in self.dims) + (rows, *self.inner_shape)

    @property
    def row_size(self) -> int:
        return math.prod(self.shape(1))


def plan_captures(model: Model, sites: Sequence[Site], layers: list[int]) -> list[Capture]:
    """The sites asked for; the final state, for KL; and with `embed` the first state, which adds positions to it."""
    captures = []
    for site in sites:
        path, shape = f"activations/{site.name}/activation", model.site_shape(site, layers)
        captures.append(Capture(path, activation_dims(site), site, tuple(layers) if site.layered else (0,), shape))
    states = {"final": (BLOCK_OUTPUT, model.n_layers - 1)}
    if any(site.attributed and not site.layered for site in sites):
        states["initial"] = BLOCK_INPUT, 0
    for name, (site, layer) in states.items():
        captures.append(Capture(f"states/{name}", ("row", "d_model"), site, (layer,), (model.d_model,)))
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
    ) -> None:
        self.model, self.tokens, self.captures, self.dtype = model, tokens, captures, np.dtype(dtype)
        self._batch_size, self._seen, self.edits = batch_size, seen or {}, edits
        self._offsets = {pairs: tokens.offsets(pairs) for pairs in {c.pairs for c in captures}}
        self._starts = {pairs: offsets[tokens.starts] for pairs, offsets in self._offsets.items()}
        self.bytes_before = np.sum([self.starts(c) * c.row_size for c in captures], axis=0) * self.dtype.itemsize

    def starts(self, capture: Capture) -> np.ndarray:
        """The first row of each prompt in this array, then the number of rows."""
        return self._starts[capture.pairs]

    def record(
        self, first: int, stop: int, advance: Callable[[int], object], *, in_float32: bool = False
    ) -> dict[str, np.ndarray]:
        """The rows of prompts `first` to `stop`, by path. `advance` hears of each batch's tokens."""
        arrays = {
            c.path: np.empty(c.shape(self.starts(c)[stop] - self.starts(c)[first]), self.dtype) for c in self.captures
        }
        to_run = np.array([prompt for prompt in range(first, stop) if prompt not in self._seen], dtype=np.int64)
        groups = [[prompt] for prompt in range(first, stop) if prompt in self._seen]
        groups += [to_run[each].tolist() for each in batches(self.model, self.tokens.lengths[to_run], self._batch_size)]
        for prompts in groups:
            batch = Batch.of([self.tokens.of_prompt(prompt) for prompt in prompts], prompts)
            taps = [tap for c in self.captures for tap in self._taps(c, arrays[c.path], batch, first)]
            if seen := self._seen.get(prompts[0]):
                for tap in taps:
                    tap.act(seen[tap.site.name, tap.layer], batch)
            else:
                writes = Editor(self.model, self.edits, batch.prompts).taps()
                self.model.run(batch, [*writes, *taps], in_float32=in_float32)
            advance(int(self.tokens.lengths[prompts].sum()))
        return arrays

    def _taps(self, capture: Capture, array: np.ndarray, batch: Batch, first: int) -> list[Tap]:
        index = self.tokens.index(batch.prompts[:, None], batch.positions)
        wanted, rows = (index >= 0) & self.tokens.kept[index], self._offsets[capture.pairs][index]
        if capture.pairs:
            keys = np.arange(batch.positions.max() + 1)
            wanted, rows = wanted[:, :, None] & (keys <= batch.positions[:, :, None]), rows[:, :, None] + keys
        places = torch.from_numpy(rows[wanted] - self.starts(capture)[first])
        cells = None if wanted.all() else torch.from_numpy(np.flatnonzero(wanted))
        pattern = "batch head query key -> (batch query key) head" if capture.pairs else "b p ... -> (b p) ..."

        def tap(destination: Tensor, layer: int) -> Tap:
            def keep(value: Tensor, batch: Batch) -> None:
                value = rearrange(value, pattern)
                value = value if cells is None else value.index_select(0, cells.to(value.device))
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
