"""Rows from CSV and TSV: where the header is, what separates cells, and whether quotes enclose them."""

import csv
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from glassgpt.errors import GlassGPTError, warn
from glassgpt.files import PathLike
from glassgpt.text.reading import MAX_RECORD, error_at, name_of

HEADER_LINES = 20  # how far down a table the header may be
NAME_WORDS = 3  # in a column's name, where the header could be a sentence
SAMPLE = 1 << 20  # characters, from the first quote on, that show how a table uses quotes
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
SETTLE = "give `read_as='quoted'` if quotes enclose cells, or `read_as='unquoted'` if they are part of the text"
_ENCLOSED = re.compile(r' *"(?:[^"]|"")*+"')
_EXCEL_HINT = re.compile(r'\s*"?sep=.?"?\s*')


@lru_cache(maxsize=1 << 14)  # every row asks for the same names
def fold(name: str) -> str:
    """A field's name without what people vary: case, and spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass(frozen=True)
class Header:
    """Only the header shows how a table is written: sentences are full of commas, spaces and quotes."""

    index: int
    line: str
    delimiter: str
    cells: list[str]

    @classmethod
    def of(cls, index: int, line: str) -> "Header":
        splits = {mark: _split(line, mark) for mark in "\t;,"}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        return cls(index, line, delimiter if len(splits[delimiter]) > 1 else ONE_COLUMN, splits[delimiter])

    @property
    def width(self) -> int:
        return len(_without_empty_end(self.cells))

    @property
    def padded(self) -> bool:
        """Whether a space after a delimiter is layout, as in `id, text`."""
        return f"{self.delimiter} " in self.line

    @property
    def punctuated(self) -> bool:
        """Whether it has a writer's commas or semicolons: outside quotes, and before a space."""
        return self.delimiter in ",;" and f"{self.delimiter} " in _ENCLOSED.sub("", self.line)

    @property
    def is_prose(self) -> bool:
        """Whether it is punctuated, and ends as a sentence does or has a phrase too long to name a column."""
        is_long = any(len(cell.split()) > NAME_WORDS for cell in self.cells)
        return self.punctuated and (is_long or self.line.rstrip().endswith((".", "!", "?", ":")))

    def names_any(self, columns: Sequence[str]) -> bool:
        return not set(map(fold, columns)).isdisjoint(map(fold, self.cells))


def find_header(lines: list[str], columns: Sequence[str]) -> Header | None:
    """The first line, unless all before a line that names one of `columns` is a title, which no row could be."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    headers = [Header.of(index, line) for index, line in enumerate(lines) if not _EXCEL_HINT.fullmatch(line)]
    filled = [header for header in headers if header.width]
    for place, header in enumerate(filled):
        if header.names_any(columns):
            return header if place == 0 or _is_title(filled[:place], header) else filled[0]
    return filled[0] if filled else None


def opening_header(lines: list[str], columns: Sequence[str]) -> Header | None:
    """The header, if these lines could open a table: it names one of `columns`, and the line below it is as wide."""
    header = find_header(lines, columns)
    if header is None or not header.names_any(columns) or header.is_prose:
        return None
    below = next((line for line in lines[header.index + 1 :] if line.strip()), None)
    if below is None:
        fits = header.width > 1 and not header.punctuated
    elif header.width == 1:
        fits = header.index == 0
    else:
        fits = '"' in below or len(_split(below, header.delimiter)) >= header.width
    return header if fits else None


def read_table(
    path: PathLike, lines: Iterator[str], columns: Sequence[str], format: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line where each row starts, and its cells by name. `format` is csv, tsv, quoted or unquoted."""
    head, filled = [], 0
    while filled < HEADER_LINES and (text := next(lines, "")):
        head.append(text)
        filled += _is_filled(text)
    if (header := find_header(head, columns)) is None:
        return
    if titles := [line.strip() for line in head[: header.index] if _is_filled(line)]:
        warn(f"{name_of(path)}: what stands above the header, from {reprlib.repr(titles[0])}, is left out as a title")
    names = [cell.strip() or f"column {i + 1}" for i, cell in enumerate(header.cells[: header.width])]
    if len(set(names)) < len(names):
        raise error_at(path, header.index + 1, "two columns have the same name; the first row must name each once")
    for line, cells in _rows(path, chain(head[header.index + 1 :], lines), header, format):
        if (used := len(_without_empty_end(cells))) > len(names):
            cure = f"name every column, and put quotes around text with {header.delimiter!r}"
            raise error_at(path, line, f"{used} cells under {len(names)} column names: {cure}")
        if len(names) > 1 and [cell.strip("\ufeff ") for cell in cells[:used]] == names:
            warn(str(error_at(path, line, "the header comes again, and is left out")))
        elif used:
            yield line, dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def _rows(path: PathLike, lines: Iterator[str], header: Header, format: str) -> Iterator[tuple[int, list[str]]]:
    number = header.index + 2
    guessed = format in ("csv", "tsv") and '"' not in header.line  # a quoted header shows how the rest is written
    for line in lines:  # until the first quote, both readings agree
        if '"' in line:
            break
        cells = line.rstrip("\n").split(header.delimiter)
        yield number, [cell.lstrip(" ") for cell in cells] if header.padded else cells
        number += 1
    else:
        return
    sample, size = [line], len(line)
    while guessed and size < SAMPLE and (line := next(lines, "")):
        sample.append(line)
        size += len(line)
    quoted = _is_quoted(sample, header, format) if guessed else format != "unquoted"
    if quoted is None:
        raise error_at(path, number, f"the quotes from here on have two readings; {SETTLE}")
    reader, first = _reader(chain(sample, lines), header, quoted), number
    try:
        for cells in reader:
            if guessed and header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise error_at(path, number, f"a quote that opens here would join several rows; {SETTLE}")
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        cure = "put the whole cell in quotes and write a quote in it as \"\", or give `read_as='unquoted'`"
        raise error_at(path, number, f"{error}: {cure}") from None


def _is_quoted(sample: list[str], header: Header, format: str) -> bool | None:
    """CSV's quotes enclose cells. Spreadsheets write TSV so too, but corpora use quotes as text. None if unclear."""
    rows = [line.rstrip("\n").split(header.delimiter) for line in sample if line.strip()]
    if any(len(row) < header.width and "".join(row).count('"') % 2 for row in rows):
        return True  # such a line is no row by itself
    cells = [cell for row in rows for cell in row if '"' in cell]
    doubled = any('""' in cell and cell.strip() != '""' for cell in cells)  # as only a quoting writer would
    if header.delimiter == "\t" or (header.width == 1 and format == "tsv"):
        if all(map(_ENCLOSED.fullmatch, cells)):
            return True if doubled else None
        if header.width == 1:
            unclear = _joins_lines(sample, header)
        else:
            unclear = any(len(row) > len(header.cells) for row in rows)
        return None if doubled or unclear else False
    if header.width == 1:  # any line could be a row, so that tells nothing
        return True
    all_rows = all(len(row) >= header.width for row in rows)
    return None if all_rows and not doubled and _joins_lines(sample, header) else True


def _joins_lines(sample: list[str], header: Header) -> bool:
    return any("\n" in cell for cells in _reader(sample, header, quoted=True, strict=False) for cell in cells)


def _reader(lines: Iterable[str], header: Header, quoted: bool, strict: bool = True) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.padded, strict=strict)


def _is_title(above: list[Header], header: Header) -> bool:
    set_apart = header.index > above[-1].index + 1
    if header.width == 1:  # a word list may hold the word "text"
        return set_apart and len(above) == 1 and " " in above[0].line.strip()
    widths = [len(_without_empty_end(_split(one.line, header.delimiter))) for one in above]
    return max(widths) == 1 or (set_apart and max(widths) < header.width)


def _is_filled(line: str) -> bool:
    return bool(line.strip(' \t\n,;"')) and not _EXCEL_HINT.fullmatch(line)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise GlassGPTError(f"a table's line cannot be read: {error}") from None


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]
