"""Keeping packed weights in the user's cache, so that a model opens by mapping one file."""

import hashlib
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from glassgpt.checkpoint import Checkpoint
from glassgpt.cpu.compiling import version
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.weights import Weights
from glassgpt.files import atomic, cache_folder

PACKERS = "head", "linear", "preparing", "quantising", "target", "weights"  # the modules that decide what a file holds
SMALLEST = 8 * 2**20  # smaller weights are packed in a moment
LIMIT = 12 * 2**30  # for all models together; the least recently used go first
SEAL = 10**9  # the modification time that finished files are given, so that any later write shows


def is_kept(checkpoint: Checkpoint) -> bool:
    return checkpoint.stamp is not None and Weights(checkpoint.config, 32).size >= SMALLEST


def open_weights(checkpoint: Checkpoint, bits: int, pack: Callable[[Weights], None]) -> Weights:
    """Map the packed weights if they are kept; otherwise `pack` them, and keep them if possible."""
    config, path = checkpoint.config, None
    size = Weights(config, bits).size
    if is_kept(checkpoint):
        with suppress(OSError, ValueError):
            path = _folder() / f"{_content_key(checkpoint)}-{version(*PACKERS)}.{bits}"
            return Weights(config, bits, _map(path, size))
    buffer = allocate(size, np.uint8)
    pack(Weights(config, bits, buffer))
    if path is not None:
        with suppress(OSError, ValueError):  # a full disk or a read-only home only costs time
            _make_room(size)
            _write(path, buffer.data)
            buffer = _map(path, size)
    buffer.flags.writeable = False  # as a mapped one is, so that the kernels see one type
    return Weights(config, bits, buffer)


def _folder() -> Path:
    folder = cache_folder() / "weights"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _content_key(checkpoint: Checkpoint) -> str:
    """A hash of the config and weights, remembered under the files' stamp because it takes a pass over them all."""
    note = _folder() / f"{hashlib.sha256(f'{checkpoint.stamp} {checkpoint.config}'.encode()).hexdigest()[:32]}.key"
    with suppress(OSError, ValueError):
        return _map(note, 32).tobytes().hex()
    digest = hashlib.sha256(repr(checkpoint.config).encode())
    for name in checkpoint.config.tensor_shapes():
        array = checkpoint.array(name)
        digest.update(b"F" if np.isfortran(array) else b"C")
        digest.update(np.ascontiguousarray(array.T if np.isfortran(array) else array).data)
    with suppress(OSError):
        _write(note, digest.digest())
    return digest.hexdigest()


def _write(path: Path, data: bytes | memoryview) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)
        os.utime(temporary, (time.time(), SEAL))


def _map(path: Path, size: int) -> np.ndarray:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_mtime != SEAL:
            raise ValueError(f"{path} was changed after it was written")
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)  # ValueError if the file is too short
    with suppress(OSError):
        os.utime(path, (time.time(), SEAL))
    with suppress(AttributeError, OSError):  # Linux only
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _make_room(size: int) -> None:
    for path in sorted(_folder().iterdir(), key=lambda path: -path.stat().st_atime):
        size += path.stat().st_size
        if size > LIMIT:
            path.unlink(missing_ok=True)
