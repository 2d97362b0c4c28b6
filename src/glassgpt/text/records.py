"""Reading rows of named fields from JSONL, a JSON array, CSV or TSV, one row at a time."""

import csv
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.text.reading import read_chunks, split_lines

MAX_RECORD = 1 << 26  # characters
HEADER_LINES = 20  # how far down a table the header may be
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joining files leaves byte-order marks between records


@dataclass(frozen=True)
class Record:
    """One row. Names are matched whatever their case."""

    path: PathLike
    line: int  # where the row starts
    fields: dict[str, Any]  # spelled as in the file; a table's values are all strings

    def find(self, *names: str) -> str | None:
        """The file's spelling of the first of these fields that the row has."""
        for name in names:
            if name in self.fields:
                return name
            matches = [key for key in self.fields if _fold(key) == _fold(name)]
            if len(matches) > 1:
                raise self.error(f"both {matches[0]!r} and {matches[1]!r} could be the field {name!r}; rename one")
            if matches:
                return matches[0]
        return None

    def value(self, name: str) -> Any:
        if (key := self.find(name)) is None:
            raise self.error(f"there is no field {name!r}, only {self.listing}")
        return self.fields[key]

    def text(self, name: str, default: str | None = None) -> str:
        """A field that must be a string. With a `default`, it may also be missing or null."""
        if default is not None and (self.find(name) is None or self.value(name) is None):
            return default
        if not isinstance(value := self.value(name), str):
            raise self.error(f"the field {name!r} must be a string, not {reprlib.repr(value)}")
        return value

    @property
    def listing(self) -> str:
        """The field names, for a message."""
        return ", ".join(map(reprlib.repr, islice(self.fields, 12))) or "an empty object"

    def error(self, message: object) -> GlassGPTError:
        return _error(self.path, self.line, message)


def holds_records(path: PathLike) -> bool:
    """Whether a file's name says that it is rows of fields, not plain text."""
    return Path(path).suffix.lower() in JSON_SUFFIXES + TABLE_SUFFIXES + BINARY_SUFFIXES


def read_records(path: PathLike, encoding: str = "utf-8", columns: Sequence[str] = ()) -> Iterator[Record]:
    """Yield a file's rows, skipping blank ones. The suffix names the format or, failing that, the first character.

    A table's header is the first line that names one of `columns`, so that a title may stand above it.
    """
    suffix = Path(path).suffix.lower()
    if suffix in BINARY_SUFFIXES:
        raise GlassGPTError(f"{path} is not a text file; save it as CSV")
    chunks, head = read_chunks(path, encoding), []
    for chunk in chunks:
        head.append(chunk)
        if chunk.strip():
            break
    is_json = suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and head[-1].lstrip().startswith(("{", "[")))
    if is_json:
        yield from _JsonReader(path, chain(head, chunks)).records()
    else:
        yield from _read_table(path, split_lines(chain(head, chunks)), columns)


class _JsonReader:
    """Objects that follow one another, or stand in one array, however they are spread over lines."""

    def __init__(self, path: PathLike, chunks: Iterator[str]) -> None:
        self.path, self.chunks = path, chunks
        self.buffer, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    def records(self) -> Iterator[Record]:
        if not self._take("["):
            while self._peek():
                yield self._record()
            return
        while not self._take("]"):
            yield self._record()
            if not self._take(",") and self._peek() != "]":
                raise _error(self.path, self.line, "not valid JSON: expected a comma or the array's closing ]")
        if self._peek():
            raise _error(self.path, self.line, "text follows the array; use one array, or one object on each line")

    def _record(self) -> Record:
        if self._peek() != "{":
            found = repr(self.buffer[self.at : self.at + 20]) if self._peek() else "the end of the file"
            raise _error(self.path, self.line, f'expected a JSON object such as {{"text": "..."}}, not {found}')
        while True:
            try:
                fields, end = self.decoder.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only a fault on the buffer's last line may be for want of more text.
                if self.buffer.find("\n", error.pos) >= 0 or not self._read_more():
                    near = self.buffer[max(self.at, error.pos - 20) : error.pos + 10]
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise _error(self.path, self.line, f"not valid JSON: {reason} near {near!r}") from None
            except (ValueError, RecursionError):
                raise _error(self.path, self.line, "the JSON is nested too deeply, or a number is too long") from None
            else:
                record = Record(self.path, self.line, fields)
                self._advance(end)
                return record

    def _peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while not (match := _NOT_SPACE.search(self.buffer, self.at)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self.at += found
        return found

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Double what is unread, so that a long record is parsed only a few times."""
        unread, added = [self.buffer[self.at :]], 0
        if len(unread[0]) > MAX_RECORD:
            raise _error(self.path, self.line, f"the record is over {MAX_RECORD:,} characters; split it")
        for chunk in self.chunks:
            unread.append(chunk)
            if (added := added + len(chunk)) > len(unread[0]):
                break
        if added:
            self.buffer, self.at = "".join(unread), 0
        return added > 0


def _read_table(path: PathLike, lines: Iterator[str], columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    head = list(islice(lines, HEADER_LINES))
    skipped, delimiter = _find_header(head, columns)
    rows = csv.reader(chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    names: list[str] = []
    while True:
        line = skipped + rows.line_num + 1
        try:
            cells = [cell.strip() for cell in next(rows)]  # spaces that a spreadsheet hides would change the tokens
        except StopIteration:
            return
        except csv.Error as error:
            raise _error(path, line, f'{error}: put the whole cell in quotes, and write a quote in it as ""') from None
        while cells and not cells[-1]:
            cells.pop()
        if not names:
            names = [cell or f"column {i + 1}" for i, cell in enumerate(cells)]
            if len(set(names)) < len(names):
                raise _error(path, line, "two columns have the same name; the first row must name each column once")
        elif len(cells) > len(names):
            problem = f"{len(cells)} cells under {len(names)} column names"
            raise _error(path, line, f"{problem}: name every column, and put quotes around text with {delimiter!r}")
        elif cells:
            yield Record(path, line, dict(zip(names, chain(cells, [""] * len(names)), strict=False)))


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The header's index and delimiter. Only the header shows the delimiter: sentences are full of commas."""
    wanted, found = set(map(_fold, columns)), []
    for index, line in enumerate(lines):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in "\t;,"}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        names = set(map(_fold, splits[delimiter])) - {""}
        if names and not re.fullmatch(r'"?sep=.?"?', line.strip()):  # Excel's hint
            found.append((not names & wanted, index, delimiter if len(splits[delimiter]) > 1 else ONE_COLUMN))
    return min(found)[1:] if found else (0, ",")


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _error(path: PathLike, line: int, message: object) -> GlassGPTError:
    return GlassGPTError(f"{path}, line {line}: {message}")
