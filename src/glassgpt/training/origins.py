"""What a run starts from: nothing, a checkpoint, the caller's own module, or its own saved state."""

import math
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from glassgpt.checkpoint import Checkpoint, Tensor
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.nn import GPTModel
from glassgpt.nn.probing import infer, probe
from glassgpt.nn.stock import difference, unwrap
from glassgpt.nn.weights import current_config
from glassgpt.sources import open_checkpoint
from glassgpt.template import DEFAULT_TEMPLATE, default_source
from glassgpt.tokenizer import NoTokenizer, Tokenizer
from glassgpt.training.corpus import Corpus
from glassgpt.training.folder import RunFolder, State
from glassgpt.training.initialise import initialise
from glassgpt.training.learner import Learner
from glassgpt.training.settings import TrainSettings
from glassgpt.training.tokens import Encoder, TokenFile, Tokens

TRAINED = 0.8  # a module has learned something if its loss is under this share of a blind guess's


@dataclass(frozen=True)
class Origin:
    base: Checkpoint | None = None  # it has no tensors if there is a module
    module: nn.Module | None = None
    tuning: bool = False

    @property
    def config(self) -> ModelConfig | None:
        return self.base.config if self.base else None

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None if it is yet to be made."""
        return self.base.tokenizer if self.base and (self.module is None or self.base.own_tokenizer) else None

    @property
    def chat_template(self) -> str | None:
        """The model's own. One that only follows from the instruction format does not count."""
        source = self.base.chat_template if self.base and self.base.template is None else None
        return source if source and self.tokenizer and source != default_source(self.tokenizer) else None

    def labels(self, corpus: Corpus, tokenizer: Tokenizer, resumed: bool) -> tuple[str, ...]:
        own = self.config.labels if self.config else ()
        if corpus.label is None and own:
            raise GlassGPTError("that model is a classifier; fine-tune it with `from_` and `label`")
        if corpus.label is None or resumed:
            return own
        found = corpus.labels(tokenizer)
        return own if set(found) <= set(own) else found

    def config_for(self, labels: tuple[str, ...]) -> ModelConfig | None:
        if self.config is None or labels == self.config.labels:
            return self.config
        return replace(self.config, labels=labels, tie_weights=False, head_bias=False)

    def is_trained(self, tokens: Tokens) -> bool:
        """Whether to take a fine-tuning's small steps. Only its loss tells that of a module."""
        if self.module is None or self.config is None or len(tokens.ids) < 2:
            return self.tuning
        ids = tokens.ids[: min(self.config.context_length, 256) + 1].tolist()
        loss = F.cross_entropy(infer(self.module, ids[:-1]).cpu(), torch.tensor(ids[1:]))
        return float(loss) < TRAINED * math.log(self.config.vocab_size)

    def about(self, config: ModelConfig, encoder: Encoder, data: TokenFile, dropout: float | None) -> Checkpoint:
        """All that is saved beside the weights. The model is to be prompted as its data was worded."""
        about = replace(self.base, tensors={}, stamp=None, files=()) if self.base else Checkpoint(config, {})
        tokenizer = copy(encoder.tokenizer)
        if data.chats:
            tokenizer.eos_ids = tuple(dict.fromkeys([*tokenizer.eos_ids, encoder.chat.end_id]))
            template = DEFAULT_TEMPLATE if data.template == DEFAULT_TEMPLATE else None
            about = replace(about, template=template, chat_template=encoder.chat_source)
        elif data.template and data.template != about.template and self.chat_template is None:
            about = replace(about, template=data.template, chat_template=None)
        if dropout is not None and self.module is None:
            config = replace(config, drop_rate=dropout)
        return replace(about, config=config, own_tokenizer=tokenizer)

    def learner(self, about: Checkpoint) -> Learner:
        if self.module is not None:
            return Learner(self.module, about, borrowed=True)
        if self.base is None:
            model = GPTModel(about.config)
            initialise(model)
            return Learner(model, about)
        tensors = dict(self.base.tensors)
        if about.config.labels != self.base.config.labels:  # a new head, which starts with no opinion
            tensors |= {
                name: Tensor.of(np.zeros(shape, np.float32)) for name, shape in about.config.head.shapes().items()
            }
        tensors = {name: tensors[name] for name in about.config.tensor_shapes()}
        return Learner(GPTModel.from_checkpoint(replace(about, tensors=tensors)), about)


def of_settings(settings: TrainSettings) -> Origin:
    if settings.model is not None:
        return _of_module(settings.model, settings.context)
    if settings.from_ is None:
        return Origin()
    if isinstance(settings.from_, nn.Module) and (differs := difference(settings.from_)):
        raise GlassGPTError(f"`from_` copies weights into the stock model, and {differs}; pass it as `model` instead")
    base = open_checkpoint(settings.from_, tokenizer=settings.tokenizer, heads=settings.heads)
    if isinstance(base.tokenizer, NoTokenizer):
        raise GlassGPTError("the model of `from_` came without a tokenizer; name its own with `tokenizer`")
    return Origin(base, tuning=True)


def of_run(state: State, folder: RunFolder, settings: TrainSettings) -> Origin:
    """A run's latest weights, in a new model or in the module that it was training."""
    about, tuning = state.about, settings.from_ is not None
    if settings.model is None:
        weights = {name: Tensor.of(tensor.numpy()) for name, tensor in folder.read_tensors("weights").items()}
        return Origin(replace(about, tensors=weights), tuning=tuning)
    if isinstance(settings.model, str):
        raise GlassGPTError(f"the run in {folder.path} trains {settings.model}; resume it in Python, with `model`")
    origin = _of_module(settings.model, settings.context)
    assert origin.base and origin.module
    if origin.base.difference != about.difference:
        before, now = (one.difference or "it is the stock model" for one in (about, origin.base))
        raise GlassGPTError(f"`model` is not the module of this run: there {before}, and here {now}")
    Learner(origin.module, about).load(folder.read_tensors("weights"))
    return replace(origin, base=about)


def _of_module(module: Any, context: int | None) -> Origin:
    if not isinstance(module, nn.Module):
        raise GlassGPTError(f"`model` is a PyTorch module, not a {type(module).__name__}; use `from_` for that")
    module = unwrap(module)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise GlassGPTError("`model` has no parameter that requires a gradient, so nothing could be learned")
    if any(parameter.dtype != torch.float32 for parameter in module.parameters()):
        raise GlassGPTError("the weights of `model` must be float32; call its float(), and set `precision` instead")
    differs = difference(module)
    config = _likeness(module, context) if differs else current_config(module)
    return Origin(Checkpoint(config, {}, difference=differs), module)


def _likeness(module: nn.Module, context: int | None) -> ModelConfig:
    """A config with a module's vocabulary and context, and about its size, from which a run can be planned."""
    found = probe(module, context)
    tables = [table for table in module.modules() if isinstance(table, nn.Embedding)]
    width = max((table.embedding_dim for table in tables), default=64)
    rest = sum(p.numel() for p in module.parameters()) - sum(table.weight.numel() for table in tables)
    layers = min(max(1, round(rest / (12 * width**2))), 1024)
    positions = "learned" if found.learned_positions else "rotary"
    return ModelConfig(
        found.vocab_size, found.context, width + width % 2, 1, layers, positions=positions, labels=found.labels
    )
