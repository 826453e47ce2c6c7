"""Selecting positions from an array or result that has already left its cache."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import xarray as xr

from entoscope.cache import selectors
from entoscope.cache.origins import with_true_labels
from entoscope.cache.selectors import Position

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)


def at_position(array: Labelled, position: Position) -> Labelled:
    """Select `position` from activations or a lens's result, by the rules of `activations`.

    Example:
        >>> cache = es.record("gpt2", ["Hello world", "Hi"], layer=11)
        >>> result = es.logit_lens(es.activations(cache, "resid.post"), cache)
        >>> dict(es.at_position(result, -1).token.sizes)  # each prompt's own last token
        {'prompt': 2, 'layer': 1, 'top': 5}
    """
    if position is None:
        return array
    if "position" not in array.dims:
        raise ValueError(
            f"There is no position dimension to select from, only {tuple(array.dims)}. Select in activations."
        )
    array = with_true_labels(array) if isinstance(array, xr.DataArray) else array
    lengths = selectors.Lengths.of(array)
    position = selectors.marked_positions(position) if isinstance(position, Mapping) else position
    if isinstance(position, xr.DataArray) and "prompt" in position.dims and "prompt" not in array.coords:
        raise ValueError("position gives an index for each prompt, but this array has no prompts. Give an int.")
    labels = selectors.position_labels(position, array.coords.get("prompt", xr.DataArray(0)))
    if lengths is not None:
        selectors.checked_positions(labels, lengths)
    places = selectors.position_places(labels, lengths, array["position"].values, "This array")
    # Indexing by prompt and position at once would make a lazy array build an index for each of its numbers.
    needed, places.values = _unique_places(places.values)
    nearby = array.drop_vars("position").isel(position=needed).rename(position="_nearby")
    picked = (nearby if nearby.__dask_graph__() else nearby.compute()).isel(_nearby=places.clip(min=0))
    if (places < 0).any():
        picked = _blank_where(picked, places < 0, nearby)
    order = ["mark" if dim == "position" and "mark" in labels.dims else dim for dim in array.dims]
    picked = picked.assign_coords({"position": labels} | selectors.mark_coords(position))
    return picked.transpose(*order, ..., missing_dims="ignore")


def _unique_places(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    needed = np.unique(places[places >= 0])
    return needed, np.where(places < 0, -1, np.searchsorted(needed, places))


def _blank_where(picked: Labelled, outside: xr.Variable, before: Labelled) -> Labelled:
    def blank(variable: xr.Variable) -> xr.Variable:
        return variable.where(~outside, {"f": np.nan, "i": -1, "b": False}.get(variable.dtype.kind, ""))

    coords = {name: blank(picked[name].variable) for name, old in before.coords.items() if "_nearby" in old.dims}
    if isinstance(picked, xr.DataArray):
        return picked.copy(data=blank(picked.variable).data).assign_coords(coords)
    values = {name: blank(picked[name].variable) for name, old in before.items() if "_nearby" in old.dims}
    return picked.assign(values).assign_coords(coords)
