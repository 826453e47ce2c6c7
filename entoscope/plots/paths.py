"""Where a figure or a table may be written."""

import os
from pathlib import Path

from entoscope.errors import argument
from entoscope.files import file_in_the_way

_SUFFIXES = {"HTML": (".html", ".htm"), "CSV": (".csv",)}


def require_place(name: str, path: str | os.PathLike[str]) -> None:
    """`path` must be a place for a file."""
    path, given = Path(path), argument(name, str(path))
    if path.is_dir():
        raise IsADirectoryError(f"{given} is a folder, so a file cannot be written there. Choose another name.")
    if file := file_in_the_way(path.parent):
        raise NotADirectoryError(f"{given} cannot be written, since {file} is a file. Choose another folder.")


def require_output(name: str, path: str | os.PathLike[str], kind: str) -> None:
    """`path` must be a place for a file, and its suffix, if it has one, must say what the file holds."""
    require_place(name, path)
    path, suffixes, given = Path(path), _SUFFIXES[kind], argument(name, str(path))
    if path.suffix.lower() not in ("", *suffixes):
        picture = " For a picture, use es.save_figure, or the page's camera button." * (kind == "HTML")
        raise ValueError(f"{given} would hold {kind}, not {path.suffix}. End the name in {suffixes[0]}.{picture}")
