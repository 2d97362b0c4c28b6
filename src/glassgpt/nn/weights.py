"""From a PyTorch model to a checkpoint."""

from dataclasses import replace

import torch
from torch import nn

from glassgpt.checkpoint import Checkpoint, Tensor
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.nn.model import GPTModel
from glassgpt.nn.stock import difference, unwrap
from glassgpt.tokenizer import Tokenizer


def stock_checkpoint(module: nn.Module, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """A copy of a module's weights as they are now. It is refused unless a config describes it."""
    if found := difference(module):
        raise GlassGPTError(f"a checkpoint holds only a model that a config describes, and {found}")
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
