"""From the files and folders that a user names to the files to read."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from glassgpt.errors import GlassGPTError, warn
from glassgpt.files import PathLike
from glassgpt.text.formats import SUFFIXES
from glassgpt.text.reading import suffix_of

WEIGHTS = ("*.safetensors", "pytorch_model*.bin")  # a folder with these is a saved model, and its files are no data
SYSTEM_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # nobody meant these to be there


def find_files(paths: Iterable[PathLike], leave_out: Iterable[PathLike] = ()) -> list[Path]:
    """Files as they are named, and a folder's in name order. A note accounts for everything that is passed over."""
    search = _Search({_identity(Path(path)) for path in leave_out if Path(path).exists()})
    for path in map(Path, paths):
        if not path.exists():
            raise GlassGPTError(f"there is no file or folder {path}; check the path")
        if not (path.is_file() or path.is_dir()):
            raise GlassGPTError(f"{path} is not a regular file; for a pipe, give - and use standard input")
        before = search.readable
        search.add(path)
        if search.readable == before:
            raise GlassGPTError(f"{path} has no {', '.join(SUFFIXES)} file; name the files themselves")
    for reason, skipped in search.skipped.items():
        examples = ", ".join(repr(str(path)) for path in skipped[:3])
        warn(f"left out {len(skipped):,} {reason}: {examples}{', ...' if len(skipped) > 3 else ''}")
    return search.files


class _Search:
    def __init__(self, leave_out: set[object]) -> None:
        self.leave_out, self.seen = leave_out, set[object]()
        self.files: list[Path] = []
        self.skipped: dict[str, list[Path]] = defaultdict(list)
        self.readable = 0  # counts those that were left out or met before, too

    def add(self, path: Path) -> None:
        identity = _identity(path)
        if identity in self.leave_out or identity in self.seen:
            self.readable += 1
            why = "that this run has another use for" if identity in self.leave_out else "met twice"
            self.skipped[why].append(path)
            return
        self.seen.add(identity)
        if path.is_file():
            self.readable += 1
            self.files.append(path)
            return
        try:
            entries = sorted(path.iterdir(), key=lambda entry: (entry.is_dir(), entry.name))
        except OSError as error:
            raise GlassGPTError(f"cannot read {path}: {error.strerror}") from None
        for entry in entries:
            if entry.name in SYSTEM_FILES:
                continue
            if reason := _reason_to_skip(entry):
                self.skipped[reason].append(entry)
            else:
                self.add(entry)


def _reason_to_skip(path: Path) -> str | None:
    if path.name.startswith("."):
        return "for being hidden"
    if path.is_dir():
        return "for holding a saved model" if any(any(path.glob(pattern)) for pattern in WEIGHTS) else None
    if not path.is_file():
        return "for being no regular file"
    return None if suffix_of(path) in SUFFIXES else "for the suffix"


def _identity(path: Path) -> object:
    """The same under every name and link. Some file systems number nothing, and then the real path serves."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
