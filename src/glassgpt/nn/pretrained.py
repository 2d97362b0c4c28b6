"""How a model takes its weights from a checkpoint, and what it notes in a state dict."""

from dataclasses import asdict
from typing import Any, Self

import torch
from torch import nn

from glassgpt.checkpoint import Checkpoint
from glassgpt.checkpoint.reading import read_checkpoint, read_tokenizer
from glassgpt.config import GPT_CONFIG_124M, TOKEN_TABLE, ModelConfig
from glassgpt.files import PathLike
from glassgpt.tokenizer import Tokenizer


class Pretrained(nn.Module):
    """The base of GPTModel. It computes nothing."""

    cfg: ModelConfig

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(record_config)

    @classmethod
    def from_pretrained(
        cls, source: PathLike, tokenizer: Tokenizer | PathLike | None = None, heads: int | None = None
    ) -> Self:
        """The weights of a hub id, a short name, a folder, a file or "untrained", as a model in eval mode."""
        if source == "untrained":
            with torch.random.fork_rng(devices=[]):  # the caller's random state is left alone
                torch.default_generator.manual_seed(123)
                return cls(GPT_CONFIG_124M).eval()  # type: ignore[call-arg]
        if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
            tokenizer = read_tokenizer(tokenizer)
        return cls.from_checkpoint(read_checkpoint(source, tokenizer, heads))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Build a model in eval mode, without spending time or random numbers on an initialisation."""
        with torch.device("meta"):
            model = cls(checkpoint.config)  # type: ignore[call-arg]
        state = {name: nn.Parameter(torch.tensor(checkpoint.array(name)).contiguous()) for name in checkpoint.tensors}
        state.setdefault("out_head.weight", state[TOKEN_TABLE])
        model.load_state_dict(state, assign=True)
        return model.eval()


def record_config(model: Pretrained, state: Any, *_: Any) -> None:
    """Note the config beside a state dict's tensors, whose shapes do not tell the head count or the activation."""
    if hasattr(state, "_metadata"):
        state._metadata["glassgpt"] = asdict(model.cfg)
