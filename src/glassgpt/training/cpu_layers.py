"""Stand-ins for PyTorch operations that are slow to train with on a CPU. They compute the same functions."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from glassgpt.nn.modern import share_heads

SHORT_CONTEXT = 256  # beyond it, the fused kernel gains more by never storing the weights than it loses
LINEAR = torch.tensor(2 * math.sqrt(2 / math.pi))
CUBIC = 0.044715 * LINEAR.item()


class Dropout(nn.Dropout):
    """PyTorch draws a random number for each element, on one thread. Here one draw serves four elements."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        noise = draws.view(torch.int16)[: input.numel()].view(input.shape)
        return input * (noise >= round(self.p * 2**16) - 2**15).to(input.dtype) / (1 - self.p)


class SigmoidGELU(nn.Module):
    """GPT-2's GELU as x × sigmoid(2u), which equals x × (1 + tanh(u)) / 2. PyTorch's tanh is several times slower."""

    def forward(self, x: Tensor) -> Tensor:
        return _SigmoidGELU.apply(x) if x.dtype == torch.float32 else nn.functional.gelu(x, approximate="tanh")


class _SigmoidGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(LINEAR, x, x, value=CUBIC).mul_(x).sigmoid_()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx: Any, *d_output: Tensor) -> Tensor:
        x, gate = ctx.saved_tensors
        slope = torch.addcmul(LINEAR, x, x, value=3 * CUBIC).mul_(x)
        slope.addcmul_(slope, gate, value=-1)  # × (1 - gate)
        return torch.addcmul(gate, gate, slope, out=slope).mul_(*d_output)


def attend(attention: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention as two plain products: the fused kernel's backward pass is several times slower in bfloat16."""
    length = queries.shape[-2]
    if length > SHORT_CONTEXT and not (attention.training and attention.dropout.p):
        return attention.attend(queries, keys, values)
    keys, values = (share_heads(shared, queries).flatten(0, 1) for shared in (keys, values))
    later = torch.full((length, length), -torch.inf, dtype=queries.dtype).triu_(1)
    scores = torch.baddbmm(later, queries.flatten(0, 1), keys.mT, alpha=attention.scale)  # [BH, T, T]
    return (attention.dropout(scores.softmax(-1)) @ values).view(queries.shape)


@contextmanager
def stand_ins(model: nn.Module) -> Iterator[None]:
    """Swap a model's dropout and GELU layers while the block runs."""
    with ExitStack() as undo:
        for module in list(model.modules()):
            for name, child in list(module.named_children()):
                if isinstance(child, nn.Dropout):
                    setattr(module, name, Dropout(child.p).train(child.training))
                elif isinstance(child, nn.GELU) and child.approximate == "tanh":
                    setattr(module, name, SigmoidGELU())
                undo.callback(setattr, module, name, child)
        yield
