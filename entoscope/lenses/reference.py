"""The final predictions that `kl` and `top1` compare each row with: the cache's own, or another run's."""

import numpy as np
import torch
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.rows import lengths_of
from entoscope.cache.views import read_rows
from entoscope.errors import summarise
from entoscope.kernels.devices import to_tensor


def final_rows(x: xr.DataArray, cache: xr.DataTree, reference: xr.DataTree, measure: str) -> xr.Variable:
    """The row of the reference's final state that goes with each prompt and position of `x`; -1 on padding."""
    layout.final_states(reference, measure if reference is cache else "reference=")
    runs = set(x["run"].values.flat) if "run" in x.coords else set()
    source = next((each for each in (reference, cache) if runs == {each.attrs.get("run")}), None)
    if source is None or not all(name in x.coords and x[name].dtype.kind in "iu" for name in ("prompt", "position")):
        raise ValueError(
            f"{measure} compares each row with the model's prediction at the same prompt and position, but these rows "
            f"are not this cache's own prompts and positions (their labels are {summarise(x.coords)}). "
            f"Average or relabel after the lens, steer with vector.reset_coords(drop=True), or leave {measure!r} out."
        )
    if reference is not cache:
        _require_same_vocabulary(cache, reference)
    if reference is not source:
        _require_same_tokens(source, reference)
    tokens, prompts = Tokens.of(source), x["prompt"].variable.to_base_variable()
    selectors.locate("prompt", prompts.values, np.arange(len(tokens.lengths)))
    positions = selectors.absolute_positions(x["position"].variable.to_base_variable(), lengths_of(tokens, prompts))
    index = tokens.index(prompts.set_dims(positions.sizes).values, positions.values)
    theirs = tokens if reference is source else Tokens.of(reference)
    if reference is not cache and (missing := (index >= 0) & ~theirs.kept[index]).any():
        raise ValueError(
            f"reference= has no final state at position {summarise(np.unique(positions.values[missing]))} of some "
            "prompts. Record it with those positions, or select others."
        )
    return positions.copy(data=np.where((index >= 0) & theirs.kept[index], theirs.offsets()[index], -1))


def _require_same_vocabulary(cache: xr.DataTree, reference: xr.DataTree) -> None:
    remedy = "Give a run of a model with the same vocabulary, recorded with its tokenizer."
    size, their_size = layout.vocab_size(cache), layout.vocab_size(reference)
    if size != their_size:
        raise ValueError(f"reference= has a vocabulary of {their_size} tokens, and this cache one of {size}. {remedy}")
    vocabularies = layout.vocabulary_of(cache), layout.vocabulary_of(reference)
    if vocabularies[0] is not vocabularies[1]:
        ours, theirs = (each.first_labels(size) for each in vocabularies)
        for token in np.flatnonzero(ours != theirs)[:1]:
            raise ValueError(f"Token {token} is '{theirs[token]}' in reference=, and '{ours[token]}' here. {remedy}")


def _require_same_tokens(cache: xr.DataTree, reference: xr.DataTree) -> None:
    if not (layout.has_token_ids(cache) and layout.has_token_ids(reference)):
        raise ValueError("reference= needs both caches to know their tokens. Give cache_from_arrays tokens=.")
    ours, theirs = Tokens.of(cache), Tokens.of(reference)
    if ours.kind != theirs.kind:
        raise ValueError(f"reference= is of another kind of model ({theirs.kind}). Give a run of a {ours.kind} model.")
    _require_same_ids(ours.as_given, theirs.as_given)
    _require_same_ids(ours, theirs)


def _require_same_ids(ours: Tokens, theirs: Tokens) -> None:
    if np.array_equal(ours.lengths, theirs.lengths) and np.array_equal(ours.ids, theirs.ids):
        return
    count, remedy = len(ours.lengths), "Record both on the same tokens, with the same prepend_bos."
    if count != len(theirs.lengths):
        raise ValueError(f"reference= has {len(theirs.lengths)} prompts, and this cache has {count}. {remedy}")
    prompt = next(i for i in range(count) if not np.array_equal(ours.of_prompt(i), theirs.of_prompt(i)))
    raise ValueError(
        f"Prompt {prompt} has the tokens {summarise(theirs.of_prompt(prompt))} in reference=, and "
        f"{summarise(ours.of_prompt(prompt))} in this cache. {remedy}"
    )


def final_states(cache: xr.DataTree, rows: np.ndarray, device: torch.device) -> torch.Tensor:
    """NaN for row -1. `rows` are distinct and in order."""
    states = to_tensor(read_rows(cache["states"].variables["final"], rows.clip(min=0)), device)
    return torch.where(torch.tensor(rows[:, None] < 0, device=device), torch.nan, states)
