"""The head and the cross-entropy in one step, a few rows at a time, so that all logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CPU_CHUNK = 2**25  # how many logits exist at a time
GPU_CHUNK_SHARE = 1 / 64  # the same for each byte of a GPU's memory: every chunk adds a pass over the head's gradient
VOCABULARY_MULTIPLE = 64  # matrix units are much slower on a width such as 50,257

Criterion = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # `cross_entropy`, compiled or not


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of logits [N, V] and targets [N, 1], and its gradient, which is just p - onehot(target)."""
    p = logits.softmax(-1)
    p_target = p.gather(1, targets)
    return -p_target.float().clamp(min=1e-37).log().sum(), p.scatter_(1, targets, p_target - 1)


def head_loss(
    features: Tensor, head: nn.Linear, targets: Tensor, dtype: torch.dtype, criterion: Criterion = cross_entropy
) -> Tensor:
    """The sum of -log p(target) over features [N, D] and targets [N], with the products done in `dtype`."""
    return _HeadLoss.apply(features, head.weight, head.bias, targets, dtype, criterion, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    """Each chunk's gradients are made with its loss, so that its logits need not be kept."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        criterion: Criterion,
        learn: bool,
    ) -> Tensor:
        size = len(weight)
        matrix, offsets = _padded_head(weight, bias, dtype)
        d_features, d_weight, d_bias = (
            torch.zeros_like(tensor) if tensor is not None and learn and wanted else None
            for tensor, wanted in zip((features, weight, bias), ctx.needs_input_grad, strict=False)
        )
        total = torch.zeros((), device=features.device)
        rows = max(1, _logits_at_once(features.device) // len(matrix))
        for start in range(0, len(features), rows):
            x, target = features[start : start + rows].to(dtype), targets[start : start + rows, None]
            loss, d_logits = criterion(torch.addmm(offsets, x, matrix.T), target)  # [rows, V]
            total += loss
            if d_features is not None:
                d_features[start : start + rows] = d_logits @ matrix
            if d_weight is not None and matrix is weight:
                d_weight.addmm_(d_logits.T, x)
            elif d_weight is not None:
                d_weight += (d_logits.T @ x)[:size]
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)[:size]
        ctx.gradients = d_features, d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, *d_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (None if gradient is None else gradient.mul_(*d_total) for gradient in gradients)
        return *scaled, None, None, None, None


def _logits_at_once(device: torch.device) -> int:
    if device.type == "cpu":
        return CPU_CHUNK
    return int(GPU_CHUNK_SHARE * torch.cuda.get_device_properties(device).total_memory)


def _padded_head(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A working copy of the head, with extra rows that hold no probability. The model itself is never padded."""
    size, padding = len(weight), -len(weight) % VOCABULARY_MULTIPLE
    offsets = weight.new_zeros(size) if bias is None else bias
    if dtype == weight.dtype and weight.is_cpu:  # which has no use for either change
        return weight, offsets
    matrix = weight.new_empty(size + padding, weight.shape[1], dtype=dtype)
    # Taking the mean row from every row changes no probability. It brings GPT-2's logits from about -100, where
    # bfloat16 counts in halves, to about 0.
    mean = weight.mean(0)
    for block, copy in zip(weight.split(4096), matrix[:size].split(4096), strict=True):  # no float32 copy of it all
        copy.copy_(block - mean)
    matrix[size:] = 0
    return matrix, F.pad(offsets, (0, padding), value=-torch.inf).to(dtype)
