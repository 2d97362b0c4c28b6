"""Letting a kernel start before the last has ended (programmatic dependent launch), on GPUs that can.

It fetches its weights meanwhile. Before its `wait`, it must write nothing, and read nothing that the step writes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def overlapping(tensor: Tensor) -> dict[str, Any]:
    """The launch options for a kernel that takes EARLY."""
    early = tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) >= (9, 0)
    return {"EARLY": early, "launch_pdl": early}


@triton.jit
def wait(EARLY: tl.constexpr) -> None:
    """Wait for the last kernel's results, and let the next kernel start."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
