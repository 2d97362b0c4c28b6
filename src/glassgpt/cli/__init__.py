"""The `glassgpt` command. Each subcommand is the function `command` of its own module, imported only when it runs."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from glassgpt import __version__
from glassgpt.cli.terminal import note
from glassgpt.errors import GlassGPTError

COMMANDS = [
    "predict",
    "generate",
    "score",
    "eval",
    "serve",
    "summary",
    "train",
    "convert",
]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # such as a pipe to `head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    try:
        app = build([name for name in COMMANDS if name in arguments[:1]] or COMMANDS)
        return app(list(arguments) or ["--help"], prog_name="glassgpt", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        raise
    except typer.TyperException as error:
        note(f"error: {error.format_message()} (see --help)")
        return 2
    except (GlassGPTError, OSError) as error:
        note(f"error: {error}")
    except MemoryError:
        note("error: out of memory; try a smaller model or batch, or --precision int8")
    return 1


def build(names: Sequence[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(overview)
    for name in names:
        command = import_module(f"glassgpt.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def overview(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run, inspect, train and serve GPT-2 and models like it.

    Example: glassgpt predict "The cat sat"
    """
    if version:
        print(__version__)
        raise typer.Exit
