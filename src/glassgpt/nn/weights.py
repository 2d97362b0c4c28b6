"""From a PyTorch model to a checkpoint."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from glassgpt.checkpoint import Checkpoint, Tensor
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.nn.model import GPTModel
from glassgpt.nn.stock import difference, unwrap
from glassgpt.tokenizer import Tokenizer

M = TypeVar("M", bound=GPTModel)


def from_checkpoint(checkpoint: Checkpoint, kind: type[M]) -> M:
    return kind.from_checkpoint(checkpoint)


def stock_checkpoint(module: nn.Module, tokenizer: Tokenizer | None = None, purpose: str = "this") -> Checkpoint:
    """A copy of a user's module, which is refused unless a config describes it."""
    if found := difference(module):
        raise GlassGPTError(f"{purpose} needs a model that a config describes, and {found}")
    return to_checkpoint(module, tokenizer)


def to_checkpoint(module: nn.Module, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """A copy of the weights of a GPTModel that is known to compute what its config describes."""
    model = unwrap(module)
    assert isinstance(model, GPTModel)
    config, parameters = current_config(model), dict(model.named_parameters())  # without a tied head
    if any(parameter.is_meta for parameter in parameters.values()):
        raise GlassGPTError("the module is on the meta device, where it has no weights")
    arrays = {name: value.detach().to("cpu", torch.float32, copy=True).numpy() for name, value in parameters.items()}
    return Checkpoint.build(config, {name: Tensor.of(array) for name, array in arrays.items()}, tokenizer)


def current_config(model: GPTModel) -> ModelConfig:
    """The model's config, allowing for a head that was tied or untied by assignment."""
    return replace(model.cfg, tie_weights=model.out_head.weight is model.tok_emb.weight)
