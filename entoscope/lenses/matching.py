"""Matching what is given for each prompt, position or mark with the rows of an array, by their labels."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from entoscope.cache import selectors

ROW_DIMS = ("prompt", "position", "mark", "row")

Places = dict[Hashable, xr.Variable]


def varies_by_row(given: Any, x: xr.DataArray) -> bool:
    """A dimension that is only called `row` or `mark`, with nothing to match it with, makes a plain list."""
    if not isinstance(given, xr.DataArray):
        return False
    labelled = {"prompt", "position"} & set(given.coords)
    return any(
        dim in ("prompt", "position") or labelled or dim in x.dims or dim in x.coords
        for dim in given.dims
        if dim in ROW_DIMS
    )


def by_row(like: xr.DataArray, values: np.ndarray, x: xr.DataArray, cache: xr.DataTree, name: str) -> xr.Variable:
    """`values`, which are labelled as `like` is, at the rows of `x`. They are -1 past a prompt's end."""
    is_packed = "row" in like.dims or ("mark" in like.dims and "mark" not in x.coords and "position" in like.coords)
    for dim in like.dims:
        needed = ("prompt", "position") if is_packed else (dim,)
        if dim not in ROW_DIMS or not all(each in x.coords or each in x.dims for each in needed):
            raise ValueError(
                f"{name} varies over {dim!r}, which cannot be matched with this array's rows. Give one token for each "
                "of its prompts and/or positions, or a list for the same tokens in every row."
            )
    places = _packed_places(like, values, x, name) if is_packed else _padded_places(like, x, cache, name)
    found = xr.Variable(like.dims, values).isel(places)
    for dim in places.keys() & (like.dims if is_packed else {"position"}):
        found = found.where(places[dim] >= 0, -1)
    if set(like.dims) - {"prompt"}:
        _require_same_rows(like, places, x, name)
    return found


def _padded_places(like: xr.DataArray, x: xr.DataArray, cache: xr.DataTree, name: str) -> Places:
    places: Places = {}
    if "prompt" in like.dims:
        count = cache["tokens"].sizes["prompt_index"] if "tokens" in cache.children else None
        prompts, index = x["prompt"], ...
        if prompts.dims not in ((), ("prompt",)):  # each of them has many rows
            index, distinct = pd.factorize(prompts.values.ravel())
            prompts = xr.DataArray(distinct)
        found = selectors.prompt_places(like, prompts, name, count)[index]
        places["prompt"] = xr.Variable(x["prompt"].dims, found.reshape(x["prompt"].shape))
    if "position" in like.dims:
        wanted = x["position"].variable.to_base_variable()
        if "position" not in like.coords and like.sizes["position"] == x.sizes.get("position"):
            places["position"] = xr.Variable("position", np.arange(wanted.size))
        else:
            lengths = selectors.Lengths.of(x)
            places["position"] = selectors.position_places(wanted, lengths, like["position"].values, name)
    if "mark" in like.dims:
        if "mark" not in like.coords:
            raise ValueError(f"{name} has no labels along mark. Name them, as in .assign_coords(mark=[...]).")
        places["mark"] = xr.Variable(
            x["mark"].dims, selectors.locate("mark", x["mark"].values, like["mark"].values, name)
        )
    return places


def _packed_places(like: xr.DataArray, values: np.ndarray, x: xr.DataArray, name: str) -> Places:
    if not all(label in like.coords for label in ("prompt", "position")) or like["position"].dtype.kind not in "iu":
        raise ValueError(
            f"{name} is over {like.dims}, and needs prompt and position coordinates to be matched by: its order is "
            "not used. Start from an array that has them, such as next_tokens(cache, packed=True)."
        )
    theirs, values = _keys(like["prompt"].variable, _positions(like), like.sizes), values.ravel()
    first = np.flatnonzero(~theirs.duplicated())
    held = theirs[first]
    for place in np.flatnonzero(values != values[first[held.get_indexer(theirs)]])[:1]:
        prompt, position = theirs[place]
        raise ValueError(f"{name} has different entries for position {position} of prompt {prompt}. Keep one of them.")

    labels, lengths = _positions(x), selectors.Lengths.of(x)
    prompts = x["prompt"].variable.to_base_variable()
    sizes = dict(prompts.sizes) | dict(labels.sizes)
    ours, is_real = _keys(prompts, labels, sizes), np.True_
    found = held.get_indexer(ours)
    if lengths is not None:
        is_real = (labels >= 0).set_dims(sizes).values.ravel()
        if (like["position"].values < 0).any() and "prompt_length" not in like.coords:
            from_end = (labels - lengths.prompt).where(labels < lengths.prompt, labels)
            found = np.where(found < 0, held.get_indexer(_keys(prompts, from_end, sizes)), found)
    for place in np.flatnonzero((found < 0) & is_real)[:1]:
        prompt, position = ours[place]
        raise ValueError(
            f"{name} has no entry for position {position} of prompt {prompt}. Give one for each row of this array, "
            "with -1 where there is none."
        )
    return {
        dim: xr.Variable(tuple(sizes), np.where(is_real, index, -1).reshape(tuple(sizes.values())))
        for dim, index in zip(like.dims, np.unravel_index(first[found], like.shape), strict=True)
    }


def _positions(array: xr.DataArray) -> xr.Variable:
    """Counted from each prompt's start, if the lengths are known."""
    labels, lengths = array["position"].variable.to_base_variable(), selectors.Lengths.of(array)
    return labels if lengths is None else selectors.absolute_positions(labels, lengths)


def _keys(prompts: xr.Variable, positions: xr.Variable, sizes: Any) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays(
        [each.to_base_variable().set_dims(dict(sizes)).values.ravel() for each in (prompts, positions)]
    )


def _require_same_rows(like: xr.DataArray, places: Places, x: xr.DataArray, name: str) -> None:
    def theirs(label: xr.Variable) -> xr.Variable:
        return label.to_base_variable().isel(places, missing_dims="ignore")

    if "input_token" in like.coords and "input_token" in x.coords:
        ours = x["input_token"].variable
        if ((theirs(like["input_token"].variable) != ours) & (ours >= 0)).any():
            raise ValueError(
                f"{name} was made for other prompts than this array's. Use next_tokens of the array's own cache, or "
                "drop the input_token coordinate if that is meant."
            )
    by_mark = "mark" in like.dims and all("mark" in each.coords and "position" in each.coords for each in (like, x))
    if by_mark and (theirs(_positions(like)) != _positions(x)).any():
        raise ValueError(
            f"{name} has its marks at other positions than this array's. Select both with the same position=, or "
            "drop its position coordinate if that is meant."
        )
