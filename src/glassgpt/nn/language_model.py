"""GPTModel for code that passes sizes instead of a config, and one sequence instead of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.nn.model import GPTModel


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
