"""Keeping packed weights in the user's cache, so that a model opens by mapping one file."""

import hashlib
import json
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu.compiling import version
from glassgpt.cpu.memory import allocate, ask_for_huge_pages
from glassgpt.cpu.weights import Weights
from glassgpt.files import atomic, cache_folder

# The modules that decide what a file holds.
PACKERS = "calibration", "linear", "preparing", "quantising", "rounding", "target", "tile", "weights"
SMALLEST = 2 * 10**6  # parameters; fewer are packed in a moment
LIMIT = 12 * 2**30  # for all models together; the least recently used go first
SEAL = 10**9  # the modification time that finished files are given, so that any later write shows


def is_large(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.parameter_count >= SMALLEST


def is_kept(checkpoint: Checkpoint) -> bool:
    return checkpoint.stamp is not None and is_large(checkpoint)


def open_weights(checkpoint: Checkpoint, kind: int, pack: Callable[[Weights], None]) -> Weights:
    """Map the packed weights if they are kept; otherwise `pack` them, and keep them if possible."""
    config, path = checkpoint.config, None
    size = Weights(config, kind).size
    if is_kept(checkpoint):
        with suppress(OSError, ValueError):
            path = _folder() / f"{_content_key(checkpoint)}-{version(*PACKERS)}.{kind}.packed"
            _drop_orphans()
            return Weights(config, kind, _map(path, size))
    buffer = allocate(size, np.uint8)
    pack(Weights(config, kind, buffer))
    if path is not None:
        with suppress(OSError, ValueError):  # a full disk or a read-only home only costs time
            _make_room(size)
            with atomic(path, keep=False) as temporary:
                temporary.write_bytes(buffer.data)
                os.utime(temporary, (time.time(), SEAL))
            buffer = _map(path, size)
    buffer.flags.writeable = False  # as a mapped one is, so that the kernels see one type
    return Weights(config, kind, buffer)


def _folder() -> Path:
    folder = cache_folder() / "weights"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _content_key(checkpoint: Checkpoint) -> str:
    """A hash of the config and weights. It takes a pass over them all, so a note keeps it, with their files."""
    note = _folder() / f"{hashlib.sha256(f'{checkpoint.stamp} {checkpoint.config}'.encode()).hexdigest()[:32]}.source"
    if key := _key_in(note):
        return key
    sources = {str(path.absolute()): _version_of(path) for path in checkpoint.files}
    digest = hashlib.sha256(repr(checkpoint.config).encode())
    for name in checkpoint.config.tensor_shapes():
        array = checkpoint.tensors[name].read()
        digest.update(f"{array.dtype} {np.isfortran(array)}".encode())
        digest.update(np.ascontiguousarray(array.T if np.isfortran(array) else array).view(np.uint8).data)
    with atomic(note, keep=False) as temporary:
        temporary.write_text(json.dumps([digest.hexdigest(), sources]))
    return digest.hexdigest()


def _key_in(note: Path) -> str | None:
    """A note's hash, if the files that it was made from are still there and unchanged."""
    with suppress(OSError, ValueError, TypeError):
        key, sources = json.loads(note.read_bytes())
        if all(_version_of(Path(name)) == then for name, then in dict(sources).items()):
            return bytes.fromhex(key).hex()
    return None


def _version_of(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _drop_orphans() -> None:
    """Delete what was packed from models that have since been deleted or replaced."""
    files = _files()  # before the notes are read: a packed file's note is always older
    keys = {note: _key_in(note) for note in _folder().glob("*.source")}
    for path in files:
        if not (keys.get(path) or path.name.partition("-")[0] in keys.values()):
            with suppress(OSError):  # Windows keeps a file that is in use
                path.unlink()


def _files() -> list[Path]:
    return list(_folder().glob("[!.]*"))  # hidden ones are being written


def _map(path: Path, size: int) -> np.ndarray:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_mtime != SEAL:
            raise ValueError(f"{path} was changed after it was written")
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)  # ValueError if the file is too short
    with suppress(OSError):
        os.utime(path, (time.time(), SEAL))
    ask_for_huge_pages(mapping, 0, size)
    return np.frombuffer(mapping, np.uint8)


def _make_room(size: int) -> None:
    for path in sorted(_files(), key=lambda path: -path.stat().st_atime):
        size += path.stat().st_size
        if size > LIMIT:
            path.unlink(missing_ok=True)
