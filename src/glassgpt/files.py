"""Which paths may be replaced, and how to replace one so that nothing is ever lost or left half written."""

import os
import shutil
import signal
import stat
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NoReturn

from glassgpt.errors import GlassGPTError

PathLike = str | os.PathLike[str]

WEIGHT_SUFFIXES = (".bin", ".ckpt", ".gguf", ".pt", ".pth", ".safetensors")
# The files that make up a model folder. Weights come first.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "config.json",
)
SCRATCH = ".glassgpt-{}.tmp"
# On Windows a private folder passes its access list on to its files, which keep it when they are moved out.
SCRATCH_MODE = 0o777 if sys.platform == "win32" else 0o700


def check_replaceable(path: PathLike, inputs: Iterable[PathLike] = (), *, weights: bool = False) -> None:
    """Refuse an output file that would take the place of an input, of a redirect's target, or of part of a model.

    With `weights` the output is itself a model, so it may replace a file of weights that stands alone.
    """
    path = Path(path).expanduser()
    if not path.exists():
        return
    if not path.is_file():
        raise GlassGPTError(f"{path} is not a regular file; choose another path")
    if any(os.path.samestat(path.stat(), status) for status in _statuses(inputs)):
        raise GlassGPTError(f"{path} is also an input, and writing would replace it; choose another path")
    for descriptor, stream in (1, "output"), (2, "error"):
        with suppress(OSError):  # it may be closed
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                raise GlassGPTError(
                    f"{path} is where standard {stream} goes, and writing would replace it; choose another path"
                )
    for name in (path, path.resolve()):
        if _in_model_folder(name) or (name.suffix.lower() in WEIGHT_SUFFIXES and not weights):
            raise GlassGPTError(f"{path} is part of a model, and writing would replace it; choose another path")
    if not os.access(path, os.W_OK):
        raise GlassGPTError(f"{path} is read-only; choose another path")


def model_files(folder: Path) -> list[Path]:
    """Those of MODEL_FILES that a folder has, in that order."""
    return [path for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]


def _in_model_folder(path: Path) -> bool:
    files = model_files(path.parent)
    return len(files) > 1 and any(file.exists() and file.samefile(path) for file in files)


def _statuses(inputs: Iterable[PathLike]) -> Iterator[os.stat_result]:
    """The inputs that are files, and whatever standard input comes from."""
    for name in inputs:
        with suppress(OSError, ValueError, RuntimeError):  # such as the name of a model on the hub
            yield Path(name).expanduser().stat()
    with suppress(OSError, ValueError, AttributeError):  # it may be closed, absent or in memory
        yield os.fstat(sys.stdin.fileno())


@contextmanager
def saving(path: PathLike) -> Iterator[Path]:
    """Make the folder that `path` is in, and turn a failure to write there into one line."""
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise GlassGPTError(
            f"cannot write {path}: {error.strerror or error}; free space or choose another path"
        ) from None


@contextmanager
def atomic(path: PathLike, keep: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path`, or what `path` links to, only if the block finishes.

    With `keep`, a finished file that cannot be moved in stays beside `path`, and the error names it.
    """
    path = Path(os.path.realpath(path))
    with scratch(path.parent) as folder:
        temporary = folder / path.name
        temporary.touch()
        fresh = temporary.stat()
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        set_access(temporary, path.stat() if path.exists() else fresh)  # safetensors ignores the umask
        try:
            temporary.replace(path)
        except OSError:
            if not keep:
                raise
            _replace_in_steps(temporary, path)


def set_access(path: Path, like: os.stat_result) -> None:
    """Give a file another's mode and, where that is allowed, its group and owner."""
    with suppress(OSError, AttributeError):  # Windows has no chown
        os.chown(path, -1, like.st_gid)
        os.chown(path, like.st_uid, -1)
    with suppress(PermissionError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(like.st_mode))


def _replace_in_steps(finished: Path, path: Path) -> None:
    """Windows never renames over an open file, but most programs let the file that they read be moved away."""
    names = (path.with_name(f"{path.stem}.new{number if number > 1 else ''}{path.suffix}") for number in count(1))
    kept = finished.rename(next(name for name in names if not os.path.lexists(name)))
    try:
        if path.is_file():
            path.rename(finished)
        kept.rename(path)
    except OSError as error:
        with suppress(OSError):
            finished.rename(path)
        raise GlassGPTError(
            f"cannot replace {path} ({error.strerror}), so the result is in {kept}; close any program that has it open"
        ) from None


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yield a private folder in `parent` that goes when the block ends or, after a kill, when the next one is made.

    It exists only while its maker holds a lock, which the system drops when a process dies.
    """
    for litter in parent.glob(SCRATCH.format("?" * 8) + "*"):
        with suppress(OSError), _owning(parent / litter.name.removesuffix(".lock")):
            pass
    parent.stat()  # the lock would make a missing folder
    with unwinding_on_signals():
        while True:  # another process may take the lock for litter just as it is made
            with _owning(folder := parent / SCRATCH.format(uuid.uuid4().hex[:8])) as owned:
                if owned:
                    folder.mkdir(SCRATCH_MODE)
                    yield folder
                    return


@contextmanager
def _owning(folder: Path) -> Iterator[bool]:
    """Take a folder's lock if it is free. Both the folder and the lock are then removed when the block ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(path := Path(f"{folder}.lock"))
    with suppress(Timeout):
        lock.acquire(timeout=0)
    try:
        yield lock.is_locked and path.exists()
    finally:
        if lock.is_locked:
            shutil.rmtree(folder, ignore_errors=True)
            for step in (path.unlink, lock.release, path.unlink):  # Windows cannot delete it until it is released
                with suppress(OSError):
                    step()


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let a signal that would end the process at once first run the `finally` clauses inside the block."""
    received: list[int] = []

    def unwind(number: int, _: object) -> NoReturn:
        received.append(number)
        raise SystemExit(128 + number)

    fatal = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    on_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in fatal if on_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def cache_folder() -> Path:
    """Where things that can be made again are kept."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("GLASSGPT_CACHE") or user_cache_path("glassgpt"))
