"""Prompts as token ids that a given model can run."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from entoscope.errors import argument
from entoscope.model.interface import Model
from entoscope.text.encoder import Encoder
from entoscope.text.prompts import encode_prompts
from entoscope.text.reader import each_prompt


def required_encoder(model: Model, encoder: Encoder | None) -> Callable[[], Encoder]:
    """Token ids need no tokenizer, so its absence is an error only once text turns up."""

    def get() -> Encoder:
        if encoder is None:
            raise ValueError(f"No tokenizer was found for {model.name!r}. Pass tokenizer=, or give token ids.")
        return encoder

    return get


def model_inputs(
    model: Model, prompts: Any, encoder: Encoder | None, *, prepend_bos: bool | None, truncate: bool
) -> list[np.ndarray]:
    """All prompts are checked before any runs. Their ids take a ten-thousandth of their activations' memory."""
    if isinstance(prompts, xr.Dataset) and {"token", "str_token"} <= set(prompts) and encoder:
        _require_same_tokenizer(prompts, model, encoder)
    encoded = encode_prompts(
        each_prompt(prompts), required_encoder(model, encoder), prepend_bos=prepend_bos, default_bos=model.default_bos
    )
    inputs = []
    for index, ids in enumerate(encoded):
        if not len(ids):
            raise ValueError(f"Prompt {index} has no tokens. Give it some text, or leave it out.")
        if len(ids) > model.context and not truncate:
            raise ValueError(
                f"Prompt {index} has {len(ids)} tokens, and the context of {model.name!r} holds {model.context}. "
                f"Shorten it, or pass {argument('truncate', True)} to keep its start."
            )
        inputs.append(checked_ids(model, ids[: model.context], f"Prompt {index}"))
    if not inputs:
        raise ValueError("The list of prompts is empty. Give at least one prompt, or None to record weights alone.")
    return inputs


def _require_same_tokenizer(tokens: xr.Dataset, model: Model, encoder: Encoder) -> None:
    ids, first = np.unique(tokens["token"].values, return_index=True)
    for token, given in zip(ids.tolist(), tokens["str_token"].values.flat[first], strict=True):
        if token >= 0 and (own := encoder.vocabulary.label(token)) != given:
            raise ValueError(
                f"These tokens come from another tokenizer: id {token} is '{given}' in them, and '{own}' for "
                f"{model.name!r}. Tokenize with the model's own, or pass theirs as tokenizer=."
            )


def checked_ids(model: Model, ids: np.ndarray, where: str) -> np.ndarray:
    outside = ids[(ids < 0) | (ids >= model.vocab)]
    if len(outside):
        raise ValueError(
            f"{where} has the token id {outside[0]}, and {model.name!r} has ids 0 to {model.vocab - 1}. "
            "Use the model's own tokenizer."
        )
    return ids.astype(np.int32)
