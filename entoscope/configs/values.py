"""The names and values that a config is made of. Names may be in any letter case."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, ConfigDict, PlainValidator

from entoscope.errors import is_integer
from entoscope.sites import SITES

STRICT = ConfigDict(extra="forbid")


class _Name(StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Any:
        return next((member for member in cls if member == tidy(value)), None)


class ModelAxis(_Name):
    """An axis that tells rows apart."""

    LAYER = "layer"
    HEAD = "head"
    NEURON = "neuron"
    POSITION = "position"


if TYPE_CHECKING:
    ModelLayerLocation = Any  # a type checker cannot follow members that come from a table
else:
    ModelLayerLocation = _Name("ModelLayerLocation", {site.title: name for name, site in SITES.items()})
    ModelLayerLocation.__doc__ = "A site."


def tidy(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def tidy_keys(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    tidied = {tidy(key): item for key, item in value.items()}
    if len(tidied) < len(value):
        raise ValueError(f"the keys {list(value)} name one thing twice. Keep one")
    return tidied


def listed(value: Any) -> Any:
    """A lone item stands for a list of one."""
    return [value] if isinstance(value, str | Mapping) else value


def whole_number(value: Any) -> int:
    """Config files hand over every scalar as text."""
    if not (is_integer(value) or (isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d{1,12}\s*", value))):
        raise ValueError(f"{value!r} is not a whole number. Write one such as 3 or -1")
    return int(value)


def indices(value: Any) -> int | list[int] | dict[str, list[int]]:
    """An int, a list of ints, or {"range": [first, last]}."""
    value = value.tolist() if hasattr(value, "tolist") else tidy_keys(value)
    if isinstance(value, Mapping):
        if list(value) != ["range"] or not isinstance(value["range"], list | tuple) or len(value["range"]) != 2:
            raise ValueError(f"{value!r} is not a range. Write {{range: [first, last]}}, with both ends included")
        return {"range": [whole_number(end) for end in value["range"]]}
    if not isinstance(value, list | tuple | range):
        if isinstance(value, str) and ("," in value or ".." in value):
            raise ValueError(f"{value!r} is not an index. Write a list, [0, 1], or a range, {{range: [0, 5]}}")
        return whole_number(value)
    if not 0 < len(value) <= 10**6:
        raise ValueError(f"a list of {len(value)} indices cannot be used. List from one to a million")
    return [whole_number(item) for item in value]


Axis = Annotated[ModelAxis, BeforeValidator(tidy)]
Indices = Annotated[Any, PlainValidator(indices)]
Place = Annotated[dict[Axis, Indices], BeforeValidator(tidy_keys)]


def only(value: Any) -> int | None:
    """The one index that `value` names, if it names just one."""
    named = set(value["range"] if isinstance(value, Mapping) else value if isinstance(value, list) else [value])
    return named.pop() if len(named) == 1 else None
