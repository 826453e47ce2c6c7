"""A lens run, described as data. Whatever can be refused without a model is refused here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, SerializeAsAny, TypeAdapter
from pydantic.dataclasses import dataclass

from entoscope.configs.locator import ModelLocatorConfig, axes_of
from entoscope.configs.values import STRICT, only, tidy, tidy_keys, whole_number
from entoscope.sites import SITES, Site, require_readable

Tidy = BeforeValidator(tidy)


@dataclass(frozen=True, config=STRICT)
class LensMethodConfig:
    """Which lens, with its default settings.

    `type` is "logit_lens", "tuned_lens" or "parameter_lens".

    Example:
        >>> source = es.ModelLocatorConfig("mlp.post", ["layer", "neuron"])
        >>> es.LensConfig(method=es.LensMethodConfig("parameter_lens"), source=source).method
        ParameterLensConfig(type='parameter_lens', projection='unembedding', scale=1.0)
    """

    type: Annotated[Literal["logit_lens", "tuned_lens", "parameter_lens"], Tidy] = "logit_lens"


def _translators(value: Any) -> str | Path | None:
    if value is not None and not isinstance(value, str | Path):
        raise ValueError(
            f"a config names its translators, and cannot hold a {type(value).__name__}. Use save_translators"
        )
    return value


@dataclass(frozen=True, config=STRICT)
class TunedLensConfig(LensMethodConfig):
    """`translators` is a folder or a hub id. By default they are looked up by the tokenizer's or model's name.

    Example:
        >>> source = es.ModelLocatorConfig("resid.post", ["layer", "position"])
        >>> es.LensConfig(method=es.TunedLensConfig(translators="my-translators"), source=source).method
        TunedLensConfig(type='tuned_lens', translators='my-translators')
    """

    type: Annotated[Literal["tuned_lens"], Tidy] = "tuned_lens"
    translators: Annotated[Any, PlainValidator(_translators)] = None


@dataclass(frozen=True, config=STRICT)
class ParameterLensConfig(LensMethodConfig):
    """Each weight vector is multiplied by `scale`, then by the matrix that `projection` names.

    Example:
        >>> source = es.ModelLocatorConfig("mlp.post", ["layer", "neuron"], filter={"layer": 9, "neuron": 732})
        >>> run = es.LensInput(es.LensConfig(method=es.ParameterLensConfig(), source=source))
        >>> es.Lens("gpt2").apply(run, return_collector=True, verbose=False).result["str_token_0"].item()
        ' Friday'
    """

    type: Annotated[Literal["parameter_lens"], Tidy] = "parameter_lens"
    projection: Annotated[Literal["unembedding", "embedding"], Tidy] = "unembedding"
    scale: Annotated[float, Field(allow_inf_nan=False)] = 1.0


_METHODS = {"tuned_lens": TunedLensConfig, "parameter_lens": ParameterLensConfig}


def _method(value: Any) -> LensMethodConfig:
    fields = (
        vars(value) if isinstance(value, LensMethodConfig) else {"type": value} if isinstance(value, str) else value
    )
    fields = tidy_keys(fields)
    if not isinstance(fields, Mapping) or "type" not in fields:
        raise ValueError(f"{value!r} names no lens. Write it as {{type: logit_lens}}")
    return TypeAdapter(_METHODS.get(str(tidy(fields["type"])), LensMethodConfig)).validate_python(fields)


@dataclass(frozen=True, config=STRICT, kw_only=True)
class LensConfig:
    """A lens, where it reads, and how many tokens (`top_k`) each row keeps.

    `method` is a `LensMethodConfig` or its type's name, and `source` a `ModelLocatorConfig`.

    Example:
        >>> source = es.ModelLocatorConfig("attn.z", ["layer", "head", "position"])
        >>> config = es.LensConfig(method="logit_lens", top_k=5, source=source)
        >>> config.method, config.axes
        (LensMethodConfig(type='logit_lens'), ['layer', 'head', 'neuron', 'position'])
    """

    method: Annotated[SerializeAsAny[LensMethodConfig], BeforeValidator(_method)]
    top_k: Annotated[int, Field(ge=1), BeforeValidator(whole_number)] = 1
    source: Annotated[ModelLocatorConfig, BeforeValidator(tidy_keys)]

    def __post_init__(self) -> None:
        require_readable(self.site, self.method.type)
        source = self.source
        places: list[Mapping[Any, Any]] = [*(source.coordinates or ()), source.group or {}]
        named = {*source.location, *(axis for place in places for axis in place)}
        named |= {axis for term in source.terms for axis in axes_of(term)}
        if foreign := sorted(str(axis) for axis in named if axis not in self.axes):
            what = "the weights of " if self.reads_weights else ""
            raise ValueError(f"{foreign[0]!r} is not an axis of {what}{self.site.name!r}. Use {', '.join(self.axes)}")
        for axis in (axis for axis in ("layer", "position") if axis in self.axes):
            pins = [place.get(axis) for place in places if axis in place]
            if axis not in source.location and axis not in (source.group or {}):
                pinning: list[Any] = source.coordinates or source.terms
                pins = [place.get(axis) for place in pinning] or [None]
            if any(only(pin) is None for pin in pins):
                raise ValueError(
                    f"a row would read several {axis}s, and a lens reads one. Give {axis!r} one value in each "
                    "coordinate; or put it in location, or pin it in each filter term, and do not group it"
                )

    @property
    def site(self) -> Site:
        return SITES[self.source.activation]

    @property
    def reads_weights(self) -> bool:
        return self.method.type == "parameter_lens"

    @property
    def axes(self) -> list[str]:
        """The axes that this lens has at this site."""
        return ["layer"] * self.site.layered + list(self.site.axes) + ["position"] * (not self.reads_weights)


def _prompt(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(message, Mapping) for message in value):
        return [dict(message) for message in value]
    try:
        return [whole_number(token) for token in (value[0] if _is_one_row(value) else value)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{value!r} is not one prompt. Give a string (in quotes), token ids or a chat") from error


def _is_one_row(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], list)


Prompt = Annotated[Any, PlainValidator(_prompt)]


@dataclass(frozen=True, config=STRICT)
class LensInput:
    """A config with its prompt, which is None exactly when the lens reads weights.

    `prompt` is one string, list of token ids or chat. `prepend_bos` is as in `record`.

    Example:
        >>> source = es.ModelLocatorConfig("resid.post", ["layer", "position"])
        >>> run = es.LensInput(es.LensConfig(method="logit_lens", source=source), "Hello world", prepend_bos=False)
        >>> len(es.Lens("gpt2").plan(run).index)  # 12 layers by 2 tokens
        24
    """

    config: LensConfig
    prompt: Prompt = None
    prepend_bos: bool | None = None

    def __post_init__(self) -> None:
        if self.config.reads_weights and self.prompt is not None:
            raise ValueError("the parameter lens reads weights, and takes no prompt. Leave the prompt out")
        if not self.config.reads_weights and self.prompt is None:
            raise ValueError(f"{self.config.method.type} reads a prompt's activations. Give a prompt")
