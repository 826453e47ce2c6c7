"""Running prompts in batches, and packing what was asked for into arrays."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from entoscope.cache.layout import Tokens, activation_dims
from entoscope.model.batching import batches, pad
from entoscope.model.forward import Place, Sink, run
from entoscope.model.live import LiveModel
from entoscope.sites import SITES, Site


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


def plan_captures(model: LiveModel, sites: Sequence[Site], layers: list[int]) -> list[Capture]:
    """The sites asked for; the final state, for KL; and with `embed` the first state, which adds positions to it."""
    captures = []
    for site in sites:
        path, shape = f"activations/{site.name}/activation", model.site_shape(site, layers)
        captures.append(Capture(path, activation_dims(site), site, tuple(layers) if site.layered else (0,), shape))
    states = {"final": ("resid.post", model.n_layers - 1)}
    if SITES["embed"] in sites:
        states["initial"] = "resid.pre", 0
    for name, (source, layer) in states.items():
        shape = model.site_shape(SITES[source], [layer])
        captures.append(Capture(f"states/{name}", ("row", "d_model"), SITES[source], (layer,), shape))
    return captures


class Recorder:
    """Fills the packed arrays for any run of consecutive prompts."""

    def __init__(
        self, model: LiveModel, tokens: Tokens, captures: list[Capture], dtype: str, batch_size: int | None
    ) -> None:
        self.model, self.tokens, self.captures, self.dtype = model, tokens, captures, np.dtype(dtype)
        self._batch_size = batch_size
        self._starts = {pairs: tokens.offsets(pairs)[tokens.starts] for pairs in {c.pairs for c in captures}}
        self.bytes_before = np.sum([self.starts(c) * c.row_size for c in captures], axis=0) * self.dtype.itemsize

    def starts(self, capture: Capture) -> np.ndarray:
        """The first row of each prompt in this array, then the number of rows."""
        return self._starts[capture.pairs]

    def record(self, first: int, stop: int, advance: Callable[[int], object]) -> dict[str, np.ndarray]:
        """The rows of prompts `first` to `stop`, by path. `advance` hears of each batch's tokens."""
        arrays = {
            c.path: np.empty(c.shape(self.starts(c)[stop] - self.starts(c)[first]), self.dtype) for c in self.captures
        }
        for batch in batches(self.model, self.tokens.lengths[first:stop], self._batch_size):
            prompts = np.array(batch) + first
            spans = [slice(*self.tokens.starts[prompt : prompt + 2]) for prompt in prompts]
            ids = pad([self.tokens.ids[span] for span in spans])
            kept = np.zeros(ids.shape, dtype=bool)
            for row, span in zip(kept, spans, strict=True):
                row[: span.stop - span.start] = self.tokens.kept[span]
            sinks = [sink for c in self.captures for sink in self._sinks(c, arrays[c.path], prompts, first, kept)]
            with self.model.running():
                run(self.model.bridge, ids, sinks, logits=False)
            advance(int(self.tokens.lengths[prompts].sum()))
        return arrays

    def _sinks(
        self, capture: Capture, array: np.ndarray, prompts: np.ndarray, first: int, kept: np.ndarray
    ) -> list[tuple[Place, Sink]]:
        starts = self.starts(capture)
        rows = torch.from_numpy(np.concatenate([np.arange(*starts[p : p + 2]) for p in prompts]) - starts[first])
        wanted = kept[:, :, None] & np.tri(kept.shape[1], dtype=bool) if capture.pairs else kept
        cells = None if wanted.all() else torch.from_numpy(np.flatnonzero(wanted))
        pattern = "batch head query key -> (batch query key) head" if capture.pairs else "b p ... -> (b p) ..."

        def sink(destination: Tensor, layer: int) -> Sink:
            def keep(value: Tensor) -> None:
                value = rearrange(value, pattern)
                value = value if cells is None else value.index_select(0, cells.to(value.device))
                destination.index_copy_(0, rows, _narrow(value, destination.dtype, capture.site, layer).cpu())

            return keep

        by_layer = torch.from_numpy(array if "layer" in capture.dims else array[None])
        return [((capture.site.name, layer), sink(by_layer[i], layer)) for i, layer in enumerate(capture.layers)]


def _narrow(value: Tensor, dtype: torch.dtype, site: Site, layer: int) -> Tensor:
    narrow = value.to(dtype)
    if dtype == torch.float16 and (lost := narrow.isinf() & value.isfinite()).any():
        raise ValueError(
            f"{site.name} reaches {value[lost].abs().max():.6g} in layer {layer}, which would overflow float16 "
            "(at most 65504). Record with dtype='float32'."
        )
    return narrow
