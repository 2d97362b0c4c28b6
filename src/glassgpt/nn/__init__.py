"""The model in PyTorch, to read, train and change. GPT-2 is in model.py, and later parts in modern.py."""

from glassgpt.errors import require

require("torch", "torch", "glassgpt.nn")

from glassgpt.config import GPT_CONFIG_124M, ModelConfig  # noqa: E402
from glassgpt.nn.language_model import LanguageModel  # noqa: E402
from glassgpt.nn.model import (  # noqa: E402
    GELU,
    FeedForward,
    GPTModel,
    LayerNorm,
    MultiHeadAttention,
    TransformerBlock,
    attend_step_by_step,
    generate_text_simple,
)
from glassgpt.nn.modern import Attend, GatedFeedForward, GroupedQueryAttention, RMSNorm, Rotary  # noqa: E402

__all__ = [
    "GELU",
    "GPT_CONFIG_124M",
    "Attend",
    "FeedForward",
    "GPTModel",
    "GatedFeedForward",
    "GroupedQueryAttention",
    "LanguageModel",
    "LayerNorm",
    "ModelConfig",
    "MultiHeadAttention",
    "RMSNorm",
    "Rotary",
    "TransformerBlock",
    "attend_step_by_step",
    "generate_text_simple",
]
