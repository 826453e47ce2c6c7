"""Small services that every layer uses: whole-file writes, progress bars, digests and wording of errors."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
import uuid
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import xxhash
from rich import filesize
from tqdm.auto import tqdm


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Temporary files to write, which replace `paths` only once all of them are whole."""
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, so a file cannot be written there. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
    drafts = [path.with_name(f".{uuid.uuid4().hex}.partial") for path in paths]
    try:
        yield drafts
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def file_in_the_way(folder: Path) -> Path | None:
    """A file that lies where `folder`, or a folder above it, would have to be."""
    return next((path for path in (folder, *folder.parents) if path.is_file()), None)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a UTF-8 file whole or not at all."""
    with replacing(Path(path)) as (draft,):
        draft.write_text(text, encoding="utf-8", newline="")


def progress_bar(progress: bool | None, description: str, total: int | None, unit: str) -> tqdm:
    """By default the bar appears on a terminal or in a notebook, once the work has taken two seconds."""
    disable = None if progress is None else not progress
    delay = 0 if progress else 2
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, disable=disable, delay=delay, leave=False)


def release_freed_memory() -> None:
    """glibc keeps what is freed, and over many arrays of differing sizes its heap creeps up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """For large imports, which otherwise spend a fifth of their time searching their own objects for garbage."""
    was_on, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if len(sys.modules) > modules + 100 and not gc.get_freeze_count():
                gc.freeze()  # there and back moves the imports to the oldest generation, unsearched
                gc.unfreeze()
            gc.enable()


def digest(*parts: Any) -> str:
    """A short hash of strings and contiguous buffers."""
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(xxhash.xxh3_128_digest(part.encode() if isinstance(part, str) else part))
    return state.hexdigest()


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def require_count(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """`value` as an int from `low` to `high`."""
    if not is_integer(value) or value < low or (high is not None and value > high):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name}={value!r} is out of range. Give a whole number {allowed}.")
    return int(value)


def summarise(values: Iterable[Any]) -> str:
    """A list for an error message: `0 to 11`, or its first few members."""
    items = [item.item() if hasattr(item, "item") else item for item in values]
    if len(items) > 2 and all(map(is_integer, items)) and items == list(range(items[0], items[0] + len(items))):
        return f"{items[0]} to {items[-1]}"
    return ", ".join(map(repr, items[:20])) + (", ..." if len(items) > 20 else "") or "none"


def in_bytes(count: float) -> str:
    return filesize.decimal(int(count))


def first_line(error: BaseException) -> str:
    """The start of another library's message, to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(". ") + "."
