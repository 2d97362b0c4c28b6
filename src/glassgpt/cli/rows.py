"""Writing rows as they come: as a table to read, as JSONL, or as CSV that is safe to open in a spreadsheet."""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from glassgpt.cli import terminal
from glassgpt.errors import GlassGPTError, check_choice
from glassgpt.files import PathLike, atomic, check_replaceable, model_files
from glassgpt.text.records import Record

Row = dict[str, Any]

SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".txt": "table"}
# A spreadsheet runs a cell that starts like this. Apostrophes count too, so that adding one can be undone.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|\t)")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def finite(value: Any) -> Any:
    """A value as JSON can hold it: without NaN, infinity or NumPy's numbers."""
    if isinstance(value, np.generic):
        return finite(value.item())
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    if isinstance(value, dict):
        return {name: finite(inner) for name, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def beside(fields: Mapping[str, Any], taken: Collection[str]) -> Row:
    """An input's fields, as input_NAME where the output has a column of that name."""
    row: Row = {}
    for name, value in fields.items():
        free = name
        while free in taken or (free != name and (free in fields or free in row)):
            free = f"input_{free}"
        row[free] = value
    return row


def kept(record: Record | None, names: Iterable[str] | None) -> Row:
    """The fields that --keep names."""
    if not names:
        return {}
    if not (record and record.fields):
        raise GlassGPTError("--keep copies fields of JSONL or CSV, and this input has none")
    return {name: record.value(name) for name in names}


class JsonRows:
    def __init__(self, out: TextIO) -> None:
        self.out = out
        self.columns: list[str] = []

    def head(self, columns: Iterable[str]) -> None:
        """Fix the columns, unless that has been done. Otherwise they are those of the first row."""

    def write(self, row: Row) -> None:
        self.out.write(json.dumps(finite(row), default=str) + "\n")  # Parquet may hold dates


class CsvRows(JsonRows):
    def head(self, columns: Iterable[str]) -> None:
        if not self.columns:
            self.columns = list(columns)
            self._line(self.columns)

    def write(self, row: Row) -> None:
        self.head(row)
        if late := row.keys() - self.columns:
            raise GlassGPTError(f"only later rows have the field {min(late)!r}, which CSV cannot hold; write JSONL")
        self._line([finite(row.get(name)) for name in self.columns])

    def _line(self, values: list[Any]) -> None:
        csv.writer(self.out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(map(self._cell, values))

    @staticmethod
    def _cell(value: Any) -> Any:
        if isinstance(value, bool):
            return int(value)  # unquoted True is a number to no reader
        if value is None or isinstance(value, int | float):
            return value
        text = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
        guard = "'" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else ""
        return guard + terminal.visible(text)  # a NUL would end the file for R


class TableRows(JsonRows):
    """Texts come last in a line, so that no width has to be known in advance."""

    def write(self, row: Row) -> None:
        if row.keys() != set(self.columns):
            self.columns = sorted(row, key=lambda name: isinstance(row[name], str))
            self.numbers = [name for name in row if not isinstance(row[name], str)]
            self._line({name: terminal.quoted(name)[1:-1] for name in row})
        self._line({name: self._cell(finite(value)) for name, value in row.items()})

    def _line(self, cells: dict[str, str]) -> None:
        widths = {name: max(7, len(name)) for name in self.columns}
        padded = (cells[n].rjust(w) if n in self.numbers else cells[n].ljust(w) for n, w in widths.items())
        self.out.write("  ".join(padded).rstrip() + "\n")

    @staticmethod
    def _cell(value: Any) -> str:
        if isinstance(value, int | float):
            return f"{value:.3f}" if isinstance(value, float) else str(int(value))
        return "-" if value is None else terminal.quoted(str(value))


WRITERS = {"table": TableRows, "jsonl": JsonRows, "csv": CsvRows}


def choose_format(out: Path | None, format: str | None, json: bool, formats: Iterable[str] = WRITERS) -> str:
    if json and format not in (None, "jsonl"):
        raise GlassGPTError("give --json or --format, not both")
    if format is not None:
        check_choice("--format", format, tuple(formats))
        return format
    if json:
        return "jsonl"
    if out is None:
        return "table"
    if out.suffix.lower() not in SUFFIXES:
        raise GlassGPTError(f"end --out in one of {', '.join(SUFFIXES)}")
    return SUFFIXES[out.suffix.lower()]


@contextmanager
def open_out(out: Path | None, format: str, inputs: Iterable[PathLike]) -> Iterator[TextIO]:
    """Standard output, or a file that appears only once it is whole, and never in place of an input or a model."""
    if out is None:
        yield sys.stdout
        return
    out = out.expanduser()
    if not out.parent.is_dir():
        raise GlassGPTError(f"--out must name a file in a folder that exists, not {out}")
    inputs = list(inputs)
    folders = [path.resolve() for path in map(Path, inputs) if path.is_dir() and not model_files(path)]
    if any(map(out.resolve().is_relative_to, folders)):
        inputs.append(out)
    check_replaceable(out, inputs)
    encoding = "utf-8-sig" if format == "csv" else "utf-8"  # Excel reads UTF-8 only after a byte-order mark
    with atomic(out) as temporary, temporary.open("w", encoding=encoding, errors="replace", newline="\n") as stream:
        yield stream


@contextmanager
def open_rows(
    out: Path | None, format: str | None, json: bool, inputs: Iterable[PathLike]
) -> Iterator[Callable[[Row], None]]:
    """Yield the function that writes a row."""
    format = choose_format(out, format, json)
    with open_out(out, format, inputs) as stream:
        yield WRITERS[format](stream).write
