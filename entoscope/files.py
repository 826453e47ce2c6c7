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
        if file := file_in_the_way(path.parent):
            raise FileExistsError(f"{path} cannot be written, since {file} is a file. Choose another path.")
    drafts = [path.with_name(f".{uuid.uuid4().hex}.partial") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield drafts
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    except OSError as error:  # which names a draft, or nothing
        failed = dict(zip(map(str, drafts), paths, strict=True)).get(str(error.filename), paths[0])
        raise OSError(error.errno, cause_of(error).rstrip("."), str(failed)) from error
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):  # a read-only disk refuses even to remove what is not there
                draft.unlink()


def cause_of(error: OSError) -> str:
    """Its words, without the name of any file."""
    return f"{error.strerror or error}".rstrip(".") + "."


def file_in_the_way(folder: Path) -> Path | None:
    """A file that lies where `folder`, or a folder above it, would have to be."""
    return next((path for path in (folder, *folder.parents) if path.is_file()), None)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a UTF-8 file whole or not at all."""
    with replacing(Path(path)) as (draft,):
        draft.write_text(text, encoding="utf-8", newline="")
