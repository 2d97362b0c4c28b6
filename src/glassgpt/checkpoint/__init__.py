"""Reading and writing models. Every format meets at a Checkpoint."""

from glassgpt.checkpoint.model import Checkpoint, gpt2_tokenizer
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.files import saving

__all__ = ["Checkpoint", "Tensor", "gpt2_tokenizer", "saving"]
