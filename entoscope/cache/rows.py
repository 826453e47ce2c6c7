"""Which rows a selection of prompts and positions reaches, and their coordinates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.selectors import Lengths, Position
from entoscope.errors import argument, summarise
from entoscope.internals.of_xarray import text_variable
from entoscope.sites import Site


class Rows(NamedTuple):
    coords: dict[str, xr.Variable]
    positions: xr.Variable  # of each cell, as an index into its prompt; -1 past its end
    places: np.ndarray  # the same, as an index into all tokens

    def recorded(self, tokens: Tokens, kept: Mapping[Any, Any], site: Site | None = None) -> np.ndarray:
        """Each cell's row, or -1. `kept` are the attributes that say which positions have one."""
        if not tokens.kept[self.places[self.places >= 0]].all():
            held = np.ravel(kept.get("positions") or kept.get("prompt_positions", []))
            which = f"has position {summarise(held)}" if held.size else "has only those of its sites"
            raise ValueError(
                f"Position {summarise(np.unique(self.coords['position'].values))} was not recorded for every prompt: "
                f"this cache {which}. Select among those, or record again without {argument('position')}."
            )
        return np.where(self.places < 0, -1, tokens.offsets(site)[self.places])


def select_rows(
    cache: xr.DataTree, tokens: Tokens, prompts: np.ndarray, position: Position, *, packed: bool = False
) -> Rows:
    """Over `prompt` and any dimension of `position`, or if `packed`, over `row`. A `position` of None is all."""
    each = xr.Variable("prompt", prompts)
    if packed and position is None:
        lengths = tokens.lengths[prompts]
        labels = xr.Variable("row", np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths))
        return _labelled(cache, tokens, xr.Variable("row", np.repeat(prompts, lengths)), labels, labels, {})
    position = range(tokens.lengths[prompts].max()) if position is None else position
    labels = selectors.position_labels(position, xr.DataArray(each), len(tokens.lengths))
    positions = selectors.checked_positions(labels, lengths_of(tokens, each))
    marks = {name: xr.Variable(name, names) for name, names in selectors.mark_coords(position).items()}
    if not packed:
        return _labelled(cache, tokens, each, labels, positions, marks)

    def pack(variable: xr.Variable) -> xr.Variable:
        return xr.Variable("row", variable.set_dims(positions.sizes).values[positions.values >= 0])

    return _labelled(cache, tokens, pack(each), pack(labels), pack(positions), {k: pack(v) for k, v in marks.items()})


def lengths_of(tokens: Tokens, prompts: xr.Variable) -> Lengths:
    own, whole = (prompts.copy(data=n[prompts.values]) for n in (tokens.prompt_lengths, tokens.lengths))
    return Lengths(own, whole, tokens.kind == "encoder-decoder")


def _labelled(
    cache: xr.DataTree,
    tokens: Tokens,
    prompts: xr.Variable,
    labels: xr.Variable,
    positions: xr.Variable,
    marks: dict[str, xr.Variable],
) -> Rows:
    index, lengths = (
        tokens.index(prompts.set_dims(positions.sizes).values, positions.values),
        lengths_of(tokens, prompts),
    )
    coords = {"prompt": prompts, "prompt_length": lengths.prompt, "position": labels} | marks
    if layout.has_token_ids(cache):
        ids = np.where(index < 0, -1, tokens.ids[index]).astype(np.int64)
        coords["input_token"] = xr.Variable(positions.dims, ids)
        vocabulary = layout.vocabulary_of(cache)
        coords["input_str_token"] = text_variable(positions.dims, vocabulary.labels(ids))
        coords["input_str_token"].attrs = vocabulary.label_attrs
    if cache.attrs.get("generate"):
        coords["generated"] = xr.Variable(positions.dims, (index >= 0) & tokens.generated[index])
        coords["given_length"] = prompts.copy(data=tokens.given_lengths[prompts.values])
        coords["generate"] = xr.Variable((), cache.attrs["generate"])
    if tokens.answer is not None:
        coords["answer"] = xr.Variable(positions.dims, (index >= 0) & tokens.answer[index])
        coords["answer_length"] = lengths.whole - lengths.prompt
    return Rows(coords, positions, index)
