"""GPT-2, from its smallest part to the loop that writes text.

Shapes: B sequences, T tokens, D embedding width, H heads of width d, V vocabulary entries.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassgpt.config import GPT_CONFIG_124M, ModelConfig
from glassgpt.errors import GlassGPTError

# Takes queries, keys and values and returns the mixed values. An engine passes its own, to keep a cache.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class LayerNorm(nn.Module):
    """Gives each token's vector mean 0 and variance 1, then a learned scale and shift."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.eps = cfg.norm_eps
        self.scale = nn.Parameter(torch.ones(cfg.emb_dim))
        self.shift = nn.Parameter(torch.zeros(cfg.emb_dim)) if cfg.norm_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.scale.shape, self.scale, self.shift, self.eps)


class GELU(nn.GELU):
    """A smooth ReLU: x times the chance that a normal draw is below x. GPT-2 approximates that chance with tanh."""

    def __init__(self, approximate: str = "tanh") -> None:
        super().__init__(approximate)


class MultiHeadAttention(nn.Module):
    """Lets each token gather information from itself and the tokens before it."""

    def __init__(self, cfg: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.n_heads = cfg.n_heads
        self.scale = cfg.attention_scale(layer)  # 1 / √d keeps the softmax from saturating
        self.W_query = nn.Linear(cfg.emb_dim, cfg.attention_dim, bias=cfg.qkv_bias)
        self.W_key = nn.Linear(cfg.emb_dim, cfg.attention_dim, bias=cfg.qkv_bias)
        self.W_value = nn.Linear(cfg.emb_dim, cfg.attention_dim, bias=cfg.qkv_bias)
        self.out_proj = nn.Linear(cfg.attention_dim, cfg.emb_dim, bias=cfg.out_bias)
        self.dropout = nn.Dropout(cfg.drop_rate)

    def forward(self, x: Tensor, attend: Attend | None = None) -> Tensor:
        queries = self.split_heads(self.W_query(x))  # [B, H, T, d]
        keys = self.split_heads(self.W_key(x))
        values = self.split_heads(self.W_value(x))
        mixed = (attend or self.attend)(queries, keys, values)  # [B, H, T, d]
        return self.out_proj(mixed.transpose(-3, -2).flatten(-2))  # [B, T, D]

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.n_heads, -1)).transpose(-3, -2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """dropout(softmax(queries @ keysᵀ × scale, with later tokens masked out)) @ values, as one fused call."""
        drop_rate = self.dropout.p if self.dropout.training else 0.0
        return F.scaled_dot_product_attention(
            queries, keys, values, dropout_p=drop_rate, is_causal=True, scale=self.scale
        )


class FeedForward(nn.Module):
    """Works on each token alone: widen, bend, narrow."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(cfg.emb_dim, cfg.hidden_dim, bias=cfg.ff_bias),  # [B, T, 4D]
            {"gelu_tanh": GELU(), "gelu_erf": GELU("none"), "relu": nn.ReLU()}[cfg.activation],
            nn.Linear(cfg.hidden_dim, cfg.emb_dim, bias=cfg.ff_bias),  # [B, T, D]
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class TransformerBlock(nn.Module):
    """Attention, then the feed-forward layer. Each reads a normalised copy of x and adds its result to x."""

    def __init__(self, cfg: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.attn = MultiHeadAttention(cfg, layer)
        self.ff = FeedForward(cfg)
        self.norm1 = LayerNorm(cfg)
        self.norm2 = LayerNorm(cfg)
        self.drop_shortcut = nn.Dropout(cfg.drop_rate)

    def forward(self, x: Tensor, attend: Attend | None = None) -> Tensor:
        x = x + self.drop_shortcut(self.attn(self.norm1(x), attend))
        return x + self.drop_shortcut(self.ff(self.norm2(x)))


class GPTModel(nn.Module):
    """Takes token ids [B, T] and returns, at each position, logits for the next token [B, T, V]."""

    def __init__(self, cfg: ModelConfig | Mapping[str, Any]) -> None:
        super().__init__()
        self.cfg = cfg = ModelConfig.of(cfg)
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.emb_dim)
        self.pos_emb = nn.Embedding(cfg.context_length, cfg.emb_dim)
        self.drop = nn.Dropout(cfg.drop_rate)
        self.trf_blocks = nn.Sequential(*(TransformerBlock(cfg, layer) for layer in range(cfg.n_layers)))
        self.final_norm = LayerNorm(cfg)
        self.out_head = nn.Linear(cfg.emb_dim, cfg.vocab_size, bias=cfg.head_bias)
        if cfg.tie_weights:
            self.out_head.weight = self.tok_emb.weight
        self.register_state_dict_post_hook(record_config)

    def forward(self, ids: Tensor) -> Tensor:
        return self.out_head(self.features(ids))  # [B, T, V]

    def features(self, ids: Tensor) -> Tensor:
        """Everything but the head."""
        length = ids.shape[-1]
        if length > self.cfg.context_length:
            raise GlassGPTError(f"{length} tokens do not fit the context of {self.cfg.context_length}; crop them")
        x = self.tok_emb(ids) + self.pos_emb(torch.arange(length, device=ids.device))  # [B, T, D]
        x = self.trf_blocks(self.drop(x))
        return self.final_norm(x)

    @classmethod
    def from_pretrained(cls, source: Any, **options: Any) -> Self:
        """The weights of anything that `glassgpt.load` takes, as a trainable model in eval mode."""
        from glassgpt.nn.weights import from_checkpoint
        from glassgpt.sources import open_checkpoint

        return from_checkpoint(open_checkpoint(source, **options), cls)


class LanguageModel(nn.Module):
    """The same model with free widths: takes one sequence of ids [T] and returns the next token's logits [V]."""

    def __init__(
        self,
        vocab_size: int,
        max_sequence_length: int,
        model_dim: int,
        head_dim: int,
        num_heads: int,
        hidden_dim: int,
        num_layers: int,
    ) -> None:
        super().__init__()
        sizes = vocab_size, max_sequence_length, model_dim, num_heads, num_layers
        self.gpt = GPTModel(ModelConfig(*sizes, head_dim=head_dim, hidden_dim=hidden_dim, head_bias=True))

    token_embedding = property(lambda self: self.gpt.tok_emb)
    position_embedding = property(lambda self: self.gpt.pos_emb)
    transformer_blocks = property(lambda self: self.gpt.trf_blocks)
    final_norm = property(lambda self: self.gpt.final_norm)
    vocabulary_projection = property(lambda self: self.gpt.out_head)

    def forward(self, ids: Tensor | Sequence[int]) -> Tensor:
        ids = torch.as_tensor(ids, device=self.gpt.tok_emb.weight.device)
        if ids.ndim != 1 or len(ids) == 0:
            raise GlassGPTError(f"expected one sequence of at least one id, not shape {list(ids.shape)}")
        return self.gpt.out_head(self.gpt.features(ids[None])[0, -1])


@torch.no_grad()
def generate_text_simple(model: nn.Module, idx: Tensor, max_new_tokens: int, context_size: int) -> Tensor:
    """Append the likeliest next token to ids [B, T], again and again."""
    for _ in range(max_new_tokens):
        logits = model(idx[:, -context_size:])[:, -1]  # [B, V]
        idx = torch.cat([idx, logits.argmax(dim=-1, keepdim=True)], dim=1)
    return idx


def record_config(model: GPTModel, state: Any, *_: Any) -> None:
    """Note the config beside a state dict's tensors, whose shapes do not tell the head count or the activation."""
    if hasattr(state, "_metadata"):
        state._metadata["glassgpt"] = asdict(model.cfg)


def untrained() -> GPTModel:
    """The 124M model as PyTorch initialises it from seed 123. The caller's random state is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(123)
        return GPTModel(GPT_CONFIG_124M).eval()
