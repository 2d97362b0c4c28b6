"""The sizes and switches that define a model, and the tensors that they imply."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from glassgpt.errors import GlassGPTError, check_choice, check_int, check_number

GPT_CONFIG_124M: dict[str, Any] = {
    "vocab_size": 50257,
    "context_length": 1024,
    "emb_dim": 768,
    "n_heads": 12,
    "n_layers": 12,
    "drop_rate": 0.1,
    "qkv_bias": False,
}

ACTIVATIONS = ("gelu_tanh", "gelu_erf", "relu")
LIMITS = {
    "vocab_size": 2**22,
    "context_length": 2**20,
    "emb_dim": 2**15,
    "n_heads": 2**10,
    "n_layers": 2**10,
    "head_dim": 2**15,
    "hidden_dim": 2**16,  # keeps an int8 dot product inside 32 bits
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context_length: int
    emb_dim: int
    n_heads: int
    n_layers: int
    drop_rate: float = 0.0
    head_dim: int = 0  # 0 means emb_dim / n_heads
    hidden_dim: int = 0  # 0 means 4 × emb_dim
    qkv_bias: bool = False
    out_bias: bool = False
    ff_bias: bool = True
    norm_bias: bool = True
    head_bias: bool = False
    tie_weights: bool = False
    activation: str = "gelu_tanh"
    norm_eps: float = 1e-5
    scale_attention: bool = True  # divide attention scores by √head_dim
    scale_by_layer: bool = False  # and by the layer's number, counted from 1

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if name == "head_dim" and not value:
                if self.emb_dim % self.n_heads:
                    raise GlassGPTError(f"emb_dim {self.emb_dim} is not a multiple of n_heads {self.n_heads}")
                value = self.emb_dim // self.n_heads
            if name == "hidden_dim" and not value:
                value = 4 * self.emb_dim
            object.__setattr__(self, name, check_int(name, value, 1, limit))
        for field in fields(self):
            if field.type is bool and getattr(self, field.name) not in (True, False):
                raise GlassGPTError(f"{field.name} must be true or false, not {getattr(self, field.name)!r}")
        check_number("drop_rate", self.drop_rate, 0, 1)
        check_number("norm_eps", self.norm_eps, 1e-30, 1)
        check_choice("activation", self.activation, ACTIVATIONS)

    @classmethod
    def of(cls, config: "ModelConfig | Mapping[str, Any]") -> "ModelConfig":
        """Accept a config, or a dict such as GPT_CONFIG_124M."""
        if isinstance(config, ModelConfig):
            return config
        names = [field.name for field in fields(cls)]
        if unknown := [key for key in config if key not in names]:
            raise GlassGPTError(f"unknown config key {unknown[0]!r}; the keys are {', '.join(names)}")
        if missing := [field.name for field in fields(cls) if field.default is MISSING and field.name not in config]:
            raise GlassGPTError(f"the config lacks {', '.join(missing)}")
        return cls(**config)

    @property
    def attention_dim(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    def attention_scale(self, layer: int) -> float:
        scale = self.head_dim**-0.5 if self.scale_attention else 1.0
        return scale / (layer + 1) if self.scale_by_layer else scale

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor under its state-dict name. Matrices are [out, in]; a tied head has no weight of its own."""
        width = self.emb_dim
        shapes: dict[str, tuple[int, ...]] = {
            "tok_emb.weight": (self.vocab_size, width),
            "pos_emb.weight": (self.context_length, width),
        }

        def linear(name: str, inputs: int, outputs: int, bias: bool) -> None:
            shapes[f"{name}.weight"] = (outputs, inputs)
            if bias:
                shapes[f"{name}.bias"] = (outputs,)

        def norm(name: str) -> None:
            shapes[f"{name}.scale"] = (width,)
            if self.norm_bias:
                shapes[f"{name}.shift"] = (width,)

        for layer in range(self.n_layers):
            block = f"trf_blocks.{layer}"
            for part in ("W_query", "W_key", "W_value"):
                linear(f"{block}.attn.{part}", width, self.attention_dim, self.qkv_bias)
            linear(f"{block}.attn.out_proj", self.attention_dim, width, self.out_bias)
            linear(f"{block}.ff.layers.0", width, self.hidden_dim, self.ff_bias)
            linear(f"{block}.ff.layers.2", self.hidden_dim, width, self.ff_bias)
            norm(f"{block}.norm1")
            norm(f"{block}.norm2")
        norm("final_norm")
        linear("out_head", width, self.vocab_size, self.head_bias)
        if self.tie_weights:
            del shapes["out_head.weight"]
        return shapes
