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


def read_chunks(path: PathLike, encoding: str = "utf-8") -> Iterator[str]:
    """Yield a file's text in pieces, with line ends as \\n. A byte-order mark overrides `encoding`; "-" is stdin."""
    codec, newlines = _find_codec(encoding), io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with _open(path) as file:
            # With `read`, a signal that came between two reads of a stalled pipe would wait for more input.
            pieces, _ = webencodings.iter_decode(iter(lambda: file.read1(1 << 16), b""), codec, errors="strict")
            for piece in pieces:
                if "\0" in piece:
                    raise _binary(path)
                yield newlines.decode(piece)
    except UnicodeError as error:
        if b"\0" in getattr(error, "object", b""):
            raise _binary(path) from None
        cure = "name its encoding with `encoding`, such as windows-1252"
        raise GlassGPTError(f"{name_of(path)} is not {getattr(error, 'encoding', encoding)} text; {cure}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise GlassGPTError(f"{path} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise GlassGPTError(f"cannot read {path}: {error.strerror}") from None
    yield newlines.decode("", final=True)


def read_text(path: PathLike, encoding: str = "utf-8") -> str:
    return "".join(read_chunks(path, encoding))


def read_lines(path: PathLike, encoding: str = "utf-8") -> Iterator[str]:
    """Yield a file's lines, each with its \\n if it has one."""
    return split_lines(read_chunks(path, encoding))


def split_lines(chunks: Iterable[str]) -> Iterator[str]:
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


def read_json_object(path: PathLike) -> dict[str, Any]:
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


def _find_codec(encoding: str) -> webencodings.Encoding:
    """An encoding by the name that the web gives it, or that Python does."""
    if known := webencodings.lookup(encoding):
        return known
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise GlassGPTError(f"unknown `encoding` {encoding!r}; try utf-8, utf-16le, windows-1252 or gbk") from None
    return webencodings.Encoding(encoding, codecs.lookup(encoding))


def _binary(path: PathLike) -> GlassGPTError:
    cure = "unpack it if it is compressed, or give `encoding='utf-16le'` if it is UTF-16"
    return GlassGPTError(f"{name_of(path)} holds NUL bytes, so it is binary data and not text; {cure}")
