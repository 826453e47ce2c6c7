"""Writing files whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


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
