"""The sizes and switches that define a model, and its block described as data.

Tensor shapes, packing, calibration, initialisation and counts are all derived from `norms` and `matrices`.
"""

import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, NamedTuple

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

ACTIVATIONS = ("gelu_tanh", "gelu_erf", "relu", "silu")
CHOICES = {
    "activation": ACTIVATIONS,
    "norm": ("layer", "rms"),
    "positions": ("learned", "rotary"),
    "rotary_scaling": ("none", "linear", "llama3"),
}
LIMITS = {
    "vocab_size": 2**22,
    "context_length": 2**20,
    "emb_dim": 2**15,
    "n_heads": 2**10,
    "n_layers": 2**10,
    "head_dim": 2**15,
    "hidden_dim": 2**16,  # keeps an int8 dot product inside 32 bits
    "n_kv_heads": 2**10,
    "rotary_context": 2**24,
}
RANGES = {
    "drop_rate": (0, 1),
    "norm_eps": (1e-30, 1),
    "rotary_base": (1, 1e12),
    "rotary_share": (0, 1),
    "rotary_factor": (1e-3, 1e6),
    "rotary_low": (1e-3, 1e6),
    "rotary_high": (1e-3, 1e6),
}
TOKEN_TABLE, POSITION_TABLE, BLOCKS = "tok_emb.weight", "pos_emb.weight", "trf_blocks"
HEAD_WEIGHT, HEAD_BIAS, QUERIES = "out_head.weight", "out_head.bias", "attn.W_query"


def in_block(layer: int, name: str) -> str:
    """The full name of one of a block's modules or tensors."""
    return f"{BLOCKS}.{layer}.{name}"


class Norm(NamedTuple):
    """Its tensors are `name`.scale and, with a shift, `name`.shift."""

    name: str
    width: int
    shift: bool

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}.{kind}": (self.width,) for kind in ("scale", "shift")[: 1 + self.shift]}


class Projection(NamedTuple):
    """Linear layers that read the same input, and so can run as one matrix."""

    inputs: int
    parts: dict[str, int]  # each layer's name and outputs. Its tensors are `name`.weight [out, in] and `name`.bias
    bias: bool

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for name, outputs in self.parts.items():
            shapes[f"{name}.weight"] = (outputs, self.inputs)
            if self.bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes


class Derived(int):
    """A size that nobody chose. It reads as a number, and `dataclasses.replace` works it out again."""

    def __deepcopy__(self, _: Any) -> int:
        return int(self)  # so that `dataclasses.asdict` holds plain data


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
    norm_bias: bool = True  # LayerNorm's shift; RMSNorm has none
    head_bias: bool = False
    tie_weights: bool = False
    activation: str = "gelu_tanh"
    norm_eps: float = 1e-5
    scale_attention: bool = True  # divide attention scores by √head_dim
    scale_by_layer: bool = False  # and by the layer's number, counted from 1

    # What has changed since GPT-2.
    norm: str = "layer"
    n_kv_heads: int = 0  # fewer than n_heads is grouped-query attention; 0 means n_heads
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, before they are rotated
    gated: bool = False  # the feed-forward layer is down(activation(gate(x)) × up(x))
    parallel_residual: bool = False  # the feed-forward layer reads the block's input, as attention does
    positions: str = "learned"
    rotary_base: float = 10_000.0
    rotary_share: float = 1.0  # of each head's channels
    rotary_scaling: str = "none"
    rotary_factor: float = 1.0  # how many times more slowly a scaled channel turns
    rotary_context: int = 8192  # llama3 scales the channels that turn under `rotary_low` times in this many tokens,
    rotary_low: float = 1.0
    rotary_high: float = 4.0  # leaves those that turn more often than this, and blends in between

    labels: tuple[str, ...] = ()  # a classifier's head scores these instead of the vocabulary

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if name in ("head_dim", "hidden_dim", "n_kv_heads") and (not value or isinstance(value, Derived)):
                self._set(name, Derived(check_int(name, self._derive(name), 1, limit)))
            else:
                self._set(name, check_int(name, value, 1, limit))
        for name, (low, high) in RANGES.items():
            self._set(name, check_number(name, getattr(self, name), low, high))
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in (field.name for field in fields(self) if field.type is bool):
            if getattr(self, name) not in (True, False):
                raise GlassGPTError(f"{name} must be true or false, not {getattr(self, name)!r}")
            self._set(name, bool(getattr(self, name)))
        self._set("norm_bias", self.norm_bias and self.norm == "layer")
        self._check_attention()
        self._check_labels()

    def __deepcopy__(self, _: Any) -> "ModelConfig":
        return self  # nothing in it can change, and a copy would forget which sizes are derived

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _derive(self, name: str) -> int:
        if name == "head_dim" and self.emb_dim % self.n_heads:
            raise GlassGPTError(f"emb_dim {self.emb_dim} is not a multiple of n_heads {self.n_heads}")
        return {"head_dim": self.emb_dim // self.n_heads, "hidden_dim": 4 * self.emb_dim}.get(name, self.n_heads)

    def _check_attention(self) -> None:
        if self.n_heads % self.n_kv_heads:
            raise GlassGPTError(f"n_heads {self.n_heads} is not a multiple of n_kv_heads {self.n_kv_heads}")
        if self.positions == "rotary" and (self.rotary_dim % 2 or not self.rotary_dim):
            raise GlassGPTError(f"rotary positions turn pairs of channels, and each head would have {self.rotary_dim}")
        if self.rotary_scaling == "llama3" and self.rotary_high <= self.rotary_low:
            raise GlassGPTError("rotary_high must be above rotary_low")
        if self.rotary_scaling == "none" and self.rotary_factor != 1:
            raise GlassGPTError("rotary_factor needs rotary_scaling to be linear or llama3")

    def _check_labels(self) -> None:
        if not isinstance(self.labels, tuple | list) or not all(isinstance(label, str) for label in self.labels):
            raise GlassGPTError("labels must be a list of strings")
        self._set("labels", tuple(self.labels))
        if len(set(self.labels)) < len(self.labels) or len(self.labels) == 1:
            raise GlassGPTError("a classifier needs two labels or more, all different")
        if self.labels and self.tie_weights:
            raise GlassGPTError("a classifier's head cannot be tied to the embeddings; set tie_weights to false")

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

    def changed(self) -> dict[str, Any]:
        """The fields that are not at their defaults, as plain data from which `of` makes an equal config."""
        defaults = {field.name: field.default for field in fields(self)}
        return {
            name: value
            for name, value in asdict(self).items()
            if value != defaults[name] and not isinstance(getattr(self, name), Derived)
        }

    @property
    def attention_dim(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def rotary_dim(self) -> int:
        """How many of a head's first channels are rotated."""
        return int(self.head_dim * self.rotary_share) if self.positions == "rotary" else 0

    @property
    def output_size(self) -> int:
        """How many logits a position has."""
        return len(self.labels) or self.vocab_size

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    def attention_scale(self, layer: int) -> float:
        scale = self.head_dim**-0.5 if self.scale_attention else 1.0
        return scale / (layer + 1) if self.scale_by_layer else scale

    @property
    def norms(self) -> dict[str, Norm]:
        """A block's norms, by role."""
        norms = {role: Norm(role, self.emb_dim, self.norm_bias) for role in ("norm1", "norm2")}
        if self.qk_norm:
            norms |= {role: Norm(f"attn.{role}", self.head_dim, False) for role in ("q_norm", "k_norm")}
        return norms

    @property
    def matrices(self) -> dict[str, Projection]:
        """A block's matrices, by role, in the order in which they run."""
        width, hidden = self.emb_dim, self.hidden_dim
        qkv = {QUERIES: self.attention_dim, "attn.W_key": self.kv_dim, "attn.W_value": self.kv_dim}
        widen, narrow = (("ff.gate", "ff.up"), "ff.down") if self.gated else (("ff.layers.0",), "ff.layers.2")
        return {
            "qkv": Projection(width, qkv, self.qkv_bias),
            "out_proj": Projection(self.attention_dim, {"attn.out_proj": width}, self.out_bias),
            "widen": Projection(width, dict.fromkeys(widen, hidden), self.ff_bias),
            "narrow": Projection(hidden, {narrow: width}, self.ff_bias),
        }

    @property
    def final_norm(self) -> Norm:
        return Norm("final_norm", self.emb_dim, self.norm_bias)

    @property
    def head(self) -> Projection:
        return Projection(self.emb_dim, {"out_head": self.output_size}, self.head_bias)

    @property
    def head_weight(self) -> str:
        """The name of the tensor that holds the head's weights."""
        return TOKEN_TABLE if self.tie_weights else HEAD_WEIGHT

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor under its state-dict name. A tied head has no weight of its own."""
        shapes: dict[str, tuple[int, ...]] = {TOKEN_TABLE: (self.vocab_size, self.emb_dim)}
        if self.positions == "learned":
            shapes[POSITION_TABLE] = (self.context_length, self.emb_dim)
        pieces: list[Projection | Norm] = [*self.matrices.values(), *self.norms.values()]
        block = [item for piece in pieces for item in piece.shapes().items()]
        shapes |= {in_block(layer, name): shape for layer in range(self.n_layers) for name, shape in block}
        shapes |= self.final_norm.shapes() | self.head.shapes()
        if self.tie_weights:
            del shapes[HEAD_WEIGHT]
        return shapes
