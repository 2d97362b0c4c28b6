"""Compiling kernels once for each machine, and keeping them."""

import hashlib
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

from glassgpt.cpu.target import FEATURES
from glassgpt.files import cache_folder
from glassgpt.progress import progress

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without reference counts, which threads would fight over.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock, or Numba's, from a thread that it lacks
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def routine(function: F) -> F:
    """Mark a function that kernels call."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


@cache
def version(*modules: str) -> str:
    """A hash of the target and of this package's modules, or some of them, to file their products under."""
    paths = [path for path in sorted(Path(__file__).parent.glob("*.py")) if path.stem in modules or not modules]
    sources = [path.read_bytes() for path in paths]
    return hashlib.sha256(b"".join([*sources, numba.__version__.encode(), FEATURES.encode()])).hexdigest()[:16]


class Kernel:
    """A function that Python calls, always with the same types. It runs without the interpreter's lock."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: Callable[..., None] | None = None

    def compiled_for(self, arguments: tuple[Any, ...]) -> Callable[..., None]:
        """The machine code, which does not check its arguments' types again."""
        if self._compiled is None:
            with _compiling:
                self._compiled = self._compiled or self._compile(tuple(map(numba.typeof, arguments)))
        return self._compiled

    def _compile(self, signature: tuple[Any, ...]) -> Callable[..., None]:
        # Numba itself notices edits to the kernel's own file only, and would serve stale routines.
        folder = cache_folder() / "kernels" / version() / self._function.__name__
        with progress("Compiling for this CPU (first run only)", show=not os.path.exists(folder)):  # noqa: PTH110
            for _ in range(2):
                with suppress(Exception):  # a damaged or unwritable cache can raise almost anything
                    return self._build(signature, folder)
                shutil.rmtree(folder, ignore_errors=True)
            return self._build(signature, None)

    def _build(self, signature: tuple[Any, ...], folder: Path | None) -> Callable[..., None]:
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(self._function)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
            try:
                dispatcher.enable_caching()
            finally:
                numba.config.CACHE_DIR = theirs
            # `compile` would find this too, but only after importing the whole compiler and SciPy: 0.3 s and 40 MB.
            if kept := dispatcher._cache._load_overload(signature, dispatcher.targetctx):
                return kept.entry_point
        return dispatcher.compile(signature)
