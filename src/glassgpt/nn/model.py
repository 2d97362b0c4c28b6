"""GPT-2, from its smallest part to the loop that writes text. A config may swap parts for those of modern.py.

Shapes: B sequences, T tokens, D embedding width, H heads of width d, V vocabulary entries.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glassgpt.nn.modern as modern
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.nn.modern import Attend, Config
from glassgpt.nn.pretrained import Pretrained


class LayerNorm(nn.Module):
    """Gives each token's vector mean 0 and variance 1, then a learned scale and shift."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        cfg = ModelConfig.of(cfg)
        self.eps = cfg.norm_eps
        self.scale = nn.Parameter(torch.ones(cfg.emb_dim))
        self.shift = nn.Parameter(torch.zeros(cfg.emb_dim)) if cfg.norm_bias else None

    def step_by_step(self, x: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).square().mean(-1, keepdim=True)
        scaled = (x - mean) / torch.sqrt(variance + self.eps) * self.scale
        return scaled if self.shift is None else scaled + self.shift

    def forward(self, x: Tensor) -> Tensor:
        """`step_by_step`, as one fused call."""
        return F.layer_norm(x, self.scale.shape, self.scale, self.shift, self.eps)


class GELU(nn.GELU):
    """A smooth ReLU: x times the chance that a normal draw is below x. GPT-2 approximates that chance with tanh."""

    def __init__(self, approximate: str = "tanh") -> None:
        super().__init__(approximate)


def activation(cfg: ModelConfig) -> nn.Module:
    return {"gelu_tanh": GELU(), "gelu_erf": GELU("none"), "relu": nn.ReLU(), "silu": nn.SiLU()}[cfg.activation]


def attend_step_by_step(attention: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention, written out. `model(ids, attend=attend_step_by_step)` runs it in every block."""
    keys, values = modern.share_heads(keys, queries), modern.share_heads(values, queries)  # GPT-2 shares none
    scores = queries @ keys.mT * attention.scale  # [B, H, T, T]: how well each query matches each key
    later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    scores = scores.masked_fill(later, -torch.inf)  # no token may look at a later one
    weights = attention.dropout(scores.softmax(-1))  # each row adds up to 1
    return weights @ values  # [B, H, T, d]


class MultiHeadAttention(nn.Module):
    """Lets each token gather information from itself and the tokens before it."""

    def __init__(self, cfg: Config, layer: int = 0) -> None:
        super().__init__()
        cfg = ModelConfig.of(cfg)
        self.layer = layer
        self.n_heads = cfg.n_heads
        self.scale = cfg.attention_scale(layer)  # 1 / √d keeps the softmax from saturating
        self.W_query = nn.Linear(cfg.emb_dim, cfg.attention_dim, bias=cfg.qkv_bias)
        self.W_key = nn.Linear(cfg.emb_dim, cfg.attention_dim, bias=cfg.qkv_bias)
        self.W_value = nn.Linear(cfg.emb_dim, cfg.attention_dim, bias=cfg.qkv_bias)
        self.out_proj = nn.Linear(cfg.attention_dim, cfg.emb_dim, bias=cfg.out_bias)
        self.dropout = nn.Dropout(cfg.drop_rate)

    def forward(self, x: Tensor, positions: Tensor | None = None, attend: Attend | None = None) -> Tensor:
        """GPT-2 has no use for the positions here, as they were added to the embeddings."""
        queries = self.split_heads(self.W_query(x))  # [B, H, T, d]
        keys = self.split_heads(self.W_key(x))
        values = self.split_heads(self.W_value(x))
        mixed = attend(self, queries, keys, values) if attend else self.attend(queries, keys, values)
        return self.out_proj(mixed.transpose(-3, -2).flatten(-2))  # [B, T, D]

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.n_heads, -1)).transpose(-3, -2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`attend_step_by_step`, as one fused call that never stores the scores."""
        drop_rate = self.dropout.p if self.dropout.training else 0.0
        return F.scaled_dot_product_attention(queries, keys, values, None, drop_rate, is_causal=True, scale=self.scale)


class FeedForward(nn.Module):
    """Works on each token alone: widen, bend, narrow. Also called the MLP."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        cfg = ModelConfig.of(cfg)
        self.layers = nn.Sequential(
            nn.Linear(cfg.emb_dim, cfg.hidden_dim, bias=cfg.ff_bias),  # [B, T, 4D]
            activation(cfg),
            nn.Linear(cfg.hidden_dim, cfg.emb_dim, bias=cfg.ff_bias),  # [B, T, D]
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class TransformerBlock(nn.Module):
    """Attention, then the feed-forward layer. Each reads a normalised copy of x and adds its result to x."""

    def __init__(self, cfg: Config, layer: int = 0) -> None:
        super().__init__()
        cfg = ModelConfig.of(cfg)
        grouped = modern.GroupedQueryAttention.is_needed(cfg)
        self.attn = modern.GroupedQueryAttention(cfg, layer) if grouped else MultiHeadAttention(cfg, layer)
        self.ff = modern.GatedFeedForward(cfg, activation(cfg)) if cfg.gated else FeedForward(cfg)
        self.norm1 = norm(cfg)
        self.norm2 = norm(cfg)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)
        self.parallel = cfg.parallel_residual

    def forward(self, x: Tensor, positions: Tensor | None = None, attend: Attend | None = None) -> Tensor:
        where = if_given(positions, attend)
        if self.parallel:
            return modern.parallel_residual(self, x, *where)
        x = x + self.drop_shortcut(self.attn(self.norm1(x), *where))
        return x + self.drop_shortcut(self.ff(self.norm2(x)))


class Blocks(nn.Sequential):
    """Runs the blocks in turn, and hands each the positions and `attend` if there are any."""

    def forward(self, x: Tensor, *where: Any) -> Tensor:
        for block in self:
            x = block(x, *where)
        return x


class GPTModel(Pretrained):
    """Takes token ids [B, T] and returns, at each position, logits for the next token [B, T, V].

    positions: where each token is in its text, [T] or [B, T]; by default 0, 1, 2 and so on.
    attend: mixes the values in place of each block's own `attend`.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg = ModelConfig.of(cfg)
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.emb_dim)
        self.pos_emb = nn.Embedding(cfg.context_length, cfg.emb_dim) if cfg.positions == "learned" else None
        self.drop = nn.Dropout(cfg.drop_rate)
        self.trf_blocks = Blocks(*(TransformerBlock(cfg, layer) for layer in range(cfg.n_layers)))
        self.final_norm = norm(cfg)
        self.out_head = nn.Linear(cfg.emb_dim, cfg.output_size, bias=cfg.head_bias)
        if cfg.tie_weights:
            self.out_head.weight = self.tok_emb.weight

    def forward(self, ids: Tensor, positions: Tensor | None = None, attend: Attend | None = None) -> Tensor:
        return self.out_head(self.features(ids, *if_given(positions, attend)))  # [B, T, V]

    def features(self, ids: Tensor, positions: Tensor | None = None, attend: Attend | None = None) -> Tensor:
        """Everything but the head."""
        x = self.drop(self.embed(ids, positions))  # [B, T, D]
        x = self.trf_blocks(x, *if_given(positions, attend))
        return self.final_norm(x)

    def embed(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is None:
            length = ids.shape[-1]
            if length > self.cfg.context_length:
                raise GlassGPTError(f"{length} tokens do not fit the context of {self.cfg.context_length}; crop them")
            positions = torch.arange(length, device=ids.device)
        x = self.tok_emb(ids)
        return x if self.pos_emb is None else x + self.pos_emb(positions)


@torch.no_grad()
def generate_text_simple(model: nn.Module, idx: Tensor, max_new_tokens: int, context_size: int) -> Tensor:
    """Append the likeliest next token to ids [B, T], again and again."""
    for _ in range(max_new_tokens):
        logits = model(idx[:, -context_size:])[:, -1]  # [B, V]
        idx = torch.cat([idx, logits.argmax(dim=-1, keepdim=True)], dim=1)
    return idx


def norm(cfg: ModelConfig) -> nn.Module:
    return modern.RMSNorm(cfg) if cfg.norm == "rms" else LayerNorm(cfg)


def if_given(positions: Tensor | None, attend: Attend | None) -> tuple[Any, ...]:
    """A plain call passes neither on, so a block or an attention of your own may take x alone."""
    return () if positions is None and attend is None else (positions, attend)
