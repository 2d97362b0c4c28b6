"""Writing a checkpoint in the format that the user names."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from glassgpt.checkpoint import book, gguf, hf, hf_folder
from glassgpt.checkpoint.model import Checkpoint
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.errors import GlassGPTError, check_choice
from glassgpt.files import check_replaceable, model_files
from glassgpt.progress import progress

FORMATS = ("hf", "gguf", "pth")
SUFFIXES = {".gguf": "gguf", ".pth": "pth", ".pt": "pth"}


def choose_format(out: Path, to: str | None, dtype: str) -> str:
    """Check the options, before any time is spent on the model."""
    implied = SUFFIXES.get(out.suffix.lower())
    to = to or implied or "hf"
    check_choice("to", to, FORMATS)
    check_choice("dtype", dtype, gguf.DTYPES)
    if implied not in (None, to):
        raise GlassGPTError(f"{out} is named like a {implied} file, but `to` is {to}; change one of them")
    if dtype != "f32" and to != "gguf":
        raise GlassGPTError(f"`dtype={dtype!r}` is for `to='gguf'` only")
    if out.exists() and not (out.is_dir() if to == "hf" else out.is_file()):
        needed = "folder" if to == "hf" else "file"
        raise GlassGPTError(f"`to={to!r}` writes a {needed}, and {out} is not one; choose another path")
    return to


def check_spared(sources: Iterable[Path], out: Path, overwrite: bool) -> None:
    """Refuse to write over the files or folders that are read, and over anything else unless asked to."""
    read = [file for source in sources for file in _files(source)]
    if any(file.samefile(source) for file in _files(out) for source in read):
        raise GlassGPTError(f"writing {out} would replace the source; choose another path")
    if out.is_dir():
        hf_folder.check_savable(out)
    else:
        check_replaceable(out, weights=True)
    if _files(out) and not overwrite:
        raise GlassGPTError(f"{out} already exists; choose another path, or add `overwrite=True`")


def write_checkpoint(checkpoint: Checkpoint, out: Path, to: str, dtype: str = "f32") -> None:
    # Finding the tokenizer may download it, which has a bar of its own.
    tokenizer = checkpoint.own_tokenizer if to == "pth" else checkpoint.tokenizer
    with progress(f"Writing {out}", checkpoint.config.parameter_count) as advance:
        tensors = {name: _reporting(tensor, advance) for name, tensor in checkpoint.tensors.items()}
        checkpoint = replace(checkpoint, tensors=tensors, own_tokenizer=tokenizer)
        if to == "gguf":
            gguf.write(checkpoint, out, dtype)
        elif to == "pth":
            book.write(checkpoint, out)
        else:
            hf.write(checkpoint, out)


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else model_files(hf_folder.current(path))


def _reporting(tensor: Tensor, advance: Callable[[float], None]) -> Tensor:
    def read() -> np.ndarray:
        advance(math.prod(tensor.shape))
        return tensor.read()

    return Tensor(tensor.shape, read, tensor.dtype)
