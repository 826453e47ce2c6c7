"""Running the entries of a config file."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from entoscope.configs.config import LensInput
from entoscope.configs.files import read_entries, translators_hash
from entoscope.configs.lens import Lens
from entoscope.errors import summarise
from entoscope.kernels.devices import Device
from entoscope.store.reading import open_cache


def run_file(
    path: Path, name: str | None, out: Path, origin: dict[str, str], prepend_bos: bool | None, device: Device
) -> None:
    """Run one entry or all into `out/<name>/`. `origin`, a `model` or a `cache`, overrides the entries' own."""
    entries = read_entries(path)
    if name is not None and name not in entries:
        raise ValueError(f"{path} has no entry {name!r}. Choose among {summarise(entries)}.")
    runs = {}
    for key, entry in entries.items() if name is None else [(name, entries[name])]:
        source, run = origin or entry.origin, entry.input
        run = run if prepend_bos is None else dataclasses.replace(run, prepend_bos=prepend_bos)
        with _naming(key):  # every entry is checked before any runs
            model = open_cache(source["cache"]) if "cache" in source else source.get("model", "gpt2")
            lens = Lens(model, device=device)
            _require_same_weights(source.get("fingerprint"), lens.plan(run).fingerprint)
            _require_same_translators(entry.origin.get("translators_hash"), run)
        runs[key] = lens, run
    for key, (lens, run) in runs.items():
        with _naming(key):
            lens.apply(run, out / key)


def _require_same_weights(recorded: str | None, found: str) -> None:
    if recorded and recorded != found:
        raise ValueError(
            "The run was made on other weights than these, such as an edited model or one in compatibility mode. "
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
