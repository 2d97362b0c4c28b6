"""Recognising what a name or path holds."""

import os
import re
from dataclasses import replace
from pathlib import Path

from glassgpt.checkpoint import Checkpoint, book, hf, hf_config, hf_folder, hub, nanogpt, state_dict
from glassgpt.checkpoint.tokenizer_files import FILES, read_tokenizer_file, read_tokenizer_folder
from glassgpt.checkpoint.weight_files import open_weights
from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.tokenizer import Tokenizer

CHECKPOINT_SUFFIXES = (".pt", ".pth")
FILE_SUFFIXES = (*CHECKPOINT_SUFFIXES, ".bin", ".ckpt", ".gguf", ".json", ".pkl", ".safetensors", ".txt")


def read_checkpoint(source: PathLike, tokenizer: Tokenizer | None = None, heads: int | None = None) -> Checkpoint:
    path = find_model(source) or hub.download(str(source), tokenizer=tokenizer is None)
    return hf.read(path, tokenizer) if path.is_dir() else _read_file(path, tokenizer, heads)


def find_model(source: PathLike) -> Path | None:
    """The model folder or checkpoint file that `source` names, or None for a model on the hub."""
    path = _local_path(source)
    return _only_checkpoint(path) if path and path.is_dir() and not hf_folder.has_model(path) else path


def read_tokenizer(source: PathLike) -> Tokenizer:
    path = _local_path(source) or hub.download(str(source), weights=False)
    if not path.is_dir():
        return read_tokenizer_file(path)
    if (path / "meta.pkl").exists():
        return read_tokenizer_file(path / "meta.pkl")
    folder = hf_folder.current(path)
    try:
        eos_ids = hf_config.read(folder).eos_ids
    except GlassGPTError:  # a tokenizer needs no model beside it, nor one that glassgpt can run
        eos_ids = ()
    if (tokenizer := read_tokenizer_folder(folder, eos_ids)) is None:
        raise GlassGPTError(
            f"{source} has no tokenizer: it needs tokenizer.json, vocab.json and merges.txt, or meta.pkl"
        )
    return tokenizer


def _local_path(source: PathLike) -> Path | None:
    """The file or folder that `source` names, or None for a model on the hub. A mistyped path is never sent there."""
    # os.path, unlike Path, takes an unknown ~user or an overlong name for a path that does not exist.
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    exists = text != "" and os.path.exists(path)  # noqa: PTH110
    if source in hub.SHORT_NAMES:
        # The book has its readers download TensorFlow's files to a folder called gpt2.
        models = (hf_config.FILE, *FILES, *(f"*{suffix}" for suffix in CHECKPOINT_SUFFIXES))
        return path if exists and any(any(path.glob(pattern)) for pattern in models) else None
    if exists:
        return path
    hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", source, re.ASCII)
    if hub_id and not path.parent.is_dir() and path.suffix.lower() not in FILE_SUFFIXES:
        return None
    raise GlassGPTError(
        f"there is no file or folder {text!r:.300}; check the path, "
        f"or name a hub model as owner/name or one of {', '.join(hub.SHORT_NAMES)}"
    )


def _only_checkpoint(folder: Path) -> Path:
    """The checkpoint in a folder without a config, such as nanoGPT's output folder."""
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in CHECKPOINT_SUFFIXES)
    if len(files) > 1:
        raise GlassGPTError(f"{folder} holds {len(files)} checkpoints; name one, such as {files[0]}")
    if not files:
        raise GlassGPTError(f"{folder} holds no model: it has no {hf_config.FILE} and no .pt or .pth file")
    return files[0]


def _read_file(path: Path, tokenizer: Tokenizer | None, heads: int | None) -> Checkpoint:
    if path.suffix == ".json" and hf_folder.has_model(path.parent):
        return hf.read(path.parent, tokenizer)
    weights = open_weights(path)
    found = weights.tensors
    if any(name.startswith("trf_blocks.") for name in found):
        return book.read(weights, tokenizer, heads)
    if not any(name.startswith("h.") for name in found):
        first = next(iter(found), None)
        raise GlassGPTError(f"{path} is no GPT-2 in a layout that glassgpt knows: its first tensor is {first!r:.100}")
    # Both use GPT-2's names, but nanoGPT keeps Q, K and V as [3 × width, width] and transformers the other way round.
    shape = found["h.0.attn.c_attn.weight"].shape if "h.0.attn.c_attn.weight" in found else ()
    if weights.settings or shape[:1] > shape[1:]:
        return nanogpt.read(weights, tokenizer, heads)
    if hf_folder.has_model(path.parent):
        return hf.read(path.parent, tokenizer, weights)
    if "wte.weight" in found:  # transformers leaves a tied head out
        weights = replace(weights, tensors={"lm_head.weight": found["wte.weight"]} | found)
    return state_dict.read(weights, hf.NAMING, tokenizer, heads)
