"""The tokens that a caller asks about: the same for every row, or each row's own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from entoscope.cache import layout
from entoscope.lenses.matching import ROW_DIMS, by_row, varies_by_row
from entoscope.text.labels import Token

Targets = Token | Sequence[Token] | np.ndarray | xr.DataArray | None

_LISTS = (list, tuple, range, set, frozenset)


def token_list(tokens: Any, cache: xr.DataTree, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids of a token or a list of tokens, without repeats, and their text."""
    return next(token_lists({name: tokens}, cache))


def token_lists(named: Mapping[str, Any], cache: xr.DataTree) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    vocabulary, size = layout.vocabulary_of(cache), layout.vocab_size(cache)
    for name, tokens in named.items():
        if not (items := as_list(tokens)):
            raise ValueError(f"{name} is empty. Give at least one token.")
        texts: dict[int, str] = {}
        for item in items:
            token = vocabulary.token_id(item, size)
            texts.setdefault(token, item if isinstance(item, str) else vocabulary.label(token))
        yield np.array(list(texts)), np.array(list(texts.values()), dtype=object)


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


def is_per_row(tokens: Any, x: xr.DataArray) -> bool:
    """Whether a set of tokens is one for each prompt or position."""
    if isinstance(tokens, xr.DataArray):
        return varies_by_row(tokens, x)
    return any(isinstance(item, _LISTS) or getattr(item, "ndim", 0) for item in as_list(tokens))


def row_tokens(tokens: xr.DataArray, x: xr.DataArray, cache: xr.DataTree, name: str) -> xr.Variable:
    """A token id for each prompt and/or position of `x`, matched by label. It is -1 where there is none."""
    return by_row(tokens, _ids(tokens.values, cache), x, cache, name)


def row_sets(sets: Mapping[str, Any], x: xr.DataArray, cache: xr.DataTree) -> tuple[xr.Variable, np.ndarray]:
    """Each row's choice, and the distinct members of each set for each choice: `[choice, set, member]`."""
    tables, choices = [], []
    for name, tokens in sets.items():
        if not is_per_row(tokens, x):
            tables.append(token_list(tokens, cache, name)[0][None])
            choices.append(xr.Variable((), 0))
            continue
        if not isinstance(tokens, xr.DataArray):
            lists = list(map(as_list, in_prompt_order(tokens, name)))
            longest = max(map(len, lists))
            padded = [each + [-1] * (longest - len(each)) for each in lists]
            tokens = xr.DataArray(np.array(padded, dtype=object), dims=("prompt", "member"))
        others = [dim for dim in tokens.dims if dim not in ROW_DIMS]
        if len(others) > 1 or set(others) & set(x.dims) or not tokens.size:
            raise ValueError(
                f"{name} has the sizes {dict(tokens.sizes)}. Give its members along one dimension of their own, beside "
                "prompt and/or position."
            )
        rows = tokens.isel(dict.fromkeys(others, 0), drop=True)
        ids = np.sort(_ids(tokens.transpose(..., *others).values, cache).reshape(rows.size, -1))
        table, choice = np.unique(np.where(np.diff(ids, prepend=-1) == 0, -1, ids), axis=0, return_inverse=True)
        tables.append(table)
        choices.append(by_row(rows, choice.reshape(rows.shape), x, cache, name))
    sizes = {dim: size for each in choices for dim, size in each.sizes.items()}
    of_rows = np.stack([choice.set_dims(sizes).values.ravel() for choice in choices], axis=1)
    distinct, index = np.unique(of_rows, axis=0, return_inverse=True)
    members = np.full((len(distinct), len(tables), max(each.shape[1] for each in tables)), -1)
    for i, (table, chosen) in enumerate(zip(tables, distinct.T, strict=True)):
        members[chosen >= 0, i, : table.shape[1]] = table[chosen[chosen >= 0]]
    return xr.Variable(tuple(sizes), index.reshape(tuple(sizes.values()))), members


def _ids(tokens: np.ndarray, cache: xr.DataTree) -> np.ndarray:
    vocabulary, size = layout.vocabulary_of(cache), layout.vocab_size(cache)
    flat, index = tokens.ravel(), slice(None)
    if flat.dtype.kind in "iuf":  # a corpus has far fewer distinct tokens than tokens
        index, flat = pd.factorize(flat, use_na_sentinel=False)
    given = [unmasked(item) for item in flat.tolist()]
    ids = {item: -1 if item in (-1, "") else vocabulary.token_id(item, size) for item in set(given)}
    return np.array([ids[item] for item in given])[index].reshape(tokens.shape)


def unmasked(token: Any) -> Any:
    """xarray's `where` turns ids into floats, and those that it masks into NaN."""
    if isinstance(token, float):
        return -1 if math.isnan(token) else int(token) if token.is_integer() else token
    return token
