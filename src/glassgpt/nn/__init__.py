"""The model in PyTorch, to read, train and change. All of it is in model.py."""

from glassgpt.errors import require

require("torch", "torch", "glassgpt.nn")

from glassgpt.config import GPT_CONFIG_124M, ModelConfig  # noqa: E402
from glassgpt.nn.model import (  # noqa: E402
    GELU,
    FeedForward,
    GPTModel,
    LanguageModel,
    LayerNorm,
    MultiHeadAttention,
    TransformerBlock,
    generate_text_simple,
)

__all__ = [
    "GELU",
    "GPT_CONFIG_124M",
    "FeedForward",
    "GPTModel",
    "LanguageModel",
    "LayerNorm",
    "ModelConfig",
    "MultiHeadAttention",
    "TransformerBlock",
    "generate_text_simple",
]
