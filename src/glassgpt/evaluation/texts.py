"""The texts that a file holds: the whole of it, each line, or a field of each row."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.text.chunks import split_text
from glassgpt.text.reading import read_chunks, read_lines
from glassgpt.text.records import Record, holds_records, read_records

if TYPE_CHECKING:
    from glassgpt.api import Model

TEXT_FIELDS = ("text", "sentence")


@dataclass(frozen=True)
class Text:
    chunks: Iterable[str]  # for a whole file, these can be read only once
    record: Record | None = None  # the line or row that it came from

    def pieces(self, lm: "Model") -> Iterator[list[int]]:
        with blame(self.record):
            yield from map(lm.encode, split_text(self.chunks, lm.tokenizer))


def read_texts(
    path: PathLike, field: str | None = None, lines: bool = False, encoding: str = "utf-8"
) -> Iterator[Text]:
    if lines and field is not None:
        raise GlassGPTError("give --lines or --field, not both")
    if lines:
        for number, line in enumerate(read_lines(path, encoding), 1):
            if line.strip():
                yield Text([line.strip()], Record(path, number, {}))
    elif field is not None or holds_records(path):
        names: Sequence[str] = TEXT_FIELDS if field is None else [field]
        for record in read_records(path, encoding, names):
            if (name := record.find(*names)) is None:
                cure = "name the field with --field, or add a header row"
                raise record.error(f"there is no field {' or '.join(map(repr, names))}, only {record.listing}; {cure}")
            yield Text([record.text(name)], record)
    else:
        yield Text(read_chunks(path, encoding))


def can_reread(path: PathLike) -> bool:
    """Pipes can be read only once. A missing file counts as a file, so that reading it says what is wrong."""
    return path != "-" and (Path(path).is_file() or Path(path).is_dir() or not Path(path).exists())


def count_bytes(texts: Iterable[Text]) -> int:
    """A quick first pass, which sizes the progress bar and finds a malformed row before any work is done."""
    return sum(len(chunk.encode(errors="replace")) for text in texts for chunk in text.chunks)


@contextmanager
def blame(record: Record | None) -> Iterator[None]:
    """Give an error about a text its file and line."""
    try:
        yield
    except GlassGPTError as error:
        raise record.error(error) if record else error from None
