"""One column of a table, in a file or in memory, a few rows at a time."""

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import xarray as xr
from pyarrow import parquet

from entoscope.errors import first_line
from entoscope.text.columns import choose_column, matching_columns, refuse_column
from entoscope.text.files import opened, read_lines

_ROWS = 256  # read at a time
_LONGEST_CELL = 2**26
_NO_SEPARATOR = "\x1f"


class Cell(NamedTuple):
    value: Any
    column: Any
    where: str


class _Layout(NamedTuple):
    separator: str
    skipped: int  # lines above the header
    is_spaced: bool  # a space follows each separator


def _cells(values: Iterable[Any], column: Any, table: str, first_row: int = 0) -> Iterator[Cell]:
    return (Cell(value, column, f"Row {row} of {table}") for row, value in enumerate(values, first_row))


def table_cells(source: Any, column: str | None) -> Iterator[Cell] | None:
    """The cells of a table or a column in memory; None for anything else."""
    table = f"the {type(source).__name__}"
    where = f"The {type(source).__name__}"
    if isinstance(source, pd.DataFrame):
        index = choose_column(list(source.columns), column, where)
        return _cells(source.iloc[:, index], source.columns[index], table)
    if isinstance(source, pa.Table | pa.RecordBatch):
        name = source.column_names[choose_column(source.column_names, column, where)]
        return _cells((value.as_py() for value in source[name]), name, table)
    if _is_of_datasets(source, "Dataset", "IterableDataset") and source.column_names:
        name = source.column_names[choose_column(source.column_names, column, where)]
        return _cells((row[name] for row in source.select_columns([name]).with_format(None)), name, table)
    if hasattr(source, "columns"):  # to iterate over it would give its columns, or their names
        raise ValueError(f"A {type(source).__module__} table cannot be read as prompts. Give a pandas DataFrame.")
    if isinstance(source, pa.Array | pa.ChunkedArray):
        refuse_column(column, where)
        return _cells((value.as_py() for value in source), None, table)
    if isinstance(source, pd.Series) and matching_columns(source.index.unique(), column) and source.index.is_unique:
        return table_cells(source.to_frame().T, column)  # a row of a table
    is_series = hasattr(source, "__arrow_c_stream__") and not isinstance(source, xr.DataArray)  # as Polars's is
    if is_series or isinstance(source, pd.Series | pd.Index) or _is_of_datasets(source, "Column", "IterableColumn"):
        refuse_column(column, where)
        return _cells(source, getattr(source, "name", getattr(source, "column_name", None)), table)
    return None


def _is_of_datasets(source: Any, *classes: str) -> bool:
    """Whoever has an object of `datasets` has imported it, so we need not."""
    return any(isinstance(source, getattr(sys.modules.get("datasets"), name, ())) for name in classes)


def parquet_cells(path: Path, column: str | None) -> Iterator[Cell]:
    with opened(path, binary=True) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)  # or it reads whole row groups
            names = table.schema_arrow.names
            name = names[choose_column(names, column, str(path))]
            batches = table.iter_batches(_ROWS, columns=[name], use_threads=False)
            yield from _cells((value for batch in batches for value in batch[name].to_pylist()), name, str(path), 1)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a whole Parquet file: {first_line(error)} Write it again.") from error


def delimited_cells(path: Path, column: str | None, separator: str) -> Iterator[Cell]:
    """Rows are numbered as in a spreadsheet. Empty ones are skipped, and an empty cell is None."""
    layout = _layout(path, column, separator)
    if layout is None:
        return
    rows = enumerate(_rows(path, layout), layout.skipped + 1)
    _, names = next(rows)
    index, table = choose_column(names, column, str(path), " Delete any title above the header."), str(path)
    named = max(i for i, name in enumerate(names) if name.strip() or i == index) + 1
    for number, row in rows:
        if not "".join(row).strip():
            continue
        if len(row) > named and (len(row) > len(names) or "".join(row[named:]).strip()):
            raise _malformed(path, f"row {number} has {len(row)} cells, and its header names {named}.")
        yield Cell(row[index] or None if index < len(row) else None, names[index], f"Row {number} of {table}")


def _layout(path: Path, column: str | None, usual: str) -> _Layout | None:
    """Where the header is, and what separates it. The rows have no say, since prose is full of commas.

    A spreadsheet's separator depends on its language, and it may have titles, one cell to a row, above the header.
    """
    layouts: list[_Layout] = []
    is_header_alone = False  # the first line is one cell, which names the column
    for number, line in enumerate(read_lines(path)):
        splits = {sep: next(csv.reader([line[:10_000]], delimiter=sep)) for sep in (usual, ",", ";", "\t", "|")}
        separator = max(splits, key=lambda sep: (bool(matching_columns(splits[sep], column)), len(splits[sep])))
        names = splits[separator]
        filled = sum(bool(name.strip()) for name in names)
        if not filled or re.fullmatch(r"sep=.\n", line):
            continue
        if len(names) == 1 and usual == ",":  # where the separator is ";", a comma is saved without quotes
            separator = _NO_SEPARATOR
        spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        layouts.append(_Layout(separator, number, spaced))
        if is_header_alone:
            if filled > 1 and matching_columns(names, column):
                raise ValueError(
                    f"In {path}, line {number + 1} may be the header under a title, or the first prompt. Delete the "
                    "title, or put quotes around the prompt."
                )
            return layouts[0]
        if matching_columns(names, column) and filled > 1:
            return layouts[-1]
        is_header_alone = len(layouts) == 1 and bool(matching_columns(names, column))
        if filled > 1 or len(layouts) > 20:  # no such column: choose the row that the error should list
            return layouts[-1] if layouts[0].separator == separator else layouts[0]
    return layouts[0] if layouts else None


def _rows(path: Path, layout: _Layout) -> Iterator[list[str]]:
    with opened(path) as file:
        lines = itertools.islice(file, layout.skipped, None)
        rows = csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.is_spaced, strict=True)
        done = 0  # lines
        while True:
            chunk = []
            limit = csv.field_size_limit(_LONGEST_CELL)  # the whole process shares it, so it is put back
            try:
                for row in itertools.islice(rows, _ROWS):
                    chunk.append(row)
                    done = rows.line_num
            except csv.Error as error:
                cause = first_line(error).replace(f"'{_NO_SEPARATOR}'", "the line's end")
                raise _malformed(
                    path, f"in the row that starts in line {layout.skipped + done + 1}, {cause}"
                ) from error
            finally:
                csv.field_size_limit(limit)
            if not chunk:
                return
            yield from chunk


def _malformed(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"{path} is not a well-formed table: {cause} Put quotes around a cell that holds a separator or a quote, and "
        "double the quotes inside it."
    )
