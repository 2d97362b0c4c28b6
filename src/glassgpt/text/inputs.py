"""A file, a folder, a pipe or Python's own rows, as texts or records. Every command reads through here."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from glassgpt.errors import GlassGPTError, check_choice, warn
from glassgpt.files import PathLike
from glassgpt.flags import Flag
from glassgpt.text.folders import find_files
from glassgpt.text.formats import FORMATS, named_format, opening_format
from glassgpt.text.json_rows import JsonReader
from glassgpt.text.reading import name_of, read_chunks, split_lines
from glassgpt.text.records import Record, blame
from glassgpt.text.tables import fold, read_table
from glassgpt.text.typed_rows import PYTHON_ROWS, parquet_rows, python_rows
from glassgpt.tokenizer import Tokenizer

Source = PathLike | Iterable[Any]  # a path, "-" for standard input, or rows: dicts, strings or a data frame

TEXT_FIELDS = ("text", "sentence")
CONTEXT_FIELDS = ("context", "ctx", "prompt", "prefix", "instruction", "input", "system", "messages", "passage")
HEAD = 1 << 14  # characters that show a file's format


@dataclass(frozen=True)
class Reading:
    """How to read an input."""

    field: Annotated[str | None, Flag("The field or column that holds the text.")] = None
    lines: Annotated[bool, Flag("Take each line as a text of its own.")] = False
    read_as: Annotated[
        str | None,
        Flag(
            "Read files as text, json, csv, tsv or parquet. For a table, quoted or unquoted says whether quotes "
            "enclose its cells.  [default: by suffix]"
        ),
    ] = None
    encoding: Annotated[str, Flag("The encoding of input that has no byte-order mark.")] = "utf-8"

    def __post_init__(self) -> None:
        if self.read_as is not None:
            check_choice("read_as", self.read_as, FORMATS)
        if not isinstance(self.field, str | None):
            raise GlassGPTError(f"field must be a column's name, not {self.field!r:.60}")
        if self.lines and self.field is not None:
            raise GlassGPTError("give `lines` or `field`, not both")


@dataclass(frozen=True)
class Text:
    chunks: Iterable[str]  # a list or, for a whole file, an iterator
    record: Record | None = None  # the line or row that it came from
    path: PathLike = "the text"

    @property
    def string(self) -> str:
        """For a whole file, this can be read only once."""
        return "".join(self.chunks)

    @property
    def where(self) -> str:
        return self.record.where if self.record else name_of(self.path)


def read_items(
    source: Source, reading: Reading, columns: Sequence[str], needs_rows: bool = False
) -> Iterator[Record | Text]:
    """Yield the rows, skipping blank ones, or else each file's plain text. A table's header names one of `columns`."""
    if not isinstance(source, str | os.PathLike):
        yield from python_rows(source)
        return
    if source != "-" and os.path.isdir(source):  # noqa: PTH112  # Path raises on a text that is given for a path
        for path in find_files([source]):
            yield from read_items(path, reading, columns, needs_rows)
        return
    format = reading.read_as or named_format(source)
    if format == "parquet":
        yield from parquet_rows(source)
        return
    chunks, head = read_chunks(source, reading.encoding), ""
    needs_rows = needs_rows or reading.field is not None
    if reading.read_as is None and format in (None, "text"):
        for chunk in chunks:
            if len(head := head + chunk) > HEAD:
                break
        format = opening_format(source, head, columns, needs_rows)
    chunks = chain([head], chunks)
    if format == "text":
        if needs_rows:
            raise GlassGPTError(f"rows with fields are needed here, so {name_of(source)} cannot be read as plain text")
        yield Text(chunks, path=source)
    elif format in ("json", "jsonl"):
        yield from (Record(source, *row) for row in JsonReader(source, chunks).rows())
    else:
        rows = read_table(source, split_lines(chunks), columns, str(format))
        yield from (Record(source, *row, "table") for row in rows)


def read_records(
    source: Source, encoding: str = "utf-8", columns: Sequence[str] = (), read_as: str | None = None
) -> Iterator[Record]:
    items = read_items(source, Reading(read_as=read_as, encoding=encoding), columns, needs_rows=True)
    return (item for item in items if isinstance(item, Record))


def read_texts(
    source: Source,
    reading: Reading,
    fields: Sequence[str] = TEXT_FIELDS,
    by_line: bool = False,
    *,
    keep_indent: bool = False,
    needs_rows: bool = False,
    lists: Sequence[str] = (),
    used: Sequence[str] = (),
) -> Iterator[Text]:
    """Yield one of `fields` from each row; or a plain text, whole or `by_line`.

    The caller itself reads the fields `used` from the record, and those of `fields` that are `lists`.
    """
    names = fields if reading.field is None else [reading.field]
    unused, empty, lookalike = set[str](), False, False  # what has been noted, as once is enough
    for item in read_items(source, reading, names, needs_rows):
        if isinstance(item, Text) and not (reading.lines or by_line):
            yield item
            continue
        if isinstance(item, Text):
            for record, line in _lines(item, keep_indent):
                lookalike = lookalike or record.note_lookalike(line)
                yield Text([line], record)
            continue
        if reading.lines:
            cure = "drop `lines`, or add `read_as='text'` to take each line as it is"
            raise item.error(f"this is a row of fields; {cure}")
        if (name := item.only(*names, cure="name one with `field`")) is None:
            cure = "name the field with `field`, or add a header row"
            raise item.error(f"there is no field {' or '.join(map(repr, names))}, only {item.listing}; {cure}")
        for other in item.unused(name, *used):
            if reading.field is None and fold(other) in CONTEXT_FIELDS and other not in unused:
                unused.add(other)
                warn(f"{item.where}: the model reads {name!r} alone, without {other!r}; say so with `field`")
        if fold(name) in lists:
            yield Text([], item)
            continue
        text = item.trimmed(name, "")  # null is how JSON and Parquet write an empty cell
        if not text and not empty:
            empty = True
            warn(f"{item.where}: the field {name!r} is empty, here and perhaps in later rows")
        lookalike = lookalike or item.note_lookalike(text)
        yield Text([item.text(name, "") if keep_indent else text], item)


def checked(texts: Iterable[Text], tokenizer: Tokenizer) -> Iterator[Text]:
    """Refuse a row that a tokenizer cannot encode while its file and line are still known."""
    for text in texts:
        if text.record:
            with blame(text.record):
                tokenizer.check_text(text.string)
        yield text


def describe(source: Source) -> str:
    return name_of(source) if isinstance(source, str | os.PathLike) else PYTHON_ROWS


def can_reread(source: Source) -> bool:
    """Pipes and iterators can be read only once. A missing file counts, so that reading it says what is wrong."""
    if not isinstance(source, str | os.PathLike):
        return not isinstance(source, Iterator)
    if source == "-":
        return False
    return not os.path.exists(source) or Path(source).is_file() or Path(source).is_dir()  # noqa: PTH110


def count_bytes(texts: Iterable[Text]) -> int:
    """A quick first pass, which sizes a progress bar and finds a malformed row before any work is done."""
    return sum(len(chunk.encode(errors="replace")) for text in texts for chunk in text.chunks)


def _lines(whole: Text, keep_indent: bool) -> Iterator[tuple[Record, str]]:
    """An editor does not show the spaces around a line, yet they would change its tokens."""
    for number, line in enumerate(split_lines(whole.chunks), 1):
        line = line.removeprefix("\ufeff")  # joining files leaves their byte-order marks
        if line.strip():
            yield Record(whole.path, number, {}), line.rstrip() if keep_indent else line.strip()
