"""`tokenize`. It lives here because what is added to a text depends on the model that a tokenizer belongs to."""

import functools
from typing import Any

import xarray as xr

from entoscope.model.families import kind_of
from entoscope.model.interface import Model
from entoscope.model.loading import load_config
from entoscope.model.wrapping import default_prepend_bos
from entoscope.text.encoder import CacheEncoder, Encoder, encoder_of
from entoscope.text.prompts import refuse_bos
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
    `(prompt, position)`. EOS stands in where there is no pad token. Special tokens are added as `record` adds them,
    or not at all with `prepend_bos=False`. The position labels are `record`'s too: 0, 1, ... when padded on the right,
    and ..., -2, -1 when padded on the left, as `padding_side` says. `append_eos` ends each text with an EOS token.

    Example:
        >>> es.tokenize("gpt2", "The Eiffel Tower").str_token.values.tolist()
        [['<|endoftext|>', 'The', ' E', 'iff', 'el', ' Tower']]
    """
    encoder = encoder_of(tokenizer)
    known = encoder if isinstance(encoder, CacheEncoder) else tokenizer
    if isinstance(known, CacheEncoder | Model):
        refuse_bos(known.kind, prepend_bos or None)
        kind, default_bos = known.kind, known.default_bos
    else:
        kind, default_bos = _rule_for(encoder) if prepend_bos is None else ("decoder", False)
    kind = kind if prepend_bos is None else "decoder"  # whose rule adds only what is asked for
    return token_table(encoder, texts, padding_side, prepend_bos, default_bos, append_eos, kind)


def _rule_for(encoder: Encoder) -> tuple[str, bool]:
    """The kind of model that a tokenizer is for, and whether that starts its texts with a BOS."""
    frame, name = encoder.vocabulary.frame, str(encoder.source.name_or_path)
    if name and (encoder.has_bos or any(frame)) and (rule := _rule_of_model(name)):
        return rule
    # With no model to ask, it is an encoder's if it closes a text as BERT's or T5's does.
    if frame.closing and encoder.mask is not None:
        return "masked", False
    return ("encoder-decoder", False) if frame.closing and encoder.source.bos_token_id is None else ("decoder", True)


@functools.lru_cache(maxsize=64)
def _rule_of_model(name: str) -> tuple[str, bool] | None:
    try:
        kind = kind_of(config := load_config(name))
        return kind, kind == "decoder" and default_prepend_bos(config, name)
    except ValueError:
        return None
