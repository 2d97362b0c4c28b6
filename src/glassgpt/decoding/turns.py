"""A lock that threads get in turn, and that Ctrl-C cannot leave held."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Turns:
    """It takes a function, as an interrupt can land between the `with` and the `__exit__` of a class in Python."""

    def __init__(self) -> None:
        self._next = threading.Lock()  # a waiting thread holds this, so one that loops cannot keep overtaking it
        self._lock = threading.RLock()  # not for nesting: only its owner can release this kind

    def take(self, function: Callable[[], T]) -> T:
        try:
            with self._next:
                self._lock.acquire()
            return function()
        finally:
            try:  # noqa: SIM105, as `suppress` would be a call in which an interrupt could land
                self._lock.release()
            except RuntimeError:  # interrupted while it waited
                pass
