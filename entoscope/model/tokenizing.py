"""`tokenize`. It lives here because whether a BOS is added depends on the model that a tokenizer belongs to."""

import functools
from typing import Any

import xarray as xr

from entoscope.model.interface import Model
from entoscope.model.loading import load_config
from entoscope.model.wrapping import default_prepend_bos
from entoscope.text.encoder import CacheEncoder, encoder_of
from entoscope.text.tokens import Side, token_table


def tokenize(
    tokenizer: Any,
    texts: Any,
    *,
    padding_side: Side = "left",
    prepend_bos: bool | None = None,
    append_eos: bool = False,
) -> xr.Dataset:
    """Tokenize strings or chats, given as to `record`. `tokenizer` is a name, folder, `Model`, cache or object.

    Returns `token`, `str_token`, `attention_mask`, `special`, and the character offsets `start` and `end`, over
    `(prompt, position)`. EOS stands in where there is no pad token. The rule for the BOS is `record`'s, and so are the
    position labels: 0, 1, ... when padded on the right, and ..., -2, -1 when padded on the left.
    """
    encoder = encoder_of(tokenizer)
    if isinstance(encoder, CacheEncoder):
        return token_table(encoder, texts, padding_side, prepend_bos, encoder.default_bos, append_eos)
    if isinstance(tokenizer, Model):
        return token_table(encoder, texts, padding_side, prepend_bos, tokenizer.default_bos, append_eos)
    default = prepend_bos is None and encoder.has_bos and _adds_bos(str(encoder.source.name_or_path))
    return token_table(encoder, texts, padding_side, prepend_bos, default, append_eos)


@functools.lru_cache(maxsize=64)
def _adds_bos(name: str) -> bool:
    """TransformerLens's default for the model of this name. Where there is no such model, its general default."""
    if not name:
        return True
    try:
        return default_prepend_bos(load_config(name), name)
    except ValueError:
        return True
