"""What has changed since GPT-2: the parts that Llama, Qwen and Pythia put in place of those in model.py.

Shapes: B sequences, T tokens, D embedding width, H heads and G key-value heads of width d, F feed-forward width.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassgpt.config import ModelConfig
from glassgpt.rotary import rotary_frequencies

Config = ModelConfig | Mapping[str, Any]
# Takes an attention module, its queries [B, H, T, d], and its keys and values [B, G, T, d], and returns the mixed
# values [B, H, T, d]. A back end passes its own to keep a cache, and training to keep packed examples apart.
Attend = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


class RMSNorm(nn.Module):
    """LayerNorm without the mean and the shift: gives each vector a root mean square of 1, then a learned scale."""

    def __init__(self, cfg: Config, width: int | None = None) -> None:
        super().__init__()
        cfg = ModelConfig.of(cfg)
        self.eps = cfg.norm_eps
        self.scale = nn.Parameter(torch.ones(width or cfg.emb_dim))

    def step_by_step(self, x: Tensor) -> Tensor:
        mean_square = x.square().mean(-1, keepdim=True)
        return x / torch.sqrt(mean_square + self.eps) * self.scale

    def forward(self, x: Tensor) -> Tensor:
        """`step_by_step`, as one fused call."""
        return F.rms_norm(x, self.scale.shape, self.scale.to(x.dtype), self.eps)


class Rotary(nn.Module):
    """Rotary positions (RoPE): turns pairs of a head's channels like the hands of clocks that run at many speeds.

    The product of a turned query and a turned key depends on how far apart they are, and not on where they are.
    """

    frequency_bits: Tensor

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        frequencies = torch.from_numpy(rotary_frequencies(ModelConfig.of(cfg)))  # radians a token, for each pair
        # Held as integers so that `model.bfloat16()` cannot round them: the error grows with every position.
        self.register_buffer("frequency_bits", frequencies.view(torch.int32), persistent=False)

    def forward(self, queries: Tensor, keys: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if positions is None:
            positions = torch.arange(queries.shape[-2], device=queries.device)
        frequencies = self.frequency_bits.view(torch.float32).to(positions.device)
        angles = positions[..., None, :, None] * frequencies  # [B, 1, T, pairs]
        cos, sin, pairs = angles.cos(), angles.sin(), len(frequencies)

        def turn(x: Tensor) -> Tensor:
            first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

        return turn(queries), turn(keys)


class GroupedQueryAttention(nn.Module):
    """Attention in which each group of H / G heads shares one head of keys and values, which shrinks the cache.

    Before they meet, queries and keys may be normalised (QK-norm), which bounds the scores, and then rotated.
    """

    def __init__(self, cfg: Config, layer: int = 0) -> None:
        super().__init__()
        cfg = ModelConfig.of(cfg)
        self.layer = layer
        self.head_dim = cfg.head_dim
        self.scale = cfg.attention_scale(layer)
        self.W_query = nn.Linear(cfg.emb_dim, cfg.attention_dim, bias=cfg.qkv_bias)
        self.W_key = nn.Linear(cfg.emb_dim, cfg.kv_dim, bias=cfg.qkv_bias)
        self.W_value = nn.Linear(cfg.emb_dim, cfg.kv_dim, bias=cfg.qkv_bias)
        self.out_proj = nn.Linear(cfg.attention_dim, cfg.emb_dim, bias=cfg.out_bias)
        self.q_norm = RMSNorm(cfg, cfg.head_dim) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(cfg, cfg.head_dim) if cfg.qk_norm else nn.Identity()
        self.rotary = Rotary(cfg) if cfg.positions == "rotary" else None
        self.dropout = nn.Dropout(cfg.drop_rate)

    @staticmethod
    def is_needed(cfg: ModelConfig) -> bool:
        return cfg.n_kv_heads != cfg.n_heads or cfg.qk_norm or cfg.positions == "rotary"

    def forward(self, x: Tensor, positions: Tensor | None = None, attend: Attend | None = None) -> Tensor:
        queries = self.q_norm(self.split_heads(self.W_query(x)))  # [B, H, T, d]
        keys = self.k_norm(self.split_heads(self.W_key(x)))  # [B, G, T, d]
        values = self.split_heads(self.W_value(x))  # [B, G, T, d]
        if self.rotary is not None:
            queries, keys = self.rotary(queries, keys, positions)
        mixed = attend(self, queries, keys, values) if attend else self.attend(queries, keys, values)
        return self.out_proj(mixed.transpose(-3, -2).flatten(-2))  # [B, T, D]

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim)).transpose(-3, -2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        drop_rate = self.dropout.p if self.dropout.training else 0.0
        keys, values = share_heads(keys, queries), share_heads(values, queries)
        return F.scaled_dot_product_attention(queries, keys, values, None, drop_rate, is_causal=True, scale=self.scale)


def share_heads(shared: Tensor, queries: Tensor) -> Tensor:
    """Repeat each head of keys or values for the queries of its group: [B, G, T, d] to [B, H, T, d]."""
    group = queries.shape[-3] // shared.shape[-3]
    return shared if group == 1 else shared.repeat_interleave(group, dim=-3)


class GatedFeedForward(nn.Module):
    """Widens twice, and lets one result decide how much of the other passes. With SiLU, this is SwiGLU."""

    def __init__(self, cfg: Config, activation: nn.Module) -> None:
        super().__init__()
        cfg = ModelConfig.of(cfg)
        self.gate = nn.Linear(cfg.emb_dim, cfg.hidden_dim, bias=cfg.ff_bias)
        self.up = nn.Linear(cfg.emb_dim, cfg.hidden_dim, bias=cfg.ff_bias)
        self.activation = activation
        self.down = nn.Linear(cfg.hidden_dim, cfg.emb_dim, bias=cfg.ff_bias)

    def forward(self, x: Tensor) -> Tensor:
        neurons = self.activation(self.gate(x)) * self.up(x)  # [B, T, F]
        return self.down(neurons)  # [B, T, D]


def parallel_residual(block: Any, x: Tensor, *where: Any) -> Tensor:
    """A block whose feed-forward layer reads the block's input, and so need not wait for attention."""
    attended = block.drop_shortcut(block.attn(block.norm1(x), *where))
    return x + attended + block.drop_shortcut(block.ff(block.norm2(x)))
