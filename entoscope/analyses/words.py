"""From words to positions in prompts, and to the tokens that start them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.layout import Tokens
from entoscope.errors import argument, is_integer
from entoscope.lenses.targets import as_list, in_prompt_order
from entoscope.store.reading import plain
from entoscope.text.labels import TokenizerVocabulary, token_bytes
from entoscope.text.spelled import Spelled, spelled_rows

_OF_TOKENIZE = {"token", "str_token", "attention_mask", "special", "start", "end"}

SourceOf = Callable[[int], Spelled | None]  # what the encoder read for a prompt, if there is one


def find(
    cache_or_tokens: xr.DataTree | xr.Dataset,
    texts: Any,
    *,
    token: Literal["first", "last", "all"] = "last",
    occurrence: Any = None,
) -> xr.DataArray:
    """Where a text lies in each prompt, as `record` counts positions, whatever the padding.

    Args:
        cache_or_tokens: A cache, or the result of `tokenize`. An encoder-decoder's cache has the decoder's tokens.
        texts: One text, or one for each prompt. An answer or generated text is searched if the prompt lacks it.
        token: The text's "first" or "last" token; or "all", for a boolean array over `(prompt, position)`.
        occurrence: Which, if it occurs more than once: 0 is the first and -1 the last. One, or one for each prompt.

    Example:
        >>> tokens = es.tokenize("gpt2", ["The Eiffel Tower is in", "Mount Fuji is in"])
        >>> es.find(tokens, ["Eiffel Tower", "Mount Fuji"]).values.tolist()
        [5, 2]
    """
    if not isinstance(token, str) or token not in ("first", "last", "all"):
        raise ValueError(f"{argument('token', token)} is unknown. Use 'first', 'last' or 'all'.")
    rows, prompts, lengths, source_of = _prompts_of(cache_or_tokens)
    asked = _for_each(texts, "texts", prompts), _for_each(occurrence, "occurrence", prompts)
    first, last, given = np.array(list(map(functools.partial(_span, source_of), rows, prompts, *asked))).T
    if token != "all":
        return xr.DataArray(first if token == "first" else last, {"prompt": prompts}, "prompt")
    # It reaches into answers only if it must, so that it also fits a run without them.
    position = np.arange(max(given.max(), last.max() + 1))
    coords = {"prompt": prompts, "position": position} | {name: ("prompt", n) for name, n in lengths.items()}
    return xr.DataArray((position >= first[:, None]) & (position <= last[:, None]), coords, ("prompt", "position"))


def _prompts_of(source: Any) -> tuple[Iterable[Spelled], np.ndarray, dict[str, np.ndarray], SourceOf]:
    """The prompts, their labels, and the lengths by which an edit tells that a position means the same in its run."""
    if isinstance(source, xr.Dataset) and set(source) >= _OF_TOKENIZE and "position" in source.dims:
        source = source if "prompt" in source.dims else source.expand_dims("prompt")
        rows = spelled_rows(source)
        return rows, source["prompt"].values, {"prompt_length": np.array([row.given for row in rows])}, lambda _: None
    if not isinstance(source, xr.DataTree):
        raise ValueError(
            f"A {type(source).__name__} cannot be searched. Give a cache, or the whole result of tokenize."
        )
    cache = plain(source)
    tokens, vocabulary = Tokens.of(cache), layout.vocabulary_of(cache)
    if not layout.has_token_ids(cache) or not cache["vocabulary"].data_vars:
        raise ValueError(
            "This cache does not know the text of its tokens. Record it with tokenizer=, or give cache_from_arrays "
            "tokens= and labels=."
        )
    labels, special = vocabulary.labels(tokens.ids), np.isin(tokens.ids, vocabulary.special_ids)
    rules = vocabulary.adds_space(), layout.kind_of(cache), vocabulary.word_rules

    def spelled() -> Iterator[Spelled]:
        for own, given in zip(map(slice, tokens.starts, tokens.starts[1:]), tokens.given_lengths, strict=True):
            yield Spelled(tokens.ids[own], labels[own], special[own], given, *rules)

    def source_of(prompt: int) -> Spelled | None:
        if tokens.sources is None:
            return None
        ids = tokens.sources[prompt]
        return Spelled(ids, vocabulary.labels(ids), np.isin(ids, vocabulary.special_ids), len(ids), *rules)

    lengths = {"prompt_length": tokens.prompt_lengths}
    lengths |= {"given_length": tokens.given_lengths} if cache.attrs.get("generate") else {}
    lengths |= {} if tokens.answer is None else {"answer_length": tokens.lengths - tokens.prompt_lengths}
    return spelled(), np.arange(len(tokens.lengths)), lengths, source_of


def _span(source_of: SourceOf, row: Spelled, prompt: int, text: Any, occurrence: Any) -> tuple[int, int, int]:
    if not isinstance(text, str) or not text:
        raise ValueError(f"The text for prompt {prompt} is {repr(text)[:60]}. Give a string that is not empty.")
    if occurrence is not None and not is_integer(occurrence):
        raise ValueError(f"{argument('occurrence', occurrence)} is not understood. Give a whole number.")
    spans = row.spans(text)
    if not spans and (source := source_of(prompt)) and source.spans(text):
        raise ValueError(
            f"{text[:80]!r} is in what the encoder read for prompt {prompt}, but this cache's positions are the "
            f"decoder's, whose tokens are {row.shown()}. For a key position of 'cross.pattern', use "
            'find(tokenize(cache, prompts, padding_side="right"), ...).'
        )
    if not spans:
        raise ValueError(
            f"{text[:80]!r} is not in prompt {prompt}, whose tokens are {row.shown()}. Check its case and its spaces."
        )
    if len(spans) > 1 if occurrence is None else not -len(spans) <= occurrence < len(spans):
        raise ValueError(
            f"{text[:80]!r} occurs {'once' if len(spans) == 1 else f'{len(spans)} times'} in prompt {prompt}, whose "
            f"tokens are {row.shown()}. Give {argument('occurrence')} from {-len(spans)} to {len(spans) - 1}, or a "
            "longer text."
        )
    return *spans[occurrence or 0], row.given


def word_starts(cache: xr.DataTree, words: Any) -> xr.DataArray:
    """The ids of each word's first token, with and without a leading space, over `(prompt, member)`, padded with -1.

    `words` is one word, or for each prompt a word or a list of them. A first token that holds no whole character of
    the word, such as a lone space, is left out. Use the result in `token_sets`, or as `patch`'s `target` or `versus`.

    Example:
        >>> cache = es.record("gpt2", "France has", layer=0)
        >>> es.vocabulary(cache)[es.word_starts(cache, "Paris")].values.tolist()
        [[' Paris', 'Paris']]
    """
    cache = plain(cache)
    vocabulary, prompts = layout.vocabulary_of(cache), np.arange(len(Tokens.of(cache).lengths))
    if not isinstance(vocabulary, TokenizerVocabulary):
        raise ValueError("This cache has no tokenizer to split words with. Record it with tokenizer=, or use ids.")
    known: dict[str, list[int]] = {}
    sets, kind = [], layout.kind_of(cache)
    for prompt, own in enumerate(map(as_list, _for_each(words, "words", prompts))):
        if not own or not all(isinstance(word, str) and word.strip() for word in own):
            raise ValueError(f"The words for prompt {prompt} are {repr(own)[:60]}. Give strings that are not blank.")
        known |= {word: _starts(vocabulary, word.strip(), kind) for word in own if word not in known}
        sets.append(list(dict.fromkeys(token for word in own for token in known[word])))
    width = max(map(len, sets))
    ids = np.array([own + [-1] * (width - len(own)) for own in sets])
    return xr.DataArray(ids, {"prompt": prompts}, ("prompt", "member"), "token")


def _starts(vocabulary: TokenizerVocabulary, word: str, kind: str) -> list[int]:
    def says_something(token: int) -> bool:
        text = token_bytes(vocabulary.label(token), token).decode(errors="ignore")
        return bool(text.strip()) and token not in vocabulary.special_ids

    splits = [ids for text in (" " + word, word) if (ids := vocabulary.inside_text(text))]
    if found := [ids[0] for ids in splits if says_something(ids[0])]:
        return found
    shown = " or ".join("'" + "|".join(vocabulary.labels(ids[:12])) + "'" for ids in splits) or "nothing"
    whole = "Score the whole word, with record's answers= or as a string in patch's target=."
    raise ValueError(
        f"No first token of {word[:80]!r} holds a whole character of it: it splits into {shown}. "
        + ("Choose another word." if kind == "masked" else whole)
    )


def _for_each(given: Any, name: str, prompts: np.ndarray) -> list[Any]:
    if not isinstance(given, list | tuple) and not getattr(given, "ndim", 0):
        return [given.item() if hasattr(given, "item") else given] * len(prompts)
    if isinstance(given, xr.DataArray):
        if "prompt" not in given.dims:
            raise ValueError(f"{name} is over {given.dims}. Give it over 'prompt'.")
        order = selectors.prompt_places(given, xr.DataArray(prompts, dims="prompt"), name, None)
        return given.transpose("prompt", ...).values[order].tolist()
    if len(items := in_prompt_order(given, name)) != len(prompts):
        raise ValueError(f"{name} has {len(items)} values for {len(prompts)} prompts. Give one, or one for each.")
    return items
