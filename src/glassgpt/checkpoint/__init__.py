"""Where all formats meet: a config, named tensors and a tokenizer."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from glassgpt.backend import Floats
from glassgpt.checkpoint import hub
from glassgpt.checkpoint.tokenizer_files import read_tokenizer_folder
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.files import saving as saving
from glassgpt.tokenizer import NoTokenizer, Tokenizer

GPT2_VOCABULARIES = GPT2_VOCABULARY, GPT2_PADDED_VOCABULARY = 50257, 50304


@dataclass(frozen=True)
class Tensor:
    """An array that stays on disk until it is read, so that no step needs two copies of a model."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        return cls(array.shape, lambda: array)

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda: self.read().T)

    def rows(self, start: int, stop: int) -> "Tensor":
        return Tensor((stop - start, *self.shape[1:]), lambda: self.read()[start:stop])


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: dict[str, Tensor]  # exactly those of config.tensor_shapes()
    own_tokenizer: Tokenizer | None = None
    template: dict[str, str] | None = None  # how instructions were worded in fine-tuning
    stamp: str | None = None  # changes whenever the weight files or the config do; None for a model in memory

    @classmethod
    def build(
        cls,
        config: ModelConfig,
        tensors: dict[str, Tensor],
        tokenizer: Tokenizer | None,
        template: dict[str, str] | None = None,
        stamp: str | None = None,
    ) -> "Checkpoint":
        """Check the tensors against the config, and drop rows that only pad the vocabulary."""
        check_shapes(tensors, config.tensor_shapes())
        size = config.vocab_size
        if tokenizer is not None:
            size = min(size, tokenizer.size)
            if any(i >= size for i in tokenizer.eos_ids):  # added to the tokenizer, but never given a row
                tokenizer = copy(tokenizer)
                tokenizer.eos_ids = tuple(i for i in tokenizer.eos_ids if i < size)
        elif size == GPT2_PADDED_VOCABULARY:
            size = GPT2_VOCABULARY
        by_token = {name: t.rows(0, size) for name, t in tensors.items() if name.startswith(("tok_emb", "out_head"))}
        config = replace(config, vocab_size=size)
        return cls(config, tensors | by_token, tokenizer, template, stamp and f"{stamp} {config}")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's own tokenizer or, failing that, GPT-2's for a vocabulary of its size."""
        if self.own_tokenizer is None and self.config.vocab_size == GPT2_VOCABULARY:
            return gpt2_tokenizer()
        return self.own_tokenizer or NoTokenizer(self.config.vocab_size)

    def array(self, name: str) -> Floats:
        """Read one tensor. The result may be a transposed view, and must not be written to."""
        with np.errstate(over="ignore"):  # a float64 that is too large becomes infinity
            array = self.tensors[name].read().astype(np.float32, copy=False)
        if not np.isfinite([array.min(), array.max()]).all():
            raise GlassGPTError(f"tensor {name} holds NaN or infinity; the checkpoint is damaged")
        return array

    def array_or_zeros(self, name: str, size: int) -> Floats:
        """A bias or shift, which is all zeros in a model that has none."""
        return self.array(name) if name in self.tensors else np.zeros(size, np.float32)


def check_shapes(tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in tensors:
            raise GlassGPTError(f"the checkpoint lacks tensor {name}")
        if tensors[name].shape != shape:
            raise GlassGPTError(f"tensor {name} has shape {list(tensors[name].shape)}; the config needs {list(shape)}")
    if extra := [name for name in tensors if name not in shapes]:
        raise GlassGPTError(f"the checkpoint has a tensor that its config has no place for: {extra[0]!r:.200}")


def check_fit(tokenizer: Tokenizer | None, config: ModelConfig) -> None:
    """Refuse a tokenizer named by the user unless the model has a row for each token, and beyond that only padding."""
    if tokenizer is None or not (spare := config.vocab_size - tokenizer.size):
        return
    if config.vocab_size % 8 or not 0 < spare < max(128, tokenizer.size // 16):
        sizes = f"the tokenizer has {tokenizer.size:,} tokens and the model {config.vocab_size:,}"
        raise GlassGPTError(f"{sizes}; name the tokenizer that it was trained with")


def check_expressible(config: ModelConfig, target: str, obstacles: dict[str, bool]) -> None:
    """Refuse to export a model to a program that has GPT-2's arithmetic built in and would compute something else."""
    obstacles = {
        f"the activation {config.activation}": config.activation != "gelu_tanh",
        "a bias in the head": config.head_bias,
        "heads whose widths do not add up to emb_dim": config.attention_dim != config.emb_dim,
        "attention that is not scaled by 1/√head_dim": config.scale_by_layer or not config.scale_attention,
        **obstacles,
    }
    if found := [reason for reason, present in obstacles.items() if present]:
        raise GlassGPTError(f"{target} cannot express {', nor '.join(found)}; --to hf keeps every model")


def gpt2_tokenizer() -> Tokenizer:
    tokenizer = read_tokenizer_folder(hub.download("gpt2", weights=False))
    assert tokenizer is not None
    return tokenizer
