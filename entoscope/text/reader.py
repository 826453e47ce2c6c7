"""The one reader of prompts: from a file, a table, records, or the prompts themselves."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from entoscope.errors import is_integer
from entoscope.text.columns import cell_prompt, choose_column, is_message, is_missing, refuse_column
from entoscope.text.files import read_lines
from entoscope.text.json_files import json_items, json_lines
from entoscope.text.prompts import split_prompts
from entoscope.text.tables import Cell, delimited_cells, parquet_cells, table_cells

_TEXT = ("", ".txt", ".text", ".md", ".rst", ".tex", ".raw", ".tokens", ".train", ".valid", ".test")
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True, eq=False)
class _Prompts:
    source: Any
    column: str | None

    def __iter__(self) -> Iterator[Any]:
        return each_prompt(self)


def read_prompts(source: Any, column: str | None = None) -> Iterable[Any]:
    """The prompts in `source`, to pass to `record`, `tokenize` or `fit_translators`, or to make a `list` of.

    `source` is anything that `record` takes as prompts. `column` names the one that holds them in a table or in
    records; by default it is `text`, `prompt` or `messages`. A file is read as the result is used, each time anew.

    Example:
        >>> rows = [{"question": "Who wrote Emma?", "answer": "Austen"}, {"question": "2 + 2?", "answer": "4"}]
        >>> list(es.read_prompts(rows, column="question"))
        ['Who wrote Emma?', '2 + 2?']
    """
    return _Prompts(source, column)


def each_prompt(source: Any, column: str | None = None, *, running: bool = False) -> Iterator[Any]:
    """Each string, chat or sequence of token ids, read lazily.

    As `running` text, a text file keeps its blank lines and line ends, and an empty cell is passed over: no prompt's
    number depends on it.
    """
    if isinstance(source, _Prompts):
        return each_prompt(source.source, source.column if column is None else column, running=running)
    if isinstance(source, os.PathLike):
        return _file_prompts(Path(source), column, running)
    if isinstance(source, io.TextIOBase):
        if isinstance(name := getattr(source, "name", None), str) and _kind(Path(name)) in _TABLES:
            raise ValueError(f"The lines of the open file {name!r} are not prose. Pass Path({name!r}).")
        refuse_column(column, "An open file")
        return _lines((line.removeprefix("\ufeff") for line in source), running)
    if isinstance(source, str) and _names_a_file(source):
        raise ValueError(
            f"{source!r} is the name of a file, and would be read as a few words. Pass Path({source!r}) for what it "
            f"holds, or [{source!r}] for the words."
        )
    if (cells := table_cells(source, column)) is not None:
        return _prompts_in(cells, running)
    return _listed_prompts(split_prompts(source), column, running)


def source_of(prompts: Any) -> Any:
    """What `read_prompts` was given, unless a column of it was chosen."""
    return source_of(prompts.source) if isinstance(prompts, _Prompts) and prompts.column is None else prompts


def _names_a_file(text: str) -> bool:
    """A bare word stays a word. These are the functions of `os.path`, since text need not be a valid path."""
    is_like_a_path = text.isprintable() and any(mark in text for mark in (".", "/", os.sep))
    return is_like_a_path and os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(lines: Iterator[str], running: bool) -> Iterator[str]:
    return lines if running else (line.rstrip("\r\n") for line in lines if line.strip())


def _file_prompts(path: Path, column: str | None, running: bool) -> Iterator[Any]:
    kind = _kind(path)
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a file of prompts. Give one of its files.")
    if kind in _TEXT:
        refuse_column(column, f"{path} is plain text and")
        prompts = _lines(read_lines(path), running)
    elif kind == ".parquet":
        prompts = _prompts_in(parquet_cells(path, column), running)
    elif kind in (".csv", ".tsv"):
        prompts = _prompts_in(delimited_cells(path, column, "," if kind == ".csv" else "\t"), running)
    elif kind in _TABLES:
        values = _as_one_list(json_items(path), str(path), column) if kind == ".json" else json_lines(path)
        prompts = _prompts_in((_cell(value, column, where) for value, where in values), running)
    else:
        raise ValueError(
            f"{path} is a {kind} file, which cannot be read as prompts. Save it as {', '.join(_TABLES)} or, if it is "
            "plain text, .txt. Any of these may be gzipped."
        )
    if not (head := list(itertools.islice(prompts, 1))):
        raise ValueError(f"{path} holds no prompts. Give a file that has some.")
    return itertools.chain(head, prompts)


def _listed_prompts(items: Iterator[Any], column: str | None, running: bool) -> Iterator[Any]:
    placed = ((item, f"Item {index}") for index, item in enumerate(items))
    for item, where in _as_one_list(placed, "The list", column):
        if isinstance(item, Mapping) or column is not None:
            yield from _prompts_in([_cell(item, column, where)], running)
        else:
            yield item


def _as_one_list(items: Iterator[tuple[Any, str]], whole: str, column: str | None) -> Iterator[tuple[Any, str]]:
    """A list of messages or of token ids is one prompt, and any other list holds several."""
    head = list(itertools.islice(items, 1))
    items = itertools.chain(head, items)
    if head and column is None and (is_message(head[0][0]) or is_integer(head[0][0])):
        return iter([([item for item, _ in items], whole)])
    return items


def _cell(value: Any, column: str | None, where: str) -> Cell:
    """The prompt's field in a record, or else the value itself."""
    if not isinstance(value, Mapping):
        refuse_column(column, where)
        return Cell(value, None, where)
    names = list(value)
    name = names[choose_column(names, column, where)]
    return Cell(value[name], name, where)


def _prompts_in(cells: Iterable[Cell], running: bool) -> Iterator[Any]:
    return (cell_prompt(*cell) for cell in cells if not (running and is_missing(cell.value)))
