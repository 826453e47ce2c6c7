"""Text files, as people save them."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


@contextlib.contextmanager
def opened(path: Path, *, binary: bool = False) -> Iterator[IO[Any]]:
    """A file, unzipped if its name ends in .gz. Text is UTF-8, in which a BOM is dropped and CRLF becomes LF."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rb") if binary else open_file(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(f"{path} is not UTF-8 (byte 0x{byte:02x} is invalid). Save it again as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}). Fetch or compress it again.") from error


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, each with its newline."""
    with opened(path) as lines:
        for line in lines:
            if "\0" in line:
                raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it again as UTF-8.")
            yield line
