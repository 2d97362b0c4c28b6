"""Where all formats meet: a config, named tensors and a tokenizer."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from glassgpt.backend import Floats
from glassgpt.checkpoint import hub
from glassgpt.checkpoint.tensor import Tensor, check_shapes, common_dtype
from glassgpt.checkpoint.tokenizer_files import read_tokenizer_folder
from glassgpt.checkpoint.weight_files import WeightFile
from glassgpt.config import POSITION_TABLE, ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.template import chat_source
from glassgpt.tokenizer import NoTokenizer, Tokenizer

GPT2_VOCABULARY, GPT2_PADDED_VOCABULARY = 50257, 50304


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: dict[str, Tensor]  # exactly those of config.tensor_shapes()
    own_tokenizer: Tokenizer | None = None
    template: dict[str, str] | None = None  # how instructions were worded in fine-tuning
    stamp: str | None = None  # changes whenever the weight files or the config do; None for a model in memory
    chat_template: str | None = None  # Jinja source
    files: tuple[Path, ...] = ()  # those that the weights are read from
    # How a user's own module differs. Of its config, only the sizes of ids and logits then hold.
    difference: str | None = None

    @classmethod
    def build(
        cls,
        config: ModelConfig,
        tensors: dict[str, Tensor],
        tokenizer: Tokenizer | None,
        source: WeightFile | None = None,
    ) -> "Checkpoint":
        """Check the tensors against the config. `source` is what they were read from."""
        check_shapes(tensors, config.tensor_shapes())
        if source is None:
            return cls(config, tensors, tokenizer)
        return cls(config, tensors, tokenizer, stamp=f"{source.stamp} {config}", files=source.files)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's own tokenizer or, failing that, GPT-2's for a vocabulary of its size."""
        rows = self.config.vocab_size
        tokenizer = self.own_tokenizer or (gpt2_tokenizer() if has_gpt2_vocabulary(self.config) else NoTokenizer(rows))
        if tokenizer.size != rows:
            tokenizer = copy(tokenizer)
            tokenizer.size = rows  # rows that pad the vocabulary can be drawn, and spell nothing
            tokenizer.eos_ids = tuple(i for i in tokenizer.eos_ids if i < rows)  # some were never given a row
        return tokenizer

    @property
    def weight_dtype(self) -> str:
        """The narrowest type that holds every matrix and the token table exactly, known without reading them."""
        return common_dtype(t for name, t in self.tensors.items() if len(t.shape) == 2 and name != POSITION_TABLE)

    @property
    def exported_template(self) -> str | None:
        """The chat template for other programs, which know nothing of `template`."""
        if self.chat_template is None and self.template is not None:
            with suppress(GlassGPTError):  # a wording that cannot be used is saved all the same
                return chat_source(None, self.template, self.tokenizer)
        return self.chat_template

    def require_stock(self, purpose: str) -> None:
        if self.difference:
            raise GlassGPTError(f"{purpose} needs a model that a config describes, and {self.difference}")

    def array(self, name: str) -> Floats:
        """Read one tensor. The result may be a transposed view, and must not be written to."""
        return self.tensors[name].floats(name)

    def array_or_zeros(self, name: str, size: int) -> Floats:
        """A bias or shift, which is all zeros in a model that has none."""
        return self.array(name) if name in self.tensors else np.zeros(size, np.float32)


def has_gpt2_vocabulary(config: ModelConfig) -> bool:
    """Pythia, which has rotary positions, pads another vocabulary to the same size."""
    padded = config.vocab_size == GPT2_PADDED_VOCABULARY and config.positions == "learned"
    return padded or config.vocab_size == GPT2_VOCABULARY


def gpt2_tokenizer() -> Tokenizer:
    tokenizer = read_tokenizer_folder(hub.download("gpt2", weights=False))
    assert tokenizer is not None
    return tokenizer


def check_fit(tokenizer: Tokenizer | None, config: ModelConfig) -> None:
    """Refuse a tokenizer named by the user unless the model has a row for each token, and beyond that only padding."""
    if tokenizer is None or not (spare := config.vocab_size - tokenizer.size):
        return
    if config.vocab_size % 8 or not 0 < spare < max(128, tokenizer.size // 16):
        sizes = f"the tokenizer has {tokenizer.size:,} tokens and the model {config.vocab_size:,}"
        raise GlassGPTError(f"{sizes}; name the tokenizer that it was trained with")
