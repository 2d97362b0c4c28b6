"""LoRA (Hu et al., 2021): freeze the model, and learn a low-rank change to each matrix in its blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassgpt.nn import GPTModel


class Adapter(nn.Module):
    """Adds x downᵀ upᵀ to a linear layer's output. As a hook, it leaves the model's names and shapes alone."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))  # so the change starts at nothing
        layer.register_forward_hook(self.add)

    def add(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(inputs[0], self.down), self.up)


class Adapters(nn.ModuleList):
    """One adapter for each matrix in the blocks; with no rank, none, and the model is not frozen."""

    def __init__(self, model: GPTModel, rank: int | None) -> None:
        self.layers = [layer for layer in model.trf_blocks.modules() if rank and isinstance(layer, nn.Linear)]
        super().__init__(Adapter(layer, rank or 0) for layer in self.layers)
        model.requires_grad_(not rank)

    @contextmanager
    def merged(self) -> Iterator[None]:
        """While the block runs the model's own weights include the changes, ready to be copied."""
        frozen = [layer.weight.data for layer in self.layers]  # kept, as subtracting again would round
        try:
            for layer, adapter in zip(self.layers, self, strict=True):
                assert isinstance(adapter, Adapter)
                layer.weight.data = torch.addmm(layer.weight.data, adapter.up.data, adapter.down.data)
            yield
        finally:
            for layer, weight in zip(self.layers, frozen, strict=True):
                layer.weight.data = weight
