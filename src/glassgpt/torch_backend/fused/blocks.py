"""The transformer blocks, step for step as in nn/, for one new token of each sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from glassgpt.config import ModelConfig, Projection
from glassgpt.nn import GPTModel
from glassgpt.torch_backend.cache import Cache
from glassgpt.torch_backend.fused.attention import attend
from glassgpt.torch_backend.fused.linear import Matrix, Norm, linear


class FusedBlocks:
    """It shares the model's weights, and moves those of each matrix's parts together."""

    def __init__(self, model: GPTModel, cache: Cache) -> None:
        self.config, self.cache = model.cfg, cache
        self.blocks = [(block.attn, _pieces(block, model.cfg)) for block in model.trf_blocks]

    def __call__(self, x: Tensor, places: Tensor) -> Tensor:
        """Add every block's results to x [lanes, D], which is float32."""
        config = self.config
        for (attention, w), stored in zip(self.blocks, self.cache.layers, strict=True):
            mixed = attend(linear(x, w["qkv"], w["norm1"]), places, stored, config, attention)
            if not config.parallel_residual:
                linear(mixed, w["out_proj"], add_to=x)
            neurons = linear(x, w["widen"], w["norm2"], config.activation)
            if config.parallel_residual:
                linear(mixed, w["out_proj"], add_to=x)
            linear(neurons, w["narrow"], add_to=x)
        return x


def _pieces(block: Any, config: ModelConfig) -> dict[str, Any]:
    pieces: dict[str, Any] = {}
    for role in ("norm1", "norm2"):
        norm = block.get_submodule(role)
        pieces[role] = Norm(norm.scale, getattr(norm, "shift", None), config.norm_eps, config.norm == "layer")
    for role, projection in config.matrices.items():
        pieces[role] = _matrix(block, projection, config.gated and role == "widen")
    return pieces


def _matrix(block: nn.Module, projection: Projection, gated: bool) -> Matrix:
    def join(kind: str) -> Tensor:
        parts: list[Tensor] = [block.get_parameter(f"{name}.{kind}") for name in projection.parts]
        joined = torch.stack(parts, 1).flatten(0, 1) if gated else torch.cat(parts)
        views = (joined[0::2], joined[1::2]) if gated else joined.split(list(projection.parts.values()))
        for part, view in zip(parts, views, strict=True):
            part.data = view
        return joined

    return Matrix(join("weight"), join("bias") if projection.bias else None, gated)
