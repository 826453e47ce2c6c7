"""Running the entries of a config file."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from entoscope.configs.config import LensInput
from entoscope.configs.files import read_entries, translators_hash
from entoscope.configs.lens import Lens
from entoscope.errors import summarise
from entoscope.kernels.devices import Device
from entoscope.model.loading import Checkpoint
from entoscope.store.format import same_model
from entoscope.store.reading import open_cache


def run_file(
    path: Path, name: str | None, out: Path, origin: dict[str, str], prepend_bos: bool | None, device: Device
) -> None:
    """Run one entry or all into `out/<name>/`. `origin` overrides the entries' own model or cache."""
    entries = read_entries(path)
    if name is not None and name not in entries:
        raise ValueError(f"{path} has no entry {name!r}. Choose among {summarise(entries)}.")
    runs = {}
    for key, entry in entries.items() if name is None else [(name, entries[name])]:
        source, run = _source(entry.origin, origin), entry.input
        run = run if prepend_bos is None else dataclasses.replace(run, prepend_bos=prepend_bos)
        with _naming(key):  # every entry is checked before any runs
            lens = Lens(_opened(source), device=device)
            _require_same_weights(source.get("fingerprint"), lens.plan(run).fingerprint)
            _require_same_translators(entry.origin.get("translators_hash"), run)
        runs[key] = lens, run
    for key, (lens, run) in runs.items():
        with _naming(key):
            lens.apply(run, out / key)


def _source(own: dict[str, str], given: dict[str, str]) -> dict[str, str]:
    if not given:
        return own
    if "model" in given or "cache" in given:
        return given
    return {key: value for key, value in own.items() if key != "fingerprint"} | given


def _opened(source: dict[str, str]) -> Any:
    if "cache" not in source:
        return Checkpoint(source.get("model", "gpt2"), source.get("revision"), source.get("model_dtype", "float32"))
    if extra := [key for key in ("model", "revision", "model_dtype") if key in source]:
        raise ValueError(f"It reads a cache, so its {extra[0]} has no effect. Leave one of them out.")
    return open_cache(source["cache"])


def _require_same_weights(recorded: str | None, found: str) -> None:
    if recorded and not same_model(recorded, found):
        raise ValueError(
            "The run was made on other weights than these, such as a model edited, hooked or in compatibility mode. "
            "Give --model or --cache to run it on these all the same."
        )


def _require_same_translators(recorded: str | None, run: LensInput) -> None:
    if recorded and recorded != translators_hash(run):
        raise ValueError("Its translators have changed or gone. Remove translators_hash to run it all the same.")


@contextlib.contextmanager
def _naming(entry: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Entry {entry!r}: {error}") from error
