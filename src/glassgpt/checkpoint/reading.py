"""Recognising what a name or path holds."""

from pathlib import Path

from glassgpt.checkpoint import Checkpoint, hf, hub
from glassgpt.checkpoint.tokenizer_files import read_tokenizer_folder
from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.tokenizer import Tokenizer


def read_checkpoint(source: PathLike, tokenizer: Tokenizer | None, heads: int | None) -> Checkpoint:
    return hf.read(Path(source) if Path(source).is_dir() else hub.download(str(source)), tokenizer)


def read_tokenizer(source: PathLike) -> Tokenizer:
    folder = Path(source) if Path(source).is_dir() else hub.download(str(source), weights=False)
    if (tokenizer := read_tokenizer_folder(folder)) is None:
        raise GlassGPTError(f"{source} has no tokenizer.json, nor vocab.json with merges.txt")
    return tokenizer
