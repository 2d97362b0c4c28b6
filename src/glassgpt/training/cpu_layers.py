"""Stand-ins for two PyTorch operations that are slow to train with on a CPU. They compute the same functions."""

from functools import partial

import torch
from torch import Tensor, nn

from glassgpt.nn import GPTModel, MultiHeadAttention

SHORT_CONTEXT = 256  # beyond it, the fused kernel gains more by never storing the weights than it loses


class Dropout(nn.Dropout):
    """PyTorch draws a random number for each element, on one thread. Here one draw serves four elements."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        noise = draws.view(torch.int16)[: input.numel()].view(input.shape)
        return input * (noise >= round(self.p * 2**16) - 2**15).to(input.dtype) / (1 - self.p)


def attend(attention: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention as two plain products: the fused kernel's backward pass is several times slower in bfloat16."""
    length = queries.shape[-2]
    if length > SHORT_CONTEXT and not (attention.training and attention.dropout.p):
        return MultiHeadAttention.attend(attention, queries, keys, values)
    later = torch.full((length, length), -torch.inf, dtype=queries.dtype).triu_(1)
    scores = torch.baddbmm(later, queries.flatten(0, 1), keys.flatten(0, 1).mT, alpha=attention.scale)  # [BH, T, T]
    return (attention.dropout(scores.softmax(-1)) @ values.flatten(0, 1)).view(queries.shape)


def use_cpu_layers(model: GPTModel) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Dropout):
                setattr(module, name, Dropout(child.p).train(child.training))
        if isinstance(module, MultiHeadAttention):
            module.attend = partial(attend, module)  # type: ignore[method-assign]
