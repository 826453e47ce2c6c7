"""Prompts as token ids that a given model can run."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from entoscope.errors import argument
from entoscope.kernels.devices import as_array
from entoscope.model.interface import Model
from entoscope.text.encoder import Encoder
from entoscope.text.prompts import encode_prompts, refuse_bos
from entoscope.text.reader import each_prompt, source_of

# The keys of a tokenizer's output that are read, or that tell a model nothing.
_READ = {"input_ids", "attention_mask", "token_type_ids"}
_IDLE = {"offset_mapping", "special_tokens_mask", "length", "overflow_to_sample_mapping"}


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
    refuse_bos(model.kind, prepend_bos)
    if model.kind != "decoder":
        _require_read_whole(source_of(prompts), model)
    options: dict[str, Any] = {"prepend_bos": prepend_bos, "default_bos": model.default_bos, "kind": model.kind}
    encoded = encode_prompts(each_prompt(prompts), required_encoder(model, encoder), **options)
    inputs = []
    for index, ids in enumerate(encoded):
        if not len(ids):
            raise ValueError(f"Prompt {index} has no tokens. Give it some text, or leave it out.")
        if len(ids) > model.context and not truncate:
            raise ValueError(
                f"Prompt {index} has {len(ids)} tokens, and the context of {model.name!r} holds {model.context}. "
                f"Shorten it, or pass {argument('truncate', True)} to keep its start."
            )
        if len(ids) > model.context and model.kind != "decoder" and encoder:
            ids = encoder.vocabulary.frame.truncated(ids, model.context)
        inputs.append(checked_ids(model, ids[: model.context], f"Prompt {index}"))
    if not inputs:
        raise ValueError("The list of prompts is empty. Give at least one prompt, or None to record weights alone.")
    return inputs


def _require_read_whole(prompts: Any, model: Model) -> None:
    """A tokenizer's output may hold more for the model than the ids and the mask."""
    if not isinstance(prompts, Mapping) or "input_ids" not in prompts:
        return
    if unread := [key for key in prompts if key not in _READ | _IDLE]:
        is_output = model.kind == "encoder-decoder" and unread[0] in ("labels", "decoder_input_ids")
        remedy = ", and give what the decoder writes as record's answers= or patch's target=" * is_output
        raise ValueError(f"These prompts come with {unread[0]!r}, which would not be read. Take it out{remedy}.")
    if any(as_array(row).any() for row in prompts.get("token_type_ids", ())):
        raise ValueError(
            "These prompts have 'token_type_ids' other than 0, as a pair of texts does, and every token would be run "
            "as type 0. Give single texts, or take 'token_type_ids' out to run them so."
        )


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
