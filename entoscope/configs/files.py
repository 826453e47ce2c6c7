"""Config files, which map names to runs."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from entoscope.configs.config import LensConfig, LensInput, ParameterLensConfig, TunedLensConfig
from entoscope.configs.locator import ModelLocatorConfig
from entoscope.configs.parsing import parse_file
from entoscope.configs.values import tidy_keys
from entoscope.hashing import digest
from entoscope.translators.files import read_translators

_INPUT_KEYS = ("prompt", "prepend_bos")
_ORIGIN_KEYS = ("model", "revision", "model_dtype", "cache", "fingerprint", "translators_hash")
_CLASSES = (LensConfig, ModelLocatorConfig, TunedLensConfig, ParameterLensConfig)
_KEYS = [*_INPUT_KEYS, *_ORIGIN_KEYS, *(field.name for kind in _CLASSES for field in dataclasses.fields(kind))]


class Entry(NamedTuple):
    """A run, with what its entry says of the model, store and translators that it was made with."""

    input: LensInput
    origin: dict[str, str]


def load_configs(path: str | Path) -> dict[str, LensInput]:
    """The runs in a config file, by name.

    Example:
        >>> from pathlib import Path
        >>> source = "{activation: resid.post, location: [layer, position]}"
        >>> _ = Path("runs.yaml").write_text("greeting: {prompt: Hello, method: logit_lens, source: " + source + "}")
        >>> es.load_configs("runs.yaml")["greeting"].prompt
        'Hello'
    """
    return {name: entry.input for name, entry in read_entries(Path(path)).items()}


def read_entries(path: Path) -> dict[str, Entry]:
    content = parse_file(path)
    if not isinstance(content, Mapping) or not content:
        raise ValueError(f"{path} holds no runs. Write a name, and under it a prompt, method and source.")
    return {_checked_name(name): _entry(name, fields) for name, fields in content.items()}


def _is_folder_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(re.fullmatch(r"(?![. ]*$)[^/\\:]{1,200}", name))


def _checked_name(name: Any) -> str:
    if not _is_folder_name(name):
        raise ValueError(f"The entry name {name!r} cannot be a folder's name. Leave out slashes, colons and '..'.")
    return name


def _entry(name: str, fields: Any) -> Entry:
    if not isinstance(fields, Mapping):
        raise ValueError(f"Entry {name!r} is not a run. Under each name, indent a prompt, method and source.")
    try:
        fields = tidy_keys(fields)
        config = {key: value for key, value in fields.items() if key not in (*_INPUT_KEYS, *_ORIGIN_KEYS)}
        run = {key: fields[key] for key in _INPUT_KEYS if key in fields} | {"config": config}
        origin = TypeAdapter(dict[str, str]).validate_python({k: fields[k] for k in _ORIGIN_KEYS if fields.get(k)})
        return Entry(TypeAdapter(LensInput).validate_python(run), origin)
    except ValidationError as error:
        raise ValueError(f"Entry {name!r}: {'; '.join(map(_explain, error.errors()[:3]))}.") from error
    except RecursionError as error:
        raise ValueError(f"Entry {name!r} nests far too deeply. Simplify its filter.") from error
    except ValueError as error:
        raise ValueError(f"Entry {name!r}: {error}.") from error


def _explain(error: Any) -> str:
    where = ".".join(str(part) for part in error["loc"] if part not in ("config", "[key]"))
    if error["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        near = [key for key in difflib.get_close_matches(str(error["loc"][-1]), _KEYS) if key != error["loc"][-1]]
        return f"the key {where!r} is unknown here" + (f" (did you mean {near[0]!r}?)" if near else ", so remove it")
    if error["type"] == "missing":
        return f"the key {where!r} is missing"
    if error["type"] == "value_error":
        return (f"in {where}, " if where else "") + str(error["ctx"]["error"]).rstrip(".")
    return f"{where} is {str(error['input'])[:60]!r}. {error['msg']}"


def translators_hash(run: LensInput) -> str:
    """Translators on disk can be fitted again under the same name."""
    source = getattr(run.config.method, "translators", None)
    if source is None or not Path(source).exists():
        return ""
    translators = read_translators(source)
    return digest(translators["weight"].values, translators["bias"].values)


def as_entry(name: str, run: LensInput, origin: Mapping[str, str]) -> dict[str, Any]:
    """The content of a config file that repeats `run` from any working directory."""
    fields = TypeAdapter(LensInput).dump_python(run, mode="json", exclude_none=True)
    config = fields.pop("config")
    if (translators := config["method"].get("translators")) and Path(translators).exists():
        config["method"]["translators"] = str(Path(translators).resolve())
        origin = {**origin, "translators_hash": translators_hash(run)}
    return {name if _is_folder_name(name) else "run": fields | config | dict(origin)}
