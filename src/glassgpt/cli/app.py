"""Running a command line, and turning whatever ends it into one line and an exit status."""

import errno
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import typer

from glassgpt import __version__
from glassgpt.cli.signatures import add_command
from glassgpt.cli.terminal import note
from glassgpt.errors import GlassGPTError, GlassGPTWarning, spell, use_flags

COMMANDS = ["predict", "generate", "chat", "classify", "score", "eval", "serve", "summary", "train", "convert"]


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    prepare_output()
    received = interrupt_on("SIGTERM", "SIGHUP", "SIGBREAK")
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        if not is_broken_pipe(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would complain as it flushes at exit
        status = 141
    gc.freeze()  # spares a last collection, which after importing torch has 200,000 objects to visit
    sys.exit(128 + received[0] if received else status)


def prepare_output() -> None:
    """Write the same bytes to a file or pipe on every system, and have a console show colours."""
    sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115  # it is None if the shell has closed it
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors="replace", newline="\n")
    if sys.platform == "win32":
        import colorama

        colorama.just_fix_windows_console()


def is_broken_pipe(error: Exception) -> bool:
    """Whether the reader of the output has gone, as `head` does. Windows calls that an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError):
        return error.errno in (errno.EPIPE, errno.EINVAL) and error.filename is None
    return isinstance(error, BrokenPipeError)


class Terminated(KeyboardInterrupt):
    """A signal to stop. Like Ctrl-C, and unlike its default action, it lets unfinished files be cleared away."""


def interrupt_on(*names: str) -> list[int]:
    """Make those of the signals that this system has raise `Terminated`. Returns the list that will record them."""
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:  # a second one would interrupt the clearing
            raise Terminated

    for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored
            signal.signal(number, handle)
    return received


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    try:
        with warnings_as_notes():
            app = build([name for name in COMMANDS if name in arguments[:1]] or COMMANDS)
            return app(list(arguments) or ["--help"], prog_name="glassgpt", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except typer.TyperException as error:
        note(f"error: {error.format_message()} (see --help)")
        return 2
    except (GlassGPTError, OSError) as error:
        if is_broken_pipe(error):
            raise
        note(f"error: {spell(str(error))}")
    except MemoryError:
        note("error: out of memory; try a smaller model or batch, or --precision int8")
    except RecursionError:
        note("error: the input is nested too deeply; flatten it")
    finally:
        use_flags({})
    return 1


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print each of glassgpt's warnings once, without the file and line that raised it."""
    show, seen = warnings.showwarning, set[str]()

    def show_note(message: Warning | str, category: type[Warning], *where: Any, **rest: Any) -> None:
        if not issubclass(category, GlassGPTWarning):
            show(message, category, *where, **rest)
        elif str(message) not in seen:
            seen.add(str(message))
            note(f"note: {message}")

    with warnings.catch_warnings(action="always", category=GlassGPTWarning):
        warnings.showwarning = show_note
        yield


def build(names: Sequence[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(overview)
    for name in names:
        add_command(app, name, import_module(f"glassgpt.cli.{name}").command)
    return app


def overview(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run, inspect, train and serve small language models.

    Example: glassgpt predict "The cat sat"
    """
    if version:
        print(__version__)
        raise typer.Exit
