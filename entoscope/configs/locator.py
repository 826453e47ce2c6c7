"""Where a lens reads: a site, and which of its rows."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator
from pydantic.dataclasses import dataclass

from entoscope.configs.values import (
    STRICT,
    Axis,
    ModelAxis,
    ModelLayerLocation,
    Place,
    indices,
    listed,
    tidy,
    tidy_keys,
)

Term = dict[str, Any]


def _term(value: Any) -> Term:
    if not isinstance(value, Mapping) or not value:
        raise ValueError(f"{value!r} is not a filter term. Write one such as {{layer: [9, 10], position: -1}}")
    term = tidy_keys(value)
    if unknown := [key for key in term if key != "not" and key not in list(ModelAxis)]:
        raise ValueError(f"the key {unknown[0]!r} is unknown. Use {', '.join(ModelAxis)} or not")
    return {str(key): _term(item) if key == "not" else indices(item) for key, item in term.items()}


@dataclass(frozen=True, config=STRICT)
class Filter:
    """Keeps the rows that match any of its terms. All the keys of a term must match.

    Example:
        >>> last = es.Filter([{"layer": {"range": [9, 11]}, "position": -1, "not": {"layer": 10}}])
        >>> config = es.LensConfig(method="logit_lens", source=es.ModelLocatorConfig("resid.post", ["layer"], last))
        >>> es.Lens("gpt2").plan(es.LensInput(config, "Hello")).index["layer"].tolist()
        [9, 11]
    """

    terms: Annotated[list[Annotated[Any, PlainValidator(_term)]], BeforeValidator(listed), Field(min_length=1)]

    @classmethod
    def from_config(cls, terms: Any) -> "Filter":
        """A term maps axes to an int, a list, or `{"range": [first, last]}`; `"not"` holds a term to exclude."""
        return cls(terms)


def _as_filter(value: Any) -> Filter | None:
    if value is None or isinstance(value, Filter):
        return value
    if not isinstance(listed(value), list | tuple) or not value:
        raise ValueError(f"{value!r} is not a filter. Write a list of terms, such as [{{position: -1}}]")
    return Filter([_term(term) for term in listed(value)])


def axes_of(term: Term) -> set[str]:
    return set(term) - {"not"} | (axes_of(term["not"]) if "not" in term else set())


@dataclass(frozen=True, config=STRICT)
class ModelLocatorConfig:
    """The rows are every combination of the axes in `location`. A head or neuron axis that is left out is summed.

    Attributes:
        activation: The site.
        location: The axes that tell rows apart, the last varying fastest.
        filter: Which rows to keep. It may also pin a layer or position that is not in `location`.
        group: Heads or neurons to sum in every row, such as `{"head": [6, 9]}`.
        coordinates: The rows themselves, in place of `filter` and `group`. A list in one is summed.

    Example:
        >>> source = es.ModelLocatorConfig("attn.z", ["head"], filter={"layer": 9, "position": -1})
        >>> run = es.LensInput(es.LensConfig(method="logit_lens", source=source), "Hello")
        >>> es.Lens("gpt2").plan(run).index["head"].tolist()
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
    """

    activation: Annotated[ModelLayerLocation, BeforeValidator(tidy)]
    location: Annotated[list[Axis], BeforeValidator(listed)]
    filter: Annotated[Any, PlainValidator(_as_filter), PlainSerializer(lambda kept: kept and kept.terms)] = None
    group: Place | None = None
    coordinates: Annotated[list[Place] | None, BeforeValidator(listed)] = None

    def __post_init__(self) -> None:
        if len(set(self.location)) < len(self.location):
            raise ValueError(f"location {list(map(str, self.location))} names an axis twice. Name each once")
        if self.coordinates is not None and (self.filter or self.group or not self.coordinates):
            raise ValueError("coordinates lists the rows outright. Give it at least one, and no filter or group")
        for place in self.coordinates or ():
            if missing := [axis for axis in self.location if axis not in place]:
                raise ValueError(f"a coordinate lacks {missing[0].value!r}, which is in location. Give it in each")
        for axis in sorted({axis for term in self.terms for axis in axes_of(term)}):
            if axis in (self.group or {}):
                raise ValueError(f"{axis!r} is in both filter and group. Leave it out of one")
            if axis in ("head", "neuron") and axis not in self.location:
                raise ValueError(
                    f"the filter selects by {axis!r}, which is not in location. Add it there for separate rows, or "
                    "use group to sum them"
                )

    @property
    def terms(self) -> list[Term]:
        return self.filter.terms if self.filter else []
