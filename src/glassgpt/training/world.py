"""The device, and the other processes of a run started by torchrun."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from llvmlite import binding as llvm
from torch import distributed

from glassgpt.errors import GlassGPTError
from glassgpt.threads import default_threads
from glassgpt.torch_backend.runtime import find_device

T = TypeVar("T")

# Dense bfloat16 FLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    @contextmanager
    def join(cls, name: str | None, threads: int | None) -> Iterator["World"]:
        """Set PyTorch up for a run, and afterwards put back the caller's thread count and random state."""
        if name in (None, "auto"):
            name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda" and "LOCAL_RANK" in os.environ:
            name = f"cuda:{os.environ['LOCAL_RANK']}"
        device = find_device(str(name).removeprefix("torch-"))
        if device.type not in ("cpu", "cuda"):
            raise GlassGPTError(f"training runs on `device` cpu or cuda, not {name}")
        on_gpu = device.type == "cuda"
        with ExitStack() as undo:
            undo.enter_context(torch.random.fork_rng(devices=[device] if on_gpu else []))
            undo.enter_context(torch.enable_grad())
            threads = threads or min(torch.get_num_threads(), default_threads())  # PyTorch ignores a container's quota
            if threads != torch.get_num_threads():
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads)
            if on_gpu:
                undo.enter_context(torch.cuda.device(device))
            if not distributed.is_torchelastic_launched():
                yield cls(device)
                return
            # The others wait while the first process tokenises, which can take hours.
            nccl = on_gpu and distributed.is_nccl_available()  # Windows has none
            distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=timedelta(days=1))
            undo.callback(distributed.destroy_process_group)
            yield cls(device, distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def has_bfloat16(self) -> bool:
        """Whether the hardware multiplies in bfloat16. Emulating it is slower than float32."""
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return bool(llvm.get_host_cpu_features().get("avx512bf16"))

    @property
    def peak_flops(self) -> float | None:
        """Of all the processes' GPUs together, if it is known."""
        card = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        return next((peak * self.size for name, peak in PEAK_FLOPS.items() if name in card), None)

    @property
    def lacking_to_compile(self) -> str | None:
        """What torch.compile would need on this device and not find."""
        if self.device.type == "cpu":
            usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
            return None if shutil.which(os.environ.get("CXX", usual)) else "a C++ compiler"
        if find_spec("triton") is None or torch.cuda.get_device_capability(self.device) < (7, 0):
            return "Triton, and a GPU that it supports"
        return None if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))) else "a C compiler"

    def seed(self, seed: int) -> None:
        """Cheap enough to call at every step, which torch.manual_seed is not."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process only. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (GlassGPTError, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """For each value, what every process has for it. This goes through the CPUs, so no GPU has to wait."""
        if self.size == 1:
            return [[value] for value in values]
        table = torch.zeros(len(values), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(table)
        return table.tolist()
