"""Labels that tell tokens apart, and the way back from a token's text to its id."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import orjson
import xarray as xr
from tokenizers import Encoding, Tokenizer, models

from entoscope.text.frames import Frame
from entoscope.text.wordpiece import word_rules

Token = int | str

_SHORT_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_CONTEXT = 16  # tokens, which is more than a word
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_ESCAPE = re.compile(rb"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|[\\nrt])")
_LEADS = ("", "\n", '"', "(", ":", "a")  # what a word may follow


def escape(text: str) -> str:
    """`text` with non-printables and backslashes escaped. Undecodable bytes, held as surrogates, show as `\\xe6`."""
    if text.isprintable() and "\\" not in text:
        return text
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    code = ord(character)
    if character in _SHORT_ESCAPES or character.isprintable():
        return _SHORT_ESCAPES.get(character, character)
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


@functools.lru_cache(maxsize=2**16)
def token_bytes(label: str, token: int) -> bytes:
    """What the token with this label and id spells."""

    def unescaped(match: re.Match[bytes]) -> bytes:
        return match[0].decode("unicode_escape").encode("latin-1" if match[0][1:2] == b"x" else "utf-8")

    return _ESCAPE.sub(unescaped, label.removesuffix(f"<{token}>").encode())


@functools.cache
def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves and the rest, in order, from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = sorted(set(range(256)) - set(visible))
    return {byte: byte for byte in visible} | {0x100 + i: byte for i, byte in enumerate(hidden)}


def data_array(name: str, data: xr.Variable, coords: Mapping[Any, Any]) -> xr.DataArray:
    """DataArray's own constructor would deep-copy each label among `coords`, one by one."""
    return xr.Dataset({name: data}, coords)[name]


class Vocabulary:
    """Token labels for a model with no tokenizer: those given, or else `<id>`."""

    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.special_ids: list[int] = []
        self.word_rules = ""  # WordPiece's, by which a text is respelled to match its tokens
        self.label_attrs: dict[str, str] = {}  # what a figure needs to join labels into text
        self._given = list(labels)
        self._known = {-1: ""}
        self._first: dict[int, np.ndarray] = {}

    def adds_space(self) -> bool:
        """Whether a space is put before a text's first word, as in SentencePiece."""
        return False

    def listing(self, ids: np.ndarray, between: str) -> str:
        """The first few of a set."""
        return between.join([*self.labels(ids[:8]), *["..."] * (len(ids) > 8)])

    def labels(self, tokens: np.ndarray | Sequence[int]) -> np.ndarray:
        """The label of each id, as an object array of the same shape. Token -1 has the empty label."""
        tokens = np.asarray(tokens, dtype=np.int64)
        present = np.flatnonzero(np.bincount(tokens.ravel() + 1)) - 1
        table = np.empty(tokens.max(initial=0) + 2, dtype=object)
        table[present] = [self.label(token) for token in present.tolist()]
        return table[tokens.ravel()].reshape(tokens.shape)

    def first_labels(self, count: int) -> np.ndarray:
        """The labels of ids 0 to `count` - 1, made once."""
        if count not in self._first:
            self._first[count] = self.labels(np.arange(count))
        return self._first[count].copy()

    def label(self, token: int) -> str:
        if token not in self._known:
            self._known[token] = self._make_label(token)
        return self._known[token]

    def token_id(self, token: Token, size: int) -> int:
        """The id of `token`, which is an id or a token's exact text, in a model of `size` tokens."""
        if isinstance(token, bool) or not isinstance(token, Integral | str):
            raise ValueError(f"{token!r} is not a token. Give an integer id or the token's exact text.")
        found = self._find(token) if isinstance(token, str) else int(token)
        if not 0 <= found < size:
            raise ValueError(f"Token {token!r} is outside the vocabulary. Use an id from 0 to {size - 1}.")
        return found

    def spelling(self, text: str, before: np.ndarray, size: int) -> list[int]:
        """The token whose exact text this is, or else the several that it has after the tokens `before`."""
        return [self.token_id(text, size)]

    def text_after(self, before: np.ndarray, ids: np.ndarray) -> str:
        """What `ids` add to the text of the tokens `before`."""
        return "".join(self.labels(ids))

    def _make_label(self, token: int) -> str:
        return escape(self._given[token]) if token < len(self._given) else f"<{token}>"

    def _find(self, text: str) -> int:
        if text in self._given:
            return self._given.index(text)
        cause = "is not one of this cache's labels" if self._given else "is text, but this cache has no tokenizer"
        raise ValueError(f"Token {text!r} {cause}. Give its id.")


class TokenizerVocabulary(Vocabulary):
    """Tokens and their labels, from the JSON of a `tokenizers` tokenizer."""

    def __init__(self, json: str) -> None:
        super().__init__()
        self.json = json
        self.tokenizer = Tokenizer.from_str(json)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._added = self.tokenizer.get_added_tokens_decoder()
        steps = f"{self.tokenizer.decoder} {self.tokenizer.pre_tokenizer} {self.tokenizer.normalizer}"
        self._byte_level = "ByteLevel" in steps
        self._marks_spaces = "▁" in steps
        self.special_ids = sorted(token for token, entry in self._added.items() if entry.special)
        if isinstance(self.tokenizer.model, models.WordPiece):
            self.word_rules = word_rules(self.tokenizer)
            self.label_attrs = {"word_prefix": self.tokenizer.model.continuing_subword_prefix}

    @functools.cached_property
    def frame(self) -> Frame:
        return Frame.of(self.tokenizer)

    @functools.cached_property
    def _unknown(self) -> int | None:
        model = orjson.loads(self.json)["model"]  # a Unigram model shows it nowhere else
        return self.tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    @functools.cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str], *, offsets: bool = False) -> list[Encoding]:
        """The tokens of each text, with nothing added."""
        backend = self.tokenizer
        try:
            return (backend.encode_batch if offsets else backend.encode_batch_fast)(texts, add_special_tokens=False)
        except (TypeError, UnicodeEncodeError) as error:
            broken = next((text for text in texts if text.encode(errors="replace").decode() != text), None)
            if broken is None:
                raise
            raise ValueError(f"{broken[:60]!r} is not valid Unicode. Read the text again as UTF-8.") from error

    def adds_space(self) -> bool:
        return bool(self.word_rules) or "".join(self.labels(self.encode(["a"])[0].ids)).startswith(" ")

    def inside_text(self, text: str) -> list[int]:
        """The tokens of `text` where it starts a token, with no space added or lost. Empty if it never does."""
        for lead in _LEADS:
            start, whole = (each.ids for each in self.encode([lead, lead + text]))
            spelled = "".join(self.labels(whole[len(start) :]))
            spaces = {len(each) - len(each.lstrip(" ")) for each in (text, spelled)}
            if spelled and whole[: len(start)] == start and len(spaces) == 1:
                return whole[len(start) :]
        return []

    def spelling(self, text: str, before: np.ndarray, size: int) -> list[int]:
        found = self._lookup(text)
        return [self.token_id(token, size) for token in (self.continuation(text, before) if found is None else [found])]

    def answer(self, text: str, start: np.ndarray) -> list[int]:
        """The tokens of a text that a decoder writes from its `start`, which may already hold the opening ones."""
        ids, opening = self.encode([text])[0].ids, self.frame.opening
        if not ids:
            raise ValueError(f"{text[:80]!r} has no tokens to measure. Give some text.")
        is_doubled = start[len(start) - len(opening) :].tolist() == opening == ids[: len(opening)]
        return (is_doubled and ids[len(opening) :]) or ids

    def filling(self, text: str) -> list[int]:
        """The token whose exact text this is, or else those that it has alone."""
        found = self._lookup(text)
        return self.answer(text, np.empty(0)) if found is None else [found]

    def require_known(self, text: str, ids: list[int]) -> None:
        """The unknown token stands for any text at all, so it is measured only where it is named."""
        unknown = self._unknown
        if unknown is not None and ids.count(unknown) > text.count(self.label(unknown)):
            raise ValueError(
                f"The tokenizer cannot spell {text[:80]!r}: it becomes '{'|'.join(self.labels(ids[:20]))}'. Choose "
                f"another text, or write {self.label(unknown)!r} to measure the unknown token itself."
            )

    def continuation(self, text: str, before: np.ndarray) -> list[int]:
        """The tokens that `text` has when it is written straight after the tokens `before`."""
        if not text:
            raise ValueError("An empty string has no tokens to measure. Give some text.")
        context = self.tokenizer.decode(before[-_CONTEXT:].tolist(), skip_special_tokens=False)
        start, whole = (each.ids for each in self.encode([context, context + text]))
        if len(whole) <= len(start) or whole[: len(start)] != start:
            alone, joined = ("|".join(self.labels(ids[max(len(start) - 4, 0) :][:24])) for ids in (start, whole))
            raise ValueError(
                f"{text[:80]!r} does not start a token of its own: the prompt ends '{alone}', and together they are "
                f"'{joined}'. End the prompt with a whole word, and start this with its space."
            )
        return whole[len(start) :]

    def text_after(self, before: np.ndarray, ids: np.ndarray) -> str:
        # Decoded alone, a SentencePiece token loses its space.
        context = before[-_CONTEXT:].tolist()
        if self.frame.closing and set(context) <= set(self.special_ids):  # the start of an encoder-decoder's output
            context = []
        start, whole = self.tokenizer.decode_batch([context, context + ids.tolist()], skip_special_tokens=False)
        return whole[len(os.path.commonprefix([start, whole])) :]  # noqa: RUF071 - of characters

    def piece_text(self, piece: str) -> str:
        """The text of a piece as the tokenizer spells it, with undecodable bytes as surrogates."""
        if self._byte_level and all(ord(character) in _byte_alphabet() for character in piece):
            return piece.translate(_byte_alphabet()).encode("latin-1").decode(errors="surrogateescape")
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1]).decode(errors="surrogateescape")
        return piece.replace("▁", " ") if self._marks_spaces else piece

    def _make_label(self, token: int) -> str:
        piece = self.tokenizer.id_to_token(token)
        if piece is None:
            return f"<{token}>"
        text = piece if token in self._added and self._byte_level else self.piece_text(piece)
        if self._lookup(text) in (token, None):
            return escape(text)
        # Another token has the same text.
        byte = _BYTE_PIECE.fullmatch(piece)
        return f"\\x{byte[1].lower()}" if byte else f"{escape(text)}<{token}>"

    def _lookup(self, text: str) -> int | None:
        """The token that spells `text`. Encoding would not do: SentencePiece adds a space."""
        if not text.isprintable() and any(0xD800 <= ord(character) <= 0xDFFF for character in text):
            return None
        if self._byte_level:
            literal = self.tokenizer.token_to_id(text)
            if literal in self._added:
                return literal
            return self.tokenizer.token_to_id(text.encode().decode("latin-1").translate(_byte_spelling()))
        found = self.tokenizer.token_to_id(text.replace(" ", "▁") if self._marks_spaces else text)
        if found is None and len(text) == 1 and text.isascii():
            return self.tokenizer.token_to_id(f"<0x{ord(text):02X}>")
        return found

    def _find(self, text: str) -> int:
        found = self._lookup(text)
        if found is not None:
            return found
        ids = self.encode([text])[0].ids
        if self.word_rules or len(ids) == 1:
            self.require_known(text, ids)
        if len(ids) == 1:
            if self.word_rules:  # a word is the same token with a space before it and, if uncased, in any case
                return ids[0]
            label = self.label(ids[0])
            raise ValueError(
                f"No token's exact text is {text[:80]!r}, which the tokenizer reads as '{label}'. Write '{label}', or "
                f"its id, {ids[0]}."
            )
        pieces = ", ".join(f"'{self.label(token)}' ({token})" for token in ids[:20]) or "nothing"
        raise ValueError(
            f"{text[:80]!r} is not a single token: it splits into {pieces}. Give one token's exact text, or its id."
        )


@functools.cache
def _byte_spelling() -> dict[int, int]:
    return {byte: character for character, byte in _byte_alphabet().items()}


@functools.lru_cache(maxsize=4)
def vocabulary_from_json(json: bytes) -> TokenizerVocabulary:
    """One parsed tokenizer for all the caches that hold the same JSON."""
    return TokenizerVocabulary(json.decode())
