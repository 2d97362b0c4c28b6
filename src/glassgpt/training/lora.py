"""LoRA (Hu et al., 2021): freeze the model, and learn a low-rank change to each matrix in its blocks."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Adapter(nn.Module):
    """Adds x downᵀ upᵀ to a linear layer's output. As a hook, it leaves the model's names and shapes alone."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))  # so the change starts at nothing

    def add(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(inputs[0], self.down), self.up)


class Adapters(nn.ModuleList):
    """One adapter for each of some named layers; with no rank, none."""

    def __init__(self, layers: Mapping[str, nn.Linear], rank: int | None) -> None:
        self.layers = dict(layers) if rank else {}
        self.by_layer = {name: Adapter(layer, rank or 0) for name, layer in self.layers.items()}
        super().__init__(self.by_layer.values())
        self.hooks = ExitStack()

    def attach(self) -> None:
        for name, adapter in self.by_layer.items():
            self.hooks.enter_context(self.layers[name].register_forward_hook(adapter.add))

    def detach(self) -> None:
        self.hooks.close()

    @contextmanager
    def detached(self) -> Iterator[None]:
        self.detach()
        try:
            yield
        finally:
            self.attach()

    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """One of the model's tensors, with its change if it has one."""
        adapter = self.by_layer.get(name.removesuffix(".weight"))
        return torch.addmm(tensor.data, adapter.up.data, adapter.down.data) if adapter else tensor
