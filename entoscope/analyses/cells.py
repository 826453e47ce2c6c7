"""An array over prompts and positions, read as a stream of tokens with no padding."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xarray as xr
from einops import rearrange
from jaxtyping import Float

from entoscope.cache import layout, selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.views import PaddedView
from entoscope.errors import summarise
from entoscope.internals.of_xarray import unread_selection

Block = Float[np.ndarray, "token label"]
Reader = Callable[[np.ndarray], np.ndarray]

_NUMBERS_AT_ONCE = 2**22


class TokenStream:
    """The tokens that `x` has a cell for: prompt after prompt as it has them, and each from its start."""

    def __init__(self, x: xr.DataArray, cache: xr.DataTree, tokens: Tokens) -> None:
        self._sizes = {dim: x.sizes[dim] for dim in x.dims if dim in (*x["prompt"].dims, *x["position"].dims)}
        self._sizes = {dim: self._sizes[dim] for dim in sorted(self._sizes, key=lambda d: d not in x["prompt"].dims)}
        self.label_sizes = {dim: size for dim, size in x.sizes.items() if dim not in self._sizes}
        self.dtype, self._variable = np.result_type(x.dtype, np.float32), x.variable

        prompts, count = self._flat(x["prompt"]), len(tokens.lengths)
        is_whole = "prompt" in x.coords or x.sizes["prompt"] == count
        if not is_whole or prompts.min() < 0 or prompts.max() >= count:
            raise ValueError(
                f"This array is for prompt {summarise(np.unique(prompts))}, and the cache has {count} prompts. Give "
                "the cache that it came from, and keep its prompt labels."
            )
        positions = tokens.absolute(prompts, self._flat(x["position"]))
        real = np.flatnonzero(positions >= 0)
        places = tokens.index(prompts[real], positions[real])
        self._require_own_tokens(x, cache, real, tokens.ids[places])
        real = real[np.unique(places, return_index=True)[1]]  # a token may be named from both ends
        first = np.full(count, len(prompts))
        np.minimum.at(first, prompts[real], real)
        self._cells = real[np.argsort(first[prompts[real]], kind="stable")]
        self.prompts, self.positions = prompts[self._cells], positions[self._cells]

    def blocks(self) -> Iterator[tuple[slice, Block]]:
        """Whole prompts at a time. Never write to a block."""
        width, read = math.prod(self.label_sizes.values()), self._from_cache()
        starts = np.flatnonzero(np.diff(self.prompts, prepend=-1))
        padded = 0 if read else math.prod(list(self._sizes.values())[1:])
        costs = np.maximum(np.diff(starts, append=len(self.prompts)), padded)
        starts = starts[np.diff((np.cumsum(costs) - costs) * width // _NUMBERS_AT_ONCE, prepend=-1) > 0]
        read = read or self._from_array()
        spans = list(map(slice, starts, [*starts[1:], len(self.prompts)]))
        with ThreadPoolExecutor(1) as reader:  # the next block is read while this one is searched
            ahead = reader.submit(read, self._cells[spans[0]])
            for span, following in itertools.zip_longest(spans, spans[1:]):
                block = ahead.result()
                ahead = reader.submit(read, self._cells[following]) if following else ahead
                yield span, block.reshape(-1, width).astype(self.dtype, copy=False)

    def _flat(self, coord: xr.DataArray) -> np.ndarray:
        return coord.variable.to_base_variable().set_dims(self._sizes).values.ravel()

    def _require_own_tokens(self, x: xr.DataArray, cache: xr.DataTree, real: np.ndarray, ids: np.ndarray) -> None:
        name = next((name for name in ("input_token", "input_str_token") if name in x.coords), None)
        if name is None or not set(x[name].dims) <= set(self._sizes):
            return
        held, blank = self._flat(x[name]), -1 if name == "input_token" else ""
        own = np.full_like(held, blank)
        own[real] = ids if name == "input_token" else layout.vocabulary_of(cache).labels(ids)
        if ((held != own) & (held != blank) & (held == held)).any():  # an outer join leaves NaN
            raise ValueError("This array was made from other tokens than the cache's. Give the cache it came from.")

    def _from_cache(self) -> Reader | None:
        """Activations that are still unread come straight from their rows, so that no padding is ever made."""
        view, chosen = unread_selection(self._variable) or (None, {})
        if type(view) is not PaddedView:
            return None
        axes = [axis for axis, indices in chosen.items() if indices.ndim]
        names = dict(zip(axes, self._variable.dims, strict=True))
        if [names[axis] for axis in ("prompt", "position") if axis in names] != list(self._sizes):
            return None
        chosen = {axis: np.atleast_1d(indices) for axis, indices in chosen.items()}
        rows = view.rows[np.ix_(chosen["prompt"], chosen["position"])].ravel()
        return lambda cells: rearrange(view.gather(rows[cells], chosen), "layer row ... -> row layer ...")

    def _from_array(self) -> Reader:
        variable = self._variable if self._sizes else self._variable.set_dims(("_cell", *self._variable.dims))
        lead: Hashable = next(iter(self._sizes), "_cell")
        inner = math.prod(list(self._sizes.values())[1:])
        edges = np.cumsum([0, *variable.chunksizes.get(lead, ())])
        held: dict[int, np.ndarray] = {}

        def load(indices: slice | np.ndarray) -> np.ndarray:
            part = variable.isel({lead: indices}).compute().transpose(lead, *list(self._sizes)[1:], ...)
            return part.values.reshape(part.shape[0] * inner, -1)

        def read(cells: np.ndarray) -> np.ndarray:
            if variable.chunks is None:
                needed, place = np.unique(cells // inner, return_inverse=True)
                return load(selectors.as_slice(needed))[selectors.as_slice(place * inner + cells % inner)]
            # Dask computes whole chunks, so the last is held for the block that goes on in it.
            chunks = np.searchsorted(edges, cells // inner, side="right") - 1
            values = np.empty((len(cells), math.prod(self.label_sizes.values())), self.dtype)
            for chunk in np.unique(chunks).tolist():
                if chunk not in held:
                    held.clear()
                    held[chunk] = load(slice(edges[chunk], edges[chunk + 1]))
                values[chunks == chunk] = held[chunk][cells[chunks == chunk] - edges[chunk] * inner]
            return values

        return read
