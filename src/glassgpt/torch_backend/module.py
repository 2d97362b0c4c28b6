"""The back end for a module that no config describes. With no cache, each step runs it on the whole text."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import nn

from glassgpt.backend import Backend, Floats, Segment
from glassgpt.checkpoint import Checkpoint
from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.nn.probing import device_of, infer, probe
from glassgpt.tokenizer import Tokenizer
from glassgpt.torch_backend.logits import TorchLogits
from glassgpt.torch_backend.runtime import Runtime, find_device


class ModuleBackend(Backend):
    """Runs the user's module itself, where it is and in its own precision.

    Sequences go through it one at a time and unpadded, so nothing is assumed of how it treats a batch.
    """

    def __init__(
        self,
        module: nn.Module,
        difference: str,
        tokenizer: Tokenizer | PathLike | None = None,
        device: str = "auto",
        precision: str = "exact",
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        self.module = module
        self.runtime = Runtime(device_of(module), threads)
        if device != "auto" and find_device(device.removeprefix("torch-")).type != self.runtime.device.type:
            raise GlassGPTError(f"{difference}, so it runs where it is, on {self.runtime.device}; move it with .to()")
        if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
            tokenizer = read_tokenizer(tokenizer)

        found = self.runtime.call(probe, module, context)
        # No other size is known. The kind of positions tells whether 50,304 tokens are GPT-2's padded vocabulary.
        positions = "learned" if found.learned_positions else "rotary"
        config = ModelConfig(found.vocab_size, found.context, 2, 1, 1, positions=positions, labels=found.labels)
        self.checkpoint = Checkpoint(config, {}, tokenizer, difference=difference)
        if precision != "exact":
            self.checkpoint.require_stock(f"`precision={precision!r}`")
        self.config, self.context = config, found.context
        self.slots, self.step_tokens = 16, 2 * self.context  # a text read in pieces would be run once for each
        self.held: list[list[int]] = [[] for _ in range(self.slots)]

    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> TorchLogits:
        if first_layer or any(segment.hooks for segment in segments):
            self.checkpoint.require_stock("reading or editing activations")
        width = self.config.output_size
        wanted = [torch.empty(0, width, device=self.runtime.device)]
        for slot, start, tokens, rows, _ in segments:
            self.held[slot] = [*self.held[slot][:start], *tokens]
            if rows:
                logits = self.runtime.call(infer, self.module, self.held[slot])
                wanted.append(logits[-rows:].to(self.runtime.device, torch.float32, copy=True))
        return TorchLogits(self.runtime, torch.clone, width, torch.cat(wanted))

    def release(self, slot: int) -> None:
        self.held[slot] = []

    def copy(self, source: int, target: int, length: int) -> None:
        self.held[target] = self.held[source][:length]

    def read_out(self, hidden: Floats) -> NoReturn:
        raise GlassGPTError(f"there is no head to read hidden states with, as {self.checkpoint.difference}")
