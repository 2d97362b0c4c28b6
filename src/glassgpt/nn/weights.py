"""Moving weights between a PyTorch model and a checkpoint."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from glassgpt.checkpoint import Checkpoint, Tensor
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.nn.language_model import LanguageModel
from glassgpt.nn.model import GPTModel
from glassgpt.tokenizer import Tokenizer

M = TypeVar("M", bound=GPTModel)


def from_checkpoint(checkpoint: Checkpoint, kind: type[M]) -> M:
    return kind.from_checkpoint(checkpoint)


def to_checkpoint(module: nn.Module, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """A copy of a model's weights as they are now."""
    module = getattr(module, "_orig_mod", module)  # the model inside torch.compile
    model = module.gpt if isinstance(module, LanguageModel) else module
    if not isinstance(model, GPTModel):
        raise GlassGPTError(f"expected a glassgpt.nn model, not {type(module).__name__}; save it and load the file")
    state = {name: value.to("cpu", torch.float32, copy=True) for name, value in model.state_dict().items()}
    config = current_config(model)
    if config.tie_weights:
        del state["out_head.weight"]
    return Checkpoint.build(config, {name: Tensor.of(value.numpy()) for name, value in state.items()}, tokenizer)


def current_config(model: GPTModel) -> ModelConfig:
    """The model's config, allowing for a head that was tied or untied by assignment."""
    return replace(model.cfg, tie_weights=model.out_head.weight is model.tok_emb.weight)
