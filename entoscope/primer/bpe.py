"""Byte-pair encoding: training a tokenizer, and watching one build a word."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from entoscope.errors import require_count
from entoscope.text.encoder import Encoder
from entoscope.text.labels import TokenizerVocabulary, escape
from entoscope.text.reader import each_prompt

_ROLE_WORDS = {"bos": r"bos|\bsos|^<s>$|startof|begin", "eos": "eos|^</s>$|endof|end_of", "pad": "pad", "unk": "unk"}
_ROLE_WORDS |= {"cls": "cls", "sep": r"\bsep\b", "mask": "mask"}
_LONGEST_WORD = 1000


def train_bpe(
    texts: Any,
    vocab_size: int,
    *,
    special_tokens: Sequence[str] | Mapping[str, str] = ("<bos>", "<eos>", "<pad>"),
    lowercase: bool = False,
) -> Any:
    """Train a byte-level BPE tokenizer on strings, a table or a `Path`, and return it as a `transformers` tokenizer.

    Any text survives a round trip, unless `lowercase` is set. `vocab_size` counts the 256 bytes and the special
    tokens; the result is smaller if the texts run out of pairs to merge. Special tokens take the roles that their names
    suggest, or those given as `{"eos": "<end>"}`.

    Example:
        >>> tokenizer = es.train_bpe(["low lower lowest", "slow slower"], vocab_size=261)  # room for two merges
        >>> tokenizer.tokenize("slowest")
        ['s', 'low', 'e', 's', 't']
    """
    from transformers import PreTrainedTokenizerFast

    specials, roles = _roles(special_tokens)
    vocab_size = require_count("vocab_size", vocab_size, 256 + len(specials), 2_000_000)
    backend = Tokenizer(models.BPE())
    if lowercase:
        backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_strings(texts), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **roles)


def _roles(given: Sequence[str] | Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    tokens = [given] if isinstance(given, str) else list(given.values() if isinstance(given, Mapping) else given)
    if bad := [token for token in tokens if not (isinstance(token, str) and len(token) > 1 and token.isascii())]:
        raise ValueError(f"{bad[0]!r} cannot be a special token. Use two or more ASCII characters, such as '<eos>'.")
    if isinstance(given, Mapping):
        roles = {role.removesuffix("_token"): token for role, token in given.items()}
        if unknown := sorted(set(roles) - set(_ROLE_WORDS)):
            raise ValueError(f"The role {unknown[0]!r} is unknown. Use {', '.join(_ROLE_WORDS)}.")
    else:
        roles = {role: t for role, words in _ROLE_WORDS.items() for t in tokens[::-1] if re.search(words, t.lower())}
    return list(dict.fromkeys(tokens)), {f"{role}_token": token for role, token in roles.items()}


def _strings(texts: Any) -> Iterator[str]:
    items = each_prompt(list(texts) if isinstance(texts, set | frozenset) else texts, running=True)  # in any order
    empty = True
    for text in items:
        if not isinstance(text, str):
            raise ValueError(f"{repr(text)[:60]} is not text. Give strings, or a table or a Path that holds them.")
        empty &= not text
        yield text
    if empty:
        raise ValueError("There is no text to train on. Give some.")


def bpe_steps(tokenizer: Any, word: str) -> list[list[str]]:
    """The pieces of `word` before any merge, and after each. The last is its tokenization.

    Example:
        >>> es.bpe_steps("gpt2", "lower")
        [['l', 'o', 'w', 'e', 'r'], ['l', 'o', 'w', 'er'], ['l', 'ow', 'er'], ['l', 'ower'], ['lower']]
    """
    known = Encoder(tokenizer).vocabulary
    backend = known.tokenizer
    if not isinstance(backend.model, models.BPE):
        raise ValueError(f"This tokenizer is {type(backend.model).__name__}, which has no merges. Use a BPE tokenizer.")
    if not isinstance(word, str) or not 0 < len(word) <= _LONGEST_WORD:
        raise ValueError(f"{repr(word)[:60]} is not a word. Give a string of 1 to {_LONGEST_WORD} characters.")
    final = known.labels(known.encode([word])[0].ids).tolist()
    text = backend.normalizer.normalize_str(word) if backend.normalizer else word
    parts = [part for part, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    words, ranks, steps = [list(part) for part in parts], _merge_ranks(known), []
    while True:
        steps.append([escape(known.piece_text(piece)) for pieces in words for piece in pieces])
        pairs = [pair for pieces in words for pair in itertools.pairwise(pieces) if pair in ranks]
        if not pairs:  # added tokens and byte fallback are not merges, and come as one last step
            return steps if steps[-1] == final else [*steps, final]
        best = min(pairs, key=ranks.__getitem__)
        words = [_merged(pieces, best) for pieces in words]


@functools.lru_cache(maxsize=2)
def _merge_ranks(known: TokenizerVocabulary) -> dict[tuple[str, ...], int]:
    return {tuple(pair): rank for rank, pair in enumerate(json.loads(known.json)["model"]["merges"])}


def _merged(pieces: list[str], pair: tuple[str, str]) -> list[str]:
    merged: list[str] = []
    for piece in pieces:
        if merged and (merged[-1], piece) == pair:
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged
