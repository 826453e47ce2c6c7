"""Which column holds the prompts, and what a cell of it may be."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from entoscope.errors import argument, is_integer, summarise

_USUAL = ("text", "prompt", "messages")


def _plain(name: Any) -> str:
    return str(name).strip().casefold()


def matching_columns(names: Iterable[Any], column: str | None) -> list[int]:
    """Letter case matters only where it tells two columns apart."""
    names, wanted = list(names), _USUAL if column is None else (_plain(column),)
    exact = [i for i, name in enumerate(names) if column is not None and name == column]
    return exact or [i for i, name in enumerate(names) if _plain(name) in wanted]


def choose_column(names: Sequence[Any], column: str | None, where: str, hint: str = "") -> int:
    found = matching_columns(names, column)
    if len(found) == 1:
        return found[0]
    wanted = "'text', 'prompt' or 'messages'" if column is None else repr(column)
    option = argument("column", function="read_prompts's column")
    remedy = f"Choose one with {option}, or give the prompts a column under the header 'text'.{'' if found else hint}"
    if len({names[i] for i in found}) == 1:
        remedy = "Rename all but one."
    raise ValueError(
        f"{where} has {'more than one' if found else 'no'} column named {wanted}. Its columns are "
        f"{summarise(names)}. {remedy}"
    )


def refuse_column(column: str | None, where: str) -> None:
    if column is not None:
        raise ValueError(f"{where} has no columns, so {argument('column', column)} has no effect. Leave it out.")


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and "content" in value


def is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def cell_prompt(value: Any, name: Any, where: str) -> Any:
    """A cell of the column `name` as a string, a chat or token ids. A number is none of these."""
    if isinstance(value, str):
        if _plain(name) != "messages":
            return value
        try:  # a CSV can hold a chat only as JSON
            chat = json.loads(value)
        except (ValueError, RecursionError):
            chat = None
        if not (isinstance(chat, list) and any(map(is_message, chat))):
            raise ValueError(
                f"{where} has {value[:60]!r} under {name!r}, which is not a chat. Write a JSON list of objects with "
                '"role" and "content", or rename the column \'text\'.'
            )
        value = chat
    items = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
    if isinstance(items, list | tuple):
        if all(map(is_integer, items)):
            return list(items)
        if all(isinstance(item, Mapping) and "role" in item for item in items):
            # Arrow gives each message the keys of all the others, and a template may ask only whether a key is there.
            return [{key: x for key, x in item.items() if x is not None or key == "content"} for item in items]
    if is_missing(value):
        raise ValueError(f"{where} has no prompt. Fill it in, or leave it out.")
    remedy = "Give a string, a chat or a list of token ids"
    if isinstance(items, Mapping | list):
        remedy += "; and a table as a record for each prompt, as pandas writes with orient='records'"
    raise ValueError(f"{where} holds {repr(value)[:60]}, which is not a prompt. {remedy}.")
