"""What a lens is asked to report, and the Dataset that answers it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.rows import lengths_of
from entoscope.errors import require_count, summarise
from entoscope.internals.of_xarray import text_variable
from entoscope.kernels.reducer import TARGET_ANSWERS
from entoscope.lenses.targets import Targets, is_per_row, row_sets, row_tokens, token_list
from entoscope.text.labels import Token

TokenSets = Mapping[str, Targets | Sequence[Sequence[Token]]] | None
Measures = str | Sequence[str]

# Marked as text, or xarray would load a lazy result's labels whole to find their type before saving them.
_TEXT = np.dtype(object, metadata={"element_type": str})

MEASURES = ("entropy", "kl")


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

    def outputs(self) -> dict[str, Output]:
        top = {"top": self.top_k}
        outputs = {"token": Output(top, np.int64(-1)), "str_token": Output(top, np.array("", dtype=_TEXT))}
        outputs |= dict.fromkeys(("logit", "probability"), Output(top))
        if self.row_targets or self.targets is not None:
            sizes = {} if self.targets is None else {"target": len(self.targets)}
            outputs |= dict.fromkeys(TARGET_ANSWERS, Output(sizes))
        if "token_set" in self.coords:
            outputs["set_probability"] = Output({"token_set": len(self.coords["token_set"])})
        return outputs | dict.fromkeys(self.measures, Output({}))


def ask(
    x: xr.DataArray, cache: xr.DataTree, top_k: int, targets: Targets, token_sets: TokenSets, measures: Measures
) -> tuple[xr.DataArray, Report]:
    """Check what is asked against the cache, and attach their per-row parts to `x`."""
    top_k = require_count("top_k", top_k, 1, layout.vocab_size(cache))
    coords: dict[str, np.ndarray] = {"top": np.arange(top_k)}
    shared, per_row = None, isinstance(targets, xr.DataArray) and bool({"prompt", "position"} & set(targets.dims))
    if isinstance(targets, xr.DataArray) and per_row:
        ids = row_tokens(targets, x, cache, "targets")
        x = x.assign_coords(_target=ids, target=text_variable(ids.dims, layout.vocabulary_of(cache).labels(ids.values)))
    elif targets is not None:
        shared, coords["target"] = token_list(targets, cache, "targets")
    if token_sets is not None and not isinstance(token_sets, Mapping):
        raise ValueError(f"token_sets={token_sets!r} is not understood. Write it as {{'name': [tokens]}}.")
    named, members = {f"Token set {name!r}": tokens for name, tokens in (token_sets or {}).items()}, None
    if any(map(is_per_row, named.values())):
        choice, members = row_sets(named, x, cache)
        x, named = x.assign_coords(_sets=choice), {}
    sets = [token_list(tokens, cache, name)[0] for name, tokens in named.items()]
    if token_sets:
        coords["token_set"] = np.array(list(token_sets), dtype=object)
    measures = tuple(dict.fromkeys([measures] if isinstance(measures, str) else measures or ()))
    if unknown := [measure for measure in measures if measure not in MEASURES]:
        raise ValueError(f"Measure {unknown[0]!r} is unknown. Use 'entropy' or 'kl'.")
    if "kl" in measures:
        x = x.assign_coords(_final_row=_final_rows(x, cache))
    if taken := [dim for dim in coords if dim in x.dims]:
        raise ValueError(f"This array has a dimension {taken[0]!r}, which the result needs. Rename it first.")
    return x, Report(top_k, shared, per_row, sets, members, measures, coords)


def _final_rows(x: xr.DataArray, cache: xr.DataTree) -> xr.Variable:
    """The row of the final state that goes with each prompt and position of `x`."""
    layout.final_states(cache, "kl")
    own = "run" in x.coords and (x["run"].values == cache.attrs["run"]).all()
    if not (own and all(name in x.coords and x[name].dtype.kind in "iu" for name in ("prompt", "position"))):
        raise ValueError(
            "kl compares each row with the model's prediction at the same prompt and position, but these rows are not "
            f"this cache's own prompts and positions (their labels are {summarise(x.coords)}). "
            "Average or relabel after the lens, steer with vector.reset_coords(drop=True), or leave 'kl' out."
        )
    tokens, prompts = Tokens.of(cache), x["prompt"].variable.to_base_variable()
    selectors.locate("prompt", prompts.values, np.arange(len(tokens.lengths)))
    positions = selectors.absolute_positions(x["position"].variable.to_base_variable(), lengths_of(tokens, prompts))
    index = tokens.index(prompts.set_dims(positions.sizes).values, positions.values)
    return positions.copy(data=np.where((index >= 0) & tokens.kept[index], tokens.offsets()[index], -1))
