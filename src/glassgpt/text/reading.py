"""From a file's bytes to its text."""

import codecs
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import webencodings

from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike

MAX_RECORD = 1 << 26  # characters in a row or a cell
MAX_WHOLE = 1 << 27  # in a file that is read at once, such as a config, a tokenizer or a prompt


def read_chunks(path: PathLike, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's text in pieces, with line ends as \\n. A byte-order mark overrides `encoding`; "-" is stdin.

    Without an `encoding`, this is a file for which users cannot name one, and it is UTF-8.
    """
    codec, newlines = _codec(encoding or "utf-8"), io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with _open(path) as file:
            # With `read`, a signal that came between two reads of a stalled pipe would wait for more input.
            pieces, _ = webencodings.iter_decode(iter(lambda: file.read1(1 << 16), b""), codec, errors="strict")
            for piece in pieces:
                if "\0" in piece:
                    problem = "holds NUL bytes, so it is binary data, or UTF-16 without a byte-order mark"
                    raise GlassGPTError(f"{name_of(path)} {problem}; save it as UTF-8 text")
                yield newlines.decode(piece)
    except UnicodeError:
        if encoding is None:
            raise GlassGPTError(f"{path} is not UTF-8 text; save it as UTF-8, or fetch it again") from None
        cure = "name its encoding with `encoding`, such as windows-1252, or unpack it if it is compressed"
        raise GlassGPTError(f"{name_of(path)} is not {encoding} text; {cure}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise GlassGPTError(f"{path} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise GlassGPTError(f"cannot read {path!s:.300}: {error.strerror}") from None
    yield newlines.decode("", final=True)


def read_text(path: PathLike, encoding: str | None = None) -> str:
    chunks, size = [], 0
    for chunk in read_chunks(path, encoding):
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_WHOLE:
            raise GlassGPTError(f"{name_of(path)} is over {MAX_WHOLE:,} characters; check that it is the right file")
    return "".join(chunks)


def split_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yield lines, each with its \\n if it has one."""
    unfinished: list[str] = []
    for chunk in chunks:
        *lines, rest = chunk.split("\n")
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if any(unfinished):
        yield "".join(unfinished)


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GlassGPTError(f"{where} is not valid JSON: {error}") from None


def read_json_object(path: PathLike, missing_ok: bool = False) -> dict[str, Any]:
    if missing_ok and not Path(path).exists():
        return {}
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise GlassGPTError(f"{path} must hold a JSON object")
    return value


def suffix_of(path: PathLike) -> str:
    """The suffix that says what a file holds: .jsonl for A.JSONL.gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def name_of(path: PathLike) -> str:
    return "standard input" if path == "-" else str(path)


def error_at(path: PathLike, line: int, message: object) -> GlassGPTError:
    return GlassGPTError(f"{name_of(path)}, line {line}: {message}")


def _open(path: PathLike) -> AbstractContextManager[Any]:
    if path == "-":
        return nullcontext(sys.stdin.buffer)
    return gzip.open(path) if Path(path).suffix.lower() == ".gz" else Path(path).open("rb")


def _codec(encoding: str) -> webencodings.Encoding:
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, such as hex
    except (LookupError, TypeError, ValueError):
        raise GlassGPTError(f"unknown `encoding` {encoding!r}; try utf-8, utf-16le, windows-1252 or gbk") from None
    return webencodings.Encoding(encoding, codecs.lookup(encoding))
