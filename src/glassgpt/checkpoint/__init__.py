"""Reading and writing models. Every format meets at a Checkpoint."""

from glassgpt.checkpoint.model import Checkpoint, gpt2_tokenizer
from glassgpt.checkpoint.tensor import Tensor

__all__ = ["Checkpoint", "Tensor", "gpt2_tokenizer"]
