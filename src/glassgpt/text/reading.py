"""Reading users' text files."""

import io
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import webencodings

from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike


def read_chunks(path: PathLike, encoding: str = "utf-8") -> Iterator[str]:
    """Yield a file's text in pieces, with line ends as \\n. A byte-order mark overrides `encoding`; "-" is stdin."""
    if webencodings.lookup(encoding) is None:
        raise GlassGPTError(f"unknown --encoding {encoding!r}; try utf-8, utf-16le, windows-1252 or gbk")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            pieces, _ = webencodings.iter_decode(iter(lambda: file.read(1 << 16), b""), encoding, errors="strict")
            for piece in pieces:
                yield newlines.decode(piece)
    except UnicodeDecodeError as error:
        raise GlassGPTError(f"{path} is not {error.encoding} text; name its encoding with --encoding") from None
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
