"""What a lens is asked to report, and the Dataset that answers it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.layout import Tokens
from entoscope.errors import require_count, summarise
from entoscope.internals.of_xarray import text_variable
from entoscope.kernels.reducer import TARGET_ANSWERS
from entoscope.text.labels import Token

Targets = Token | Sequence[Token] | np.ndarray | xr.DataArray | None
TokenSets = Mapping[str, Token | Sequence[Token]] | None
Measures = str | Sequence[str]

# Marked as text, or xarray would load a lazy result's labels whole to find their type before saving them.
_TEXT = np.dtype(object, metadata={"element_type": str})

MEASURES = ("entropy", "kl")


class Output(NamedTuple):
    """A variable of a result: its dimensions beyond the cells', and what a cell that is not read holds."""

    sizes: dict[str, int]
    blank: Any = np.float32("nan")


class Report(NamedTuple):
    """Plain data. What differs from row to row rides on the array, as `_target` and `_final_row` coordinates."""

    top_k: int
    targets: np.ndarray | None
    row_targets: bool
    sets: list[np.ndarray]
    measures: tuple[str, ...]
    coords: dict[str, np.ndarray]

    def outputs(self) -> dict[str, Output]:
        top = {"top": self.top_k}
        outputs = {"token": Output(top, np.int64(-1)), "str_token": Output(top, np.array("", dtype=_TEXT))}
        outputs |= dict.fromkeys(("logit", "probability"), Output(top))
        if self.row_targets or self.targets is not None:
            sizes = {} if self.targets is None else {"target": len(self.targets)}
            outputs |= dict.fromkeys(TARGET_ANSWERS, Output(sizes))
        if self.sets:
            outputs["set_probability"] = Output({"token_set": len(self.sets)})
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
    sets = [token_list(tokens, cache, f"Token set {name!r}")[0] for name, tokens in (token_sets or {}).items()]
    if token_sets:
        coords["token_set"] = np.array(list(token_sets), dtype=object)
    measures = tuple(dict.fromkeys([measures] if isinstance(measures, str) else measures or ()))
    if unknown := [measure for measure in measures if measure not in MEASURES]:
        raise ValueError(f"Measure {unknown[0]!r} is unknown. Use 'entropy' or 'kl'.")
    if "kl" in measures:
        x = x.assign_coords(_final_row=_final_rows(x, cache))
    if taken := [dim for dim in coords if dim in x.dims]:
        raise ValueError(f"This array has a dimension {taken[0]!r}, which the result needs. Rename it first.")
    return x, Report(top_k, shared, per_row, sets, measures, coords)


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
    return list(tokens) if isinstance(tokens, list | tuple | range | set | frozenset) else [tokens]


def row_tokens(tokens: xr.DataArray, x: xr.DataArray, cache: xr.DataTree, name: str) -> xr.Variable:
    """A token id for each prompt and/or position of `x`, matched by label. It is -1 where there is none."""
    for dim in tokens.dims:
        if dim not in ("prompt", "position") or (dim not in x.coords and dim not in x.dims):
            raise ValueError(
                f"{name} varies over {dim!r}, which cannot be matched with this array's rows. Give one token for each "
                "of its prompts and/or positions, or a list for the same tokens in every row."
            )
    vocabulary, size = layout.vocabulary_of(cache), layout.vocab_size(cache)
    given = [_unmasked(item) for item in tokens.values.ravel().tolist()]
    ids = {item: -1 if item in (-1, "") else vocabulary.token_id(item, size) for item in set(given)}
    table = xr.Variable(tokens.dims, np.array([ids[item] for item in given]).reshape(tokens.shape))
    places: dict[Hashable, xr.Variable] = {}
    if "prompt" in tokens.dims:
        count = cache["tokens"].sizes["prompt_index"] if "tokens" in cache.children else None
        places["prompt"] = xr.Variable(x["prompt"].dims, selectors.prompt_places(tokens, x["prompt"], name, count))
    if "position" in tokens.dims:
        wanted = x["position"].variable.to_base_variable()
        if "position" not in tokens.coords and tokens.sizes["position"] == x.sizes.get("position"):
            places["position"] = xr.Variable("position", np.arange(wanted.size))
        else:
            lengths = x["prompt_length"].variable if "prompt_length" in x.coords else None
            places["position"] = selectors.position_places(wanted, lengths, tokens["position"].values, name)
    if "input_token" in tokens.coords and "input_token" in x.coords and set(tokens["input_token"].dims) <= set(places):
        theirs, ours = tokens["input_token"].variable.isel(places, missing_dims="ignore"), x["input_token"].variable
        if "position" in places and ((theirs != ours) & (ours >= 0)).any():
            raise ValueError(
                f"{name} was made for other prompts than this array's. Use next_tokens of the array's own cache, or "
                "drop the input_token coordinate if that is meant."
            )
    return table.isel(places).where(places.get("position", xr.Variable((), 0)) >= 0, -1)


def _unmasked(token: Any) -> Any:
    """xarray's `where` turns ids into floats, and those that it masks into NaN."""
    if isinstance(token, float):
        return -1 if math.isnan(token) else int(token) if token.is_integer() else token
    return token


def _final_rows(x: xr.DataArray, cache: xr.DataTree) -> xr.Variable:
    """The row of the final state that goes with each prompt and position of `x`."""
    if "states" not in cache.children or "final" not in cache["states"].variables:
        raise ValueError(
            "kl needs the model's final state, which this cache lacks. Record it with prompts, or give "
            "cache_from_arrays final_state=."
        )
    own = "run" in x.coords and (x["run"].values == cache.attrs["run"]).all()
    if not (own and all(name in x.coords and x[name].dtype.kind in "iu" for name in ("prompt", "position"))):
        raise ValueError(
            "kl compares each row with the model's prediction at the same prompt and position, but these rows are not "
            f"this cache's own prompts and positions (their labels are {summarise(x.coords)}). "
            "Average or relabel after the lens, steer with vector.reset_coords(drop=True), or leave 'kl' out."
        )
    tokens, prompts = Tokens.of(cache), x["prompt"].variable.to_base_variable()
    selectors.locate("prompt", prompts.values, np.arange(len(tokens.lengths)))
    lengths = prompts.copy(data=tokens.lengths[prompts.values])
    positions = selectors.absolute_positions(x["position"].variable.to_base_variable(), lengths)
    index = tokens.index(prompts.set_dims(positions.sizes).values, positions.values)
    return positions.copy(data=np.where((index >= 0) & tokens.kept[index], tokens.offsets()[index], -1))
