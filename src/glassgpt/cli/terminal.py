"""Writing to a terminal without letting a text control it."""

import json
import os
import re
import sys
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, set_cell_size

from glassgpt.errors import spell

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Spell out control characters other than tab and new line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def quoted(token: str) -> str:
    """A token's text on one line, in quotes so that its spaces show."""
    return '"' + visible(token).replace("\n", "\\n").replace("\t", "\\t") + '"'


def write(text: str) -> None:
    """Write a result at once: unchanged to a file or pipe, made harmless on a terminal."""
    print(visible(text) if sys.stdout.isatty() else text, end="", flush=True)


def write_columns(columns: list[list[str]]) -> None:
    """Print lists of lines side by side."""
    widths = [max(map(cell_len, column)) for column in columns]
    for row in zip_longest(*columns, fillvalue=""):
        print("    ".join(map(set_cell_size, row, widths)).rstrip())


def write_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def note(message: str) -> None:
    """One line on standard error."""
    print(visible(spell(" ".join(message.splitlines()))), file=sys.stderr)


def note_if_file(text: str) -> None:
    """For a command that takes a text, or --file."""
    if os.path.isfile(text):  # noqa: PTH113  # Path.is_file raises on a long text
        note(f"note: using the name {text!r} itself; to read that file, put --file before it")
