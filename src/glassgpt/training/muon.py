"""Muon (Jordan et al., 2024): momentum, made orthogonal so that a matrix learns in all directions at one speed.

torch.optim.Muon works one matrix at a time and always in bfloat16. Here matrices of one shape go together, and a
CPU without bfloat16 instructions keeps to float32.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

# Each row is the polynomial ax + bx³ + cx⁵ that comes closest to 1 on the range that the row before leaves.
# The first range is 0.003 to 1.
POLYNOMIALS = (
    (8.3837, -24.7659, 18.3571),
    (4.0059, -2.9253, 0.5424),
    (3.4840, -2.5614, 0.5024),
    (2.4906, -1.8070, 0.4211),
    (1.9124, -1.2801, 0.3691),
)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in [N, rows, columns] near to 1, keeping its singular vectors."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices  # so that x xᵀ is the smaller product
    x = x / (1.02 * x.norm(dim=(1, 2), keepdim=True) + 1e-20)  # all singular values below 1, despite rounding
    for a, b, c in POLYNOMIALS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[nn.Parameter], lr: float, momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        by_shape: dict[torch.Size, list[nn.Parameter]] = {}
        for matrix in matrices:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, rate, keep = group["params"], group["lr"], group["momentum"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]  # the first matrix holds the momentum of its whole group
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - keep)
            updates = orthogonalise(gradients.lerp_(momentum, keep).to(self.dtype))  # Nesterov's look ahead
            outputs, inputs = matrices[0].shape
            step = rate * max(1, outputs / inputs) ** 0.5  # a widening matrix changes each output as much
            torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
            torch._foreach_add_(matrices, gradients.copy_(updates).unbind(), alpha=-step)
