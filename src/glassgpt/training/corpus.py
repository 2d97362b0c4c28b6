"""The user's files as a stream of short pieces of text, or of prompts with answers."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from glassgpt.checkpoint.hf_folder import WEIGHTS
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic
from glassgpt.template import DEFAULT_TEMPLATE, PLAIN_TEMPLATE, apply_template
from glassgpt.text.chunks import split_text
from glassgpt.text.reading import read_chunks
from glassgpt.text.records import JSON_SUFFIXES, TABLE_SUFFIXES, Record, holds_records, read_records
from glassgpt.tokenizer import Tokenizer

FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", *JSON_SUFFIXES, *TABLE_SUFFIXES)


class Piece(NamedTuple):
    where: str  # for messages
    text: str  # part of a document, or an example's answer
    opens: bool = True  # whether a new document starts here
    prompt: str | None = None
    template: dict[str, str] | None = None  # what worded the prompt


@dataclass(frozen=True)
class Corpus:
    files: list[Path]
    encoding: str

    @classmethod
    def find(cls, paths: Iterable[str], encoding: str, out: Path, note: Callable[[str], None]) -> "Corpus":
        files = []
        for path in map(Path, paths):
            if path.is_dir():
                found = list(_walk(path, out))
                wanted = [file for file in found if file.suffix.lower() in FOLDER_SUFFIXES and file.is_file()]
                if not wanted:
                    raise GlassGPTError(f"{path} has no {', '.join(FOLDER_SUFFIXES)} file; name the files themselves")
                if len(wanted) < len(found):
                    note(f"files in {str(path)!r} left out for their suffix: {len(found) - len(wanted):,}")
                files += wanted
            elif path.is_file():
                files.append(path)
            elif path.exists():
                raise GlassGPTError(f"{path} is not a regular file; for a pipe, give - and use standard input")
            else:
                raise GlassGPTError(f"there is no file or folder {path}; check the path")
        return cls(files, encoding)

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def digest(self) -> str:
        """Changes with the contents, even if sizes and dates do not."""
        digest = hashlib.sha256(self.encoding.encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(os.fsencode(path.suffix) + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def pieces(self, tokenizer: Tokenizer) -> Iterator[Piece]:
        """Documents are cut where that changes none of this tokenizer's ids."""
        for path in self.files:
            if holds_records(path):
                for record in read_records(path, self.encoding, ("instruction", "prompt", "text")):
                    yield from _from_record(record, tokenizer)
            else:
                yield from _from_document(str(path), read_chunks(path, self.encoding), tokenizer)


def absolute_paths(paths: Iterable[str], spool: Path) -> tuple[str, ...]:
    """Paths that a resumed run finds from anywhere. Standard input is read several times, so it goes to `spool`."""
    paths = tuple(paths)
    if "-" in paths:
        with atomic(spool) as path, path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
    return tuple(str((spool if path == "-" else Path(path).expanduser()).absolute()) for path in paths)


def _walk(folder: Path, out: Path) -> Iterator[Path]:
    """Files in name order, without hidden ones, saved models and this run's own folder."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        inner = [Path(parent, name) for name in sorted(folders) if not name.startswith(".")]
        folders[:] = [p.name for p in inner if p.resolve() != out.resolve() and not (p / WEIGHTS).exists()]
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _from_document(where: str, chunks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    for number, text in enumerate(split_text(chunks, tokenizer)):
        if "\0" in text:
            raise GlassGPTError(f"{where} holds NUL characters; if it is text in UTF-16, give --encoding utf-16le")
        yield Piece(where, text, opens=number == 0)


def _from_record(record: Record, tokenizer: Tokenizer) -> Iterator[Piece]:
    where = f"{record.path}, line {record.line}"
    answer = record.find("output", "completion", "response")
    if record.find("instruction") and answer:
        context = record.text(record.find("input", "context") or "input", default="")
        prompt = apply_template(DEFAULT_TEMPLATE, _text(record, "instruction"), _new_lines(context))
        yield Piece(where, _text(record, answer), prompt=prompt, template=DEFAULT_TEMPLATE)
    elif record.find("prompt") and answer:
        yield Piece(where, _text(record, answer), prompt=_text(record, "prompt"), template=PLAIN_TEMPLATE)
    elif record.find("text"):
        yield from _from_document(where, [_text(record, "text")], tokenizer)
    else:
        wanted = "text, or prompt and completion, or instruction and output"
        raise record.error(f"a row needs the fields {wanted}; this one has {record.listing}")


def _text(record: Record, name: str) -> str:
    return _new_lines(record.text(name))


def _new_lines(text: str) -> str:
    """JSON can spell \\r\\n inside a string, where reading the file does not see it."""
    return text.replace("\r\n", "\n")
