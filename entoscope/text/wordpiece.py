"""WordPiece keeps no spaces, and may keep no case or accents. This respells a text as its tokens would."""

import functools

from tokenizers import Tokenizer, models


def word_rules(tokenizer: Tokenizer) -> str:
    """A WordPiece tokenizer's JSON less its vocabulary, which is short enough for a table to carry."""
    rules = Tokenizer(models.WordPiece(continuing_subword_prefix=tokenizer.model.continuing_subword_prefix))
    rules.normalizer, rules.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    return rules.to_str()


@functools.lru_cache(maxsize=4)
def _parsed(rules: str) -> Tokenizer:
    return Tokenizer.from_str(rules)


def respelled(rules: str, text: str) -> str:
    """The words and punctuation marks of `text`, normalised, with one space between each two."""
    steps, text = _parsed(rules), text.encode(errors="backslashreplace").decode()
    text = steps.normalizer.normalize_str(text) if steps.normalizer else text
    return " ".join(word for word, _ in steps.pre_tokenizer.pre_tokenize_str(text)) if steps.pre_tokenizer else text


@functools.lru_cache(maxsize=2**16)
def piece_spelling(rules: str, piece: str) -> str:
    """A piece that starts a word has a space before it, and any other loses its `##`."""
    rest = piece.removeprefix(_parsed(rules).model.continuing_subword_prefix)
    return rest if rest and rest != piece else " " + respelled(rules, piece)
