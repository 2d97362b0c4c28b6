"""Turning anything that users may name as a model into a checkpoint."""

import os
import sys
from typing import Any

from glassgpt.checkpoint import Checkpoint
from glassgpt.checkpoint.reading import read_checkpoint, read_tokenizer
from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.tokenizer import Tokenizer


def open_checkpoint(
    source: Any, *, tokenizer: Tokenizer | PathLike | None = None, heads: int | None = None
) -> Checkpoint:
    """Open a hub id, short name, folder, file, `glassgpt.nn` model or "untrained". Weights are read on demand."""
    if tokenizer is not None:
        tokenizer = read_tokenizer(tokenizer)
    if source == "untrained":
        from glassgpt.nn import GPTModel

        source = GPTModel.from_pretrained(source)
    if isinstance(source, str | os.PathLike):
        return read_checkpoint(source, tokenizer, heads)
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from glassgpt.nn.weights import stock_checkpoint

        return stock_checkpoint(source, tokenizer)
    raise GlassGPTError(f"a model is a name, a path or a glassgpt.nn model, not {type(source).__name__}")
