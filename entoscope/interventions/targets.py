"""What `patch` measures in each prompt: a token, a set of tokens, or a string of several."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import selectors
from entoscope.errors import argument
from entoscope.interventions.runs import Run
from entoscope.lenses.targets import as_list, in_prompt_order, unmasked
from entoscope.text.labels import TokenizerVocabulary


class Target(NamedTuple):
    ids: np.ndarray  # [prompt, step, member], padded with -1: before a prompt's first step, and after its last member
    texts: np.ndarray

    @property
    def is_single(self) -> bool:
        return self.ids.shape[1:] == (1, 1)

    def tail(self, prompt: int) -> np.ndarray:
        """The tokens that must follow the prompt for all the steps to be predicted."""
        ids = self.ids[prompt, :-1, 0]
        return ids[ids >= 0]


def read_target(given: Any, name: str, run: Run, vocab: int) -> Target:
    count, vocabulary = len(run.inputs), run.vocabulary
    items = for_each_prompt(
        given, name, count, "; for a set of tokens, a list for each, such as [tokens] * len(prompts)"
    )
    rows, texts = [], []
    for prompt, item in enumerate(items):
        if isinstance(item, str):
            rows.append(np.array(_spelling(item, name, run, prompt, vocab))[:, None])
            texts.append(item)
            continue
        members = [each for each in map(unmasked, as_list(item)) if each not in (-1, "")]
        if not members:
            raise ValueError(f"{name} has no token for prompt {prompt}. Give one, or leave that prompt out.")
        rows.append(np.unique([_member(each, name, run, prompt, vocab) for each in members])[None])
        texts.append(vocabulary.listing(rows[-1][0], " or "))
    ids = np.full((count, *np.max([row.shape for row in rows], axis=0)), -1)
    for padded, row in zip(ids, rows, strict=True):
        padded[-len(row) :, : row.shape[1]] = row
    return Target(ids, np.array(texts, dtype=object))


def _spelling(text: str, name: str, run: Run, prompt: int, vocab: int) -> list[int]:
    vocabulary, before = run.vocabulary, run.inputs[prompt]
    if run.kind == "decoder" or not isinstance(vocabulary, TokenizerVocabulary):
        return vocabulary.spelling(text, before, vocab)
    ids = vocabulary.filling(text) if run.kind == "masked" else vocabulary.answer(text, before)
    vocabulary.require_known(text, ids)
    if run.kind == "masked":
        _require_one(ids, text, name, run, "a masked model predicts one token at each position")
    return [vocabulary.token_id(token, vocab) for token in ids]


def _member(token: Any, name: str, run: Run, prompt: int, vocab: int) -> int:
    """A word means the same in a set as alone."""
    if run.kind == "decoder" or not isinstance(token, str):
        return run.vocabulary.token_id(token, vocab)
    ids = _spelling(token, name, run, prompt, vocab)
    _require_one(ids, token, name, run, "a set holds single tokens")
    return ids[0]


def _require_one(ids: list[int], text: str, name: str, run: Run, reason: str) -> None:
    if len(ids) > 1:
        raise ValueError(
            f"{argument(name, text[:80])} is {len(ids)} tokens, '{'|'.join(run.vocabulary.labels(ids[:20]))}', and "
            f"{reason}. Choose a word that is one token, or give one of these."
        )


def for_each_prompt(given: Any, name: str, count: int, remedy: str = "") -> list[Any]:
    if isinstance(given, xr.DataArray) and given.ndim:
        if "prompt" not in given.dims or given.ndim > 2 or "position" in given.dims:
            raise ValueError(
                f"{name} is over {given.dims}. Give it over 'prompt', and for sets over one more dimension; "
                "for answers of several tokens, give their strings."
            )
        order = selectors.prompt_places(given, xr.DataArray(np.arange(count), dims="prompt"), name, None)
        items = given.transpose("prompt", ...).values[order].tolist()
        size = given.sizes["prompt"]
    elif isinstance(given, list | tuple | range) or bool(getattr(given, "ndim", False)):
        items = in_prompt_order(given, name)
        size = len(items)
    else:
        return [given.item() if hasattr(given, "item") else given] * count
    if size != count:
        raise ValueError(f"{name} has {size} values for {count} prompts. Give one for each{remedy}.")
    return items
