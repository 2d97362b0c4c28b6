"""The text files that come with a model. They are UTF-8 unless a byte-order mark says otherwise."""

from pathlib import Path
from typing import Any

import webencodings

from glassgpt.errors import GlassGPTError
from glassgpt.text.reading import parse_json

MAX_FILE_BYTES = 100 * 2**20


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise GlassGPTError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, which no tokenizer or config is")
        return path.read_bytes()
    except OSError as error:
        raise GlassGPTError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return webencodings.decode(read_bytes(path), "utf-8", errors="strict")[0]
    except UnicodeError:
        raise GlassGPTError(f"{path} is not UTF-8 text; fetch it again, or save it as UTF-8") from None


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := parse_json(read_text(path), path), dict):
        raise GlassGPTError(f"{path} must hold a JSON object")
    return value


def read_optional_object(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}
