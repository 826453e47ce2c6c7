"""What a lens is asked to report, and the Dataset that answers it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.errors import require_count
from entoscope.internals.of_xarray import text_variable
from entoscope.kernels.reducer import TARGET_ANSWERS
from entoscope.lenses.matching import varies_by_row
from entoscope.lenses.reference import final_rows
from entoscope.lenses.targets import Targets, is_per_row, row_sets, row_tokens, token_list, token_lists
from entoscope.store.reading import CacheHandle, plain
from entoscope.text.labels import Token

TokenSets = Mapping[str, Targets | Sequence[Sequence[Token]]] | None
Measures = str | Sequence[str]

# Marked as text, or xarray would load a lazy result's labels whole to find their type before saving them.
_TEXT = np.dtype(object, metadata={"element_type": str})

MEASURES = ("entropy", "kl", "top1")


class Output(NamedTuple):
    """A variable of a result: its dimensions beyond the cells', and what a cell that is not read holds."""

    sizes: dict[str, int]
    blank: Any = np.float32("nan")


class Report(NamedTuple):
    """Plain data. What differs from row to row rides on the array, as `_target`, `_sets` and `_final_row`."""

    top_k: int
    targets: np.ndarray | None
    row_targets: bool
    sets: list[np.ndarray]
    row_sets: np.ndarray | None  # [choice, set, member], padded with -1; `_sets` is each row's choice
    measures: tuple[str, ...]
    coords: dict[str, np.ndarray]
    reference: CacheHandle | None  # whose final states `_final_row` counts

    def outputs(self) -> dict[str, Output]:
        top = {"top": self.top_k}
        outputs = {"token": Output(top, np.int64(-1)), "str_token": Output(top, np.array("", dtype=_TEXT))}
        outputs |= dict.fromkeys(("logit", "probability"), Output(top))
        if self.row_targets or self.targets is not None:
            sizes = {} if self.targets is None else {"target": len(self.targets)}
            outputs |= dict.fromkeys(TARGET_ANSWERS, Output(sizes))
        if "token_set" in self.coords:
            outputs["set_probability"] = Output({"token_set": len(self.coords["token_set"])})
        return outputs | {name: Output({}) for name in self.measures if name != "top1"}  # made from `token`


def ask(
    x: xr.DataArray,
    cache: xr.DataTree,
    top_k: int,
    targets: Targets,
    token_sets: TokenSets,
    measures: Measures,
    reference: xr.DataTree | None,
) -> tuple[xr.DataArray, Report]:
    """Check what is asked against the cache, and attach their per-row parts to `x`."""
    top_k = require_count("top_k", top_k, 1, layout.vocab_size(cache))
    coords: dict[str, np.ndarray] = {"top": np.arange(top_k)}
    shared, per_row = None, varies_by_row(targets, x)
    if isinstance(targets, xr.DataArray) and per_row:
        ids = row_tokens(targets, x, cache, "targets")
        x = x.assign_coords(_target=ids, target=text_variable(ids.dims, layout.vocabulary_of(cache).labels(ids.values)))
    elif targets is not None:
        shared, coords["target"] = token_list(targets, cache, "targets")
    if token_sets is not None and not isinstance(token_sets, Mapping):
        raise ValueError(f"token_sets={repr(token_sets)[:60]} is not understood. Write it as {{'name': [tokens]}}.")
    named, members = {f"Token set {name!r}": tokens for name, tokens in (token_sets or {}).items()}, None
    if any(is_per_row(tokens, x) for tokens in named.values()):
        choice, members = row_sets(named, x, cache)
        x, named = x.assign_coords(_sets=choice), {}
    sets = [ids for ids, _ in token_lists(named, cache)] if named else []
    if token_sets:
        coords["token_set"] = np.array(list(token_sets), dtype=object)
    measures = tuple(dict.fromkeys([measures] if isinstance(measures, str) else measures or ()))
    if unknown := [measure for measure in measures if measure not in MEASURES]:
        raise ValueError(f"Measure {unknown[0]!r} is unknown. Use 'entropy', 'kl' or 'top1'.")
    handle = None
    if compared := [measure for measure in measures if measure != "entropy"]:
        if reference is not None and not isinstance(reference, xr.DataTree):
            raise ValueError(f"reference= is a {type(reference).__name__}. Give a cache, from record or open_cache.")
        reference = cache if reference is None else plain(reference)
        x, handle = x.assign_coords(_final_row=final_rows(x, cache, reference, compared[0])), CacheHandle(reference)
    elif reference is not None:
        raise ValueError("reference= is what 'kl' and 'top1' compare with. Name one in measures=, or leave it out.")
    if taken := [dim for dim in coords if dim in x.dims]:
        raise ValueError(f"This array has a dimension {taken[0]!r}, which the result needs. Rename it first.")
    return x, Report(top_k, shared, per_row, sets, members, measures, coords, handle)
