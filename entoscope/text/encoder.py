"""A private copy of a `transformers` tokenizer, so that the caller's is never changed."""

import abc
import os
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import orjson
import xarray as xr

from entoscope.errors import argument, first_line
from entoscope.hashing import digest
from entoscope.text.labels import vocabulary_from_json

Chat = Sequence[Mapping[str, Any]]

USUAL_MASKS = ("[MASK]", "<mask>")

_json_by_tokenizer: "weakref.WeakKeyDictionary[Any, tuple[int, bytes]]" = weakref.WeakKeyDictionary()


def load_tokenizer(source: Any, revision: str | None = None) -> Any:
    """The `transformers` tokenizer that `source` names: a hub name, a folder, or the tokenizer itself."""
    if not isinstance(source, str | os.PathLike):
        return source
    from transformers import AutoTokenizer

    remedy = "Check the name. For an adapter, give its base model."
    try:
        tokenizer = AutoTokenizer.from_pretrained(os.fspath(source), revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"No tokenizer loads from {str(source)!r}: {first_line(error)} {remedy}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what a folder with no tokenizer files gives
        raise ValueError(f"{str(source)!r} has no tokenizer files. {remedy}")
    return tokenizer


def vocabulary_hash(json: bytes) -> str:
    """A hash of a tokenizer, less its rules for adding tokens, which show in the ids and which a bridge changes."""
    return digest(orjson.dumps(orjson.loads(json) | dict.fromkeys(("post_processor", "padding", "truncation"))))


def tokenizer_json_of(cache: xr.DataTree) -> bytes | None:
    if "vocabulary" not in cache.children or "tokenizer_json" not in cache["vocabulary"].variables:
        return None
    data = cache["vocabulary"].variables["tokenizer_json"].load().values
    # A recorded cache still has the bytes object, which remembers its hash.
    return data.base if isinstance(data.base, bytes) else data.tobytes()


class HasTokenizer(abc.ABC):
    """A model, which may be given wherever a tokenizer is."""

    name: str

    @abc.abstractmethod
    def own_tokenizer(self) -> Any:
        """None if it has none."""


class Encoder:
    """A tokenizer's vocabulary, special tokens and chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.source = tokenizer.own_tokenizer() if isinstance(tokenizer, HasTokenizer) else load_tokenizer(tokenizer)
        if self.source is None and isinstance(tokenizer, HasTokenizer):
            raise ValueError(f"No tokenizer was found for {tokenizer.name!r}. Give one to load as tokenizer=.")
        backend = getattr(self.source, "backend_tokenizer", None)
        if backend is None:
            raise ValueError(
                f"A value of type {type(self.source).__name__} is not a `transformers` tokenizer backed by the "
                "`tokenizers` library. Pass a name, a folder, or the result of AutoTokenizer.from_pretrained."
            )
        added = len(backend.get_added_tokens_decoder())
        if _json_by_tokenizer.get(self.source, (None,))[0] != added:
            _json_by_tokenizer[self.source] = added, backend.to_str().encode()
        self.json = _json_by_tokenizer[self.source][1]
        self.vocabulary = vocabulary_from_json(self.json)

    @property
    def bos(self) -> int:
        """EOS stands in where there is no BOS, as in TransformerLens."""
        for token in (self.source.bos_token_id, self.source.eos_token_id):
            if token is not None:
                return token
        raise ValueError(f"This tokenizer has no BOS or EOS token to prepend. Pass {argument('prepend_bos', False)}.")

    @property
    def has_bos(self) -> bool:
        return self.source.bos_token_id is not None or self.source.eos_token_id is not None

    @property
    def eos(self) -> int:
        if self.source.eos_token_id is None:
            raise ValueError("This tokenizer has no EOS token to append. Leave append_eos out.")
        return self.source.eos_token_id

    @property
    def mask(self) -> int | None:
        return self.source.mask_token_id

    @property
    def pad(self) -> int:
        for token in (self.source.pad_token_id, self.source.eos_token_id):
            if token is not None:
                return token
        raise ValueError("These texts differ in length, and the tokenizer has no pad or EOS token. Set its pad_token.")

    def render(self, chat: Chat) -> str:
        """A chat as text, ready for the assistant to begin its turn, or to go on with one that the chat ends on."""
        if not all(isinstance(turn, Mapping) and None not in map(turn.get, ("role", "content")) for turn in chat):
            raise ValueError(f"{str(chat)[:80]} is not a chat. Give each message a 'role' and a 'content'.")
        if not self.source.chat_template:
            raise ValueError(
                f"Tokenizer {self.source.name_or_path!r} has no chat template. Use a chat model, or give plain text."
            )
        begun = str(chat[-1]["role"]).lower() in ("assistant", "model")
        try:
            return self.source.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
            )
        except Exception as error:  # a template is a small program, and may raise anything
            raise ValueError(
                f"The chat template refuses {str(chat)[:80]}: {first_line(error)} Mend the chat."
            ) from error


class CacheEncoder(Encoder):
    """What a cache keeps of its tokenizer: the splitting, the BOS, and what was added to a text."""

    def __init__(self, cache: xr.DataTree) -> None:
        if (json := tokenizer_json_of(cache)) is None:
            raise ValueError("This cache has no tokenizer. Record it with tokenizer=, or give the tokenizer itself.")
        self.json, self.vocabulary = json, vocabulary_from_json(json)
        self.kind = cache.attrs.get("kind", "decoder")
        self.default_bos, bos = bool(cache.attrs["prepend_bos"]), cache.attrs["bos_token"]
        self._name = cache.attrs["tokenizer"]
        self.source = types.SimpleNamespace(
            bos_token_id=None if bos < 0 else bos, eos_token_id=None, pad_token_id=None, all_special_ids=[]
        )

    @property
    def eos(self) -> int:
        self.refuse("which token is the EOS")

    @property
    def mask(self) -> int | None:
        """Known by its text, since roles are not kept."""
        known = self.vocabulary
        return next((token for token in known.special_ids if known.label(token) in USUAL_MASKS), None)

    @property
    def pad(self) -> int:
        return self.bos if self.has_bos else 0

    def render(self, chat: Chat) -> str:
        self.refuse("the chat template")

    def refuse(self, what: str) -> NoReturn:
        name = f", {self._name!r}" if self._name else ""
        raise ValueError(f"A cache does not keep {what}. Give the tokenizer itself{name}.")


def encoder_of(tokenizer: Any) -> Encoder:
    """For a tokenizer in any form, or a cache."""
    return CacheEncoder(tokenizer) if isinstance(tokenizer, xr.DataTree) else Encoder(tokenizer)
