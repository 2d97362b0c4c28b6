"""The device, and the PyTorch settings under which the back end runs."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeVar

import torch

from glassgpt.errors import GlassGPTError

T = TypeVar("T")

_lock = threading.RLock()  # matrix precision is a setting of the whole process


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the thread that held the lock does not exist in a forked child
    os.register_at_fork(after_in_child=_renew_lock)


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise GlassGPTError(f"unknown device {name!r}; try cpu, cuda, cuda:1 or mps") from None
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}.get(device.type, 0)
    if not 0 <= (device.index or 0) < count:
        raise GlassGPTError(f"there is no device {name}: PyTorch sees {count} of that kind; use device cpu")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())  # "current" differs from thread to thread
    return device


def runs_fused(device: torch.device) -> bool:
    """Whether the kernels in fused/ are for this device: NVIDIA's from Ampere on, where Triton is installed."""
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") is not None


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    threads: int | None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make float32 mean float32, whatever the caller has switched on, and put the caller's settings back.

        As a context manager this would keep the lock if Ctrl-C landed between its `yield` and the caller's block.
        """
        with _lock, ExitStack() as undo:
            if torch.is_inference_mode_enabled():  # a cache made in that mode could not be written outside it
                undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.no_grad())
            if torch.is_autocast_enabled(self.device.type):
                undo.enter_context(torch.autocast(self.device.type, enabled=False))
            for matmul in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                if matmul.fp32_precision in ("tf32", "bf16"):
                    undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                    matmul.fp32_precision = "ieee"
            if self.threads and self.threads != torch.get_num_threads():
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            if self.device.type == "cuda":
                undo.enter_context(torch.cuda.device(self.device))
            try:
                return function(*arguments)
            except torch.OutOfMemoryError:
                raise GlassGPTError(f"{self.device} is out of memory; free some there, or lower `context`") from None

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work that the device has been given so far, and for none given later."""
        if self.device.type != "cuda":
            return lambda: None
        event = torch.cuda.Event()
        event.record()
        return event.synchronize
