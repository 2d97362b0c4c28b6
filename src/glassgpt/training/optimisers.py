"""AdamW, and Muon (Jordan et al., 2024), which makes momentum orthogonal so that a matrix learns in all directions.

Neither is a torch.optim.Optimizer, because making one imports PyTorch's compiler, which takes 1.5 s. torch.optim.Muon
also works one matrix at a time and always in bfloat16, which is slow on most CPUs.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from glassgpt.errors import GlassGPTError

# Each row is the polynomial ax + bx³ + cx⁵ that comes closest to 1 on the range that the row before leaves.
# The first range is 0.003 to 1.
POLYNOMIALS = (
    (8.3837, -24.7659, 18.3571),
    (4.0059, -2.9253, 0.5424),
    (3.4840, -2.5614, 0.5024),
    (2.4906, -1.8070, 0.4211),
    (1.9124, -1.2801, 0.3691),
)


class Optimiser(ABC):
    def __init__(self, parameters: Mapping[str, nn.Parameter], rate: float, momentum: float, decay: float) -> None:
        self.parameters, self.rate, self.momentum, self.decay = parameters, rate, momentum, decay
        self.state: dict[str, dict[str, Tensor]] = {}  # by parameter. Whatever is put here is saved with the run

    @abstractmethod
    def step(self, rate_share: Tensor) -> None: ...

    def state_dict(self) -> dict[str, Tensor]:
        return {f"{name}/{key}": tensor for name, state in self.state.items() for key, tensor in state.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise GlassGPTError(f"the run's optimiser has no {name} of that shape; resume with the run's own model")
            tensor.copy_(tensors[name])


class AdamW(Optimiser):
    def __init__(self, parameters: Mapping[str, nn.Parameter], rate: float, momentum: float, decay: float) -> None:
        super().__init__(parameters, rate, momentum, decay)
        self.state = {
            name: {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p), "step": p.new_zeros(())}
            for name, p in parameters.items()
        }

    @torch.no_grad()
    def step(self, rate_share: Tensor) -> None:
        rows = [(p, p.grad, *self.state[name].values()) for name, p in self.parameters.items() if p.grad is not None]
        if not rows:
            return
        weights, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
        rates = {"lr": self.rate * rate_share, "beta1": self.momentum, "beta2": 0.95, "weight_decay": self.decay}
        options: dict[str, Any] = {"fused": True, "eps": 1e-8, "amsgrad": False, "maximize": False, **rates}
        adamw(weights, gradients, means, squares, [], steps, **options)


class Muon(Optimiser):
    def __init__(
        self, matrices: Mapping[str, nn.Parameter], rate: float, momentum: float, decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, rate, momentum, decay)
        self.dtype = dtype
        self.groups: dict[str, list[Tensor]] = {}  # matrices of one shape go together, under the first one's name
        first: dict[torch.Size, str] = {}
        for name, matrix in matrices.items():
            self.groups.setdefault(first.setdefault(matrix.shape, name), []).append(matrix)
        for name, group in self.groups.items():
            self.state[name] = {"momentum": group[0].new_zeros(len(group), *group[0].shape)}

    @torch.no_grad()
    def step(self, rate_share: Tensor) -> None:
        rate = self.rate * rate_share
        kept = 1 - rate * self.decay
        for name, matrices in self.groups.items():
            gradients = torch.stack([torch.zeros_like(m) if m.grad is None else m.grad for m in matrices])
            momentum = self.state[name]["momentum"].lerp_(gradients, 1 - self.momentum)
            updates = orthogonalise(gradients.lerp_(momentum, self.momentum).to(self.dtype))  # Nesterov's look ahead
            outputs, inputs = matrices[0].shape
            step = rate * max(1, outputs / inputs) ** 0.5  # a widening matrix changes each output as much
            for matrix, update in zip(matrices, updates, strict=True):
                if matrix.grad is not None:
                    matrix.mul_(kept).addcmul_(update, step, value=-1)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in [N, rows, columns] near to 1, keeping its singular vectors."""
    tall = matrices.shape[1] > matrices.shape[2]

    def gram_of(x: Tensor) -> Tensor:
        return x.mT @ x if tall else x @ x.mT  # the smaller of the two

    # All singular values start below 1, despite rounding.
    x = matrices / (1.02 * matrices.norm(dim=(1, 2), keepdim=True) + 1e-20)
    if x.dtype == torch.float32 and max(x.shape[1:]) >= 2 * min(x.shape[1:]):
        product = _product_of_steps(gram_of(x))
        return x @ product.mT if tall else product @ x
    for a, b, c in POLYNOMIALS:
        gram = gram_of(x)
        terms = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, terms, beta=a) if tall else torch.baddbmm(x, terms, x, beta=a)
    return x


def _product_of_steps(gram: Tensor) -> Tensor:
    """Each step multiplies x by a polynomial in x xᵀ, so all of them can be worked out on that small square alone.

    That squares the range of the singular values, for which bfloat16 is too coarse.
    """
    product = None
    for number, (a, b, c) in enumerate(POLYNOMIALS, 1):
        step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        step.diagonal(dim1=1, dim2=2).add_(a)
        product = step if product is None else step @ product
        if number < len(POLYNOMIALS):
            gram = step @ gram @ step
    assert product is not None
    return product
