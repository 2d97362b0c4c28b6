"""For the commands that take a text, files or standard input."""

import sys

from glassgpt.cli import terminal
from glassgpt.errors import GlassGPTError
from glassgpt.text.inputs import Reading


def file_flags(reading: Reading) -> list[str]:
    """Those that were given of the flags that only a file has a use for."""
    given = {"--field": reading.field is not None, "--lines": reading.lines, "--read-as": reading.read_as is not None}
    return [flag for flag in given if given[flag]]


def choose_paths(text: str | None, files: list[str] | None, flags: list[str], example: str) -> list[str]:
    """The files to read, with - for standard input; none for a text that is an argument, which `flags` rule out."""
    if files and text is not None:
        raise GlassGPTError("give a text or --file, not both; repeat --file for each file")
    if text is None and not files and sys.stdin.isatty():
        raise GlassGPTError(f"give a text or --file, such as: {example}")
    if text is None or text == "-":
        return files or ["-"]
    if flags:
        raise GlassGPTError(f"{flags[0]} applies to files; put --file before the file's name")
    terminal.note_if_file(text)
    return []
