"""The device, and the PyTorch settings under which the back end runs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from glassgpt.errors import GlassGPTError

_lock = threading.RLock()  # matrix precision is a setting of the whole process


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


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    threads: int | None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make float32 mean float32, whatever the caller has switched on, and put the caller's settings back."""
        # Not inference mode: a CUDA graph recorded in it can break the graphs that the caller records outside it.
        with _lock, torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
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
            yield
