"""The tokens that a caller asks about: the same for every row, or each row's own."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.text.labels import Token

Targets = Token | Sequence[Token] | np.ndarray | xr.DataArray | None

_ROW_DIMS = ("prompt", "position")
_LISTS = (list, tuple, range, set, frozenset)


def token_list(tokens: Any, cache: xr.DataTree, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids of a token or a list of tokens, without repeats, and their text."""
    items = as_list(tokens)
    if not items:
        raise ValueError(f"{name} is empty. Give at least one token.")
    vocabulary, size = layout.vocabulary_of(cache), layout.vocab_size(cache)
    texts: dict[int, str] = {}
    for item in items:
        token = vocabulary.token_id(item, size)
        texts.setdefault(token, item if isinstance(item, str) else vocabulary.label(token))
    return np.array(list(texts)), np.array(list(texts.values()), dtype=object)


def as_list(tokens: Any) -> list[Any]:
    tokens = tokens.values if isinstance(tokens, xr.DataArray) else tokens
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    return list(tokens) if isinstance(tokens, _LISTS) else [tokens]


def in_prompt_order(tokens: Any, name: str) -> list[Any]:
    """A list with an entry for each prompt."""
    if isinstance(tokens, pd.Series) and not tokens.index.is_monotonic_increasing:
        raise ValueError(
            f"{name} is a Series whose index is out of order, so it could be meant by index or by place. Pass "
            "list(series) for its order, or sort_index() first."
        )
    return as_list(tokens)


def is_per_row(tokens: Any) -> bool:
    """Whether a set of tokens is one for each prompt or position."""
    if isinstance(tokens, xr.DataArray):
        return bool(set(_ROW_DIMS) & set(tokens.dims))
    return any(isinstance(item, _LISTS) or getattr(item, "ndim", 0) for item in as_list(tokens))


def row_tokens(tokens: xr.DataArray, x: xr.DataArray, cache: xr.DataTree, name: str) -> xr.Variable:
    """A token id for each prompt and/or position of `x`, matched by label. It is -1 where there is none."""
    return _by_row(tokens, _ids(tokens.values, cache), x, cache, name)


def row_sets(sets: Mapping[str, Any], x: xr.DataArray, cache: xr.DataTree) -> tuple[xr.Variable, np.ndarray]:
    """Each row's choice, and the distinct members of each set for each choice: `[choice, set, member]`."""
    tables, choices = [], []
    for name, tokens in sets.items():
        if not is_per_row(tokens):
            tables.append(token_list(tokens, cache, name)[0][None])
            choices.append(xr.Variable((), 0))
            continue
        if not isinstance(tokens, xr.DataArray):
            lists = list(map(as_list, in_prompt_order(tokens, name)))
            padded = [each + [-1] * (max(map(len, lists)) - len(each)) for each in lists]
            tokens = xr.DataArray(np.array(padded, dtype=object), dims=("prompt", "member"))
        others = [dim for dim in tokens.dims if dim not in _ROW_DIMS]
        if len(others) > 1 or set(others) & set(x.dims) or not tokens.size:
            raise ValueError(
                f"{name} has the sizes {dict(tokens.sizes)}. Give its members along one dimension of their own, beside "
                "prompt and/or position."
            )
        rows = tokens.isel(dict.fromkeys(others, 0), drop=True)
        ids = np.sort(_ids(tokens.transpose(..., *others).values, cache).reshape(rows.size, -1))
        tables.append(np.where(np.diff(ids, prepend=-1) == 0, -1, ids))
        choices.append(_by_row(rows, np.arange(rows.size).reshape(rows.shape), x, cache, name))
    sizes = {dim: size for each in choices for dim, size in each.sizes.items()}
    members = np.full((math.prod(sizes.values()), len(tables), max(each.shape[1] for each in tables)), -1)
    for i, (table, choice) in enumerate(zip(tables, choices, strict=True)):
        chosen = choice.set_dims(sizes).values.ravel()
        members[chosen >= 0, i, : table.shape[1]] = table[chosen[chosen >= 0]]
    return xr.Variable(tuple(sizes), np.arange(len(members)).reshape(tuple(sizes.values()))), members


def _ids(tokens: np.ndarray, cache: xr.DataTree) -> np.ndarray:
    vocabulary, size = layout.vocabulary_of(cache), layout.vocab_size(cache)
    given = [unmasked(item) for item in tokens.ravel().tolist()]
    ids = {item: -1 if item in (-1, "") else vocabulary.token_id(item, size) for item in set(given)}
    return np.array([ids[item] for item in given]).reshape(tokens.shape)


def _by_row(like: xr.DataArray, values: np.ndarray, x: xr.DataArray, cache: xr.DataTree, name: str) -> xr.Variable:
    """`values`, which are labelled as `like` is, at the rows of `x`."""
    for dim in like.dims:
        if dim not in _ROW_DIMS or (dim not in x.coords and dim not in x.dims):
            raise ValueError(
                f"{name} varies over {dim!r}, which cannot be matched with this array's rows. Give one token for each "
                "of its prompts and/or positions, or a list for the same tokens in every row."
            )
    places: dict[Hashable, xr.Variable] = {}
    if "prompt" in like.dims:
        count = cache["tokens"].sizes["prompt_index"] if "tokens" in cache.children else None
        places["prompt"] = xr.Variable(x["prompt"].dims, selectors.prompt_places(like, x["prompt"], name, count))
    if "position" in like.dims:
        wanted = x["position"].variable.to_base_variable()
        if "position" not in like.coords and like.sizes["position"] == x.sizes.get("position"):
            places["position"] = xr.Variable("position", np.arange(wanted.size))
        else:
            lengths = selectors.Lengths.of(x)
            places["position"] = selectors.position_places(wanted, lengths, like["position"].values, name)
    if "input_token" in like.coords and "input_token" in x.coords and set(like["input_token"].dims) <= set(places):
        theirs, ours = like["input_token"].variable.isel(places, missing_dims="ignore"), x["input_token"].variable
        if "position" in places and ((theirs != ours) & (ours >= 0)).any():
            raise ValueError(
                f"{name} was made for other prompts than this array's. Use next_tokens of the array's own cache, or "
                "drop the input_token coordinate if that is meant."
            )
    return xr.Variable(like.dims, values).isel(places).where(places.get("position", xr.Variable((), 0)) >= 0, -1)


def unmasked(token: Any) -> Any:
    """xarray's `where` turns ids into floats, and those that it masks into NaN."""
    if isinstance(token, float):
        return -1 if math.isnan(token) else int(token) if token.is_integer() else token
    return token
