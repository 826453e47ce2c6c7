"""The values in a JSON or JSON Lines file, in bounded memory. They keep their types, which pandas would change."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from entoscope.text.files import opened, read_lines

_BLOCK = 2**16
_LONGEST_ITEM = 2**26
_SPACE = re.compile(r"\s*")
_REMEDY = "Write a .jsonl file with a string or an object on each line, or a .json file with one list of them."


def json_lines(path: Path) -> Iterator[tuple[Any, str]]:
    """Each value, with its place for an error message."""
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            where = f"Line {number} of {path}"
            try:
                yield json.loads(line), where
            except (json.JSONDecodeError, RecursionError) as error:
                raise _not_json(where, error) from error


def json_items(path: Path) -> Iterator[tuple[Any, str]]:
    """The items of the file's list. With no list it is JSON Lines, which `datasets` saves under this name too."""
    with opened(path) as file:
        text = _Text(file)
        if not text.skip("["):
            yield from json_lines(path)
            return
        number = 0
        while not text.skip("]"):
            where = f"Item {(number := number + 1)} of {path}"
            if number > 1 and not text.skip(","):
                raise ValueError(f"{path} has neither ',' nor ']' after item {number - 1}. {_REMEDY}")
            try:
                yield text.value(), where
            except (json.JSONDecodeError, RecursionError) as error:
                raise _not_json(where, error) from error
        if text.peek():
            raise ValueError(f"{path} goes on after its list. {_REMEDY}")


def _not_json(where: str, error: Exception) -> ValueError:
    return ValueError(f"{where} is not JSON ({getattr(error, 'msg', 'it nests too deeply')}). {_REMEDY}")


class _Text:
    """A place in a file, of which only a block is held."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._held, self._at, self._decoder = file, "", 0, json.JSONDecoder()

    def _read_on(self) -> bool:
        rest = self._held[self._at :]
        more = self._file.read(max(_BLOCK, len(rest))) if len(rest) < _LONGEST_ITEM else ""
        if more:
            self._held, self._at = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space; none at the end."""
        while True:
            self._at = _SPACE.match(self._held, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_on():
                return self._held[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._held, self._at)
            except json.JSONDecodeError:
                if self._read_on():
                    continue
                raise
            if end < len(self._held) or not self._read_on():  # a number may go on in the next block
                self._at = end
                return value
