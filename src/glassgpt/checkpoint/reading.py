"""Recognising what a name or path holds."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from glassgpt.checkpoint import book, foreign, hf, hf_config, hf_folder, hub, nanogpt, peft, state_dict
from glassgpt.checkpoint.families import OWN_TYPE
from glassgpt.checkpoint.families.gpt2 import GPT2
from glassgpt.checkpoint.model import Checkpoint
from glassgpt.checkpoint.naming import OWN
from glassgpt.checkpoint.tokenizer_files import WHOLE, read_tokenizer_file, read_tokenizer_folder
from glassgpt.checkpoint.weight_files import open_weights
from glassgpt.config import HEAD_WEIGHT, QUERIES, TOKEN_TABLE, ModelConfig, in_block
from glassgpt.errors import GlassGPTError
from glassgpt.files import WEIGHT_SUFFIXES, PathLike, model_files
from glassgpt.text.reading import read_json_object
from glassgpt.tokenizer import Tokenizer

CHECKPOINT_SUFFIXES = (".pt", ".pth")
FILE_SUFFIXES = (*WEIGHT_SUFFIXES, ".json", ".pkl", ".txt")
HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
REVISION = re.compile(r"\w[\w.+-]{0,95}(/\w[\w.+-]{0,95}){0,4}", re.ASCII)


def read_checkpoint(
    source: PathLike, tokenizer: Tokenizer | PathLike | None = None, heads: int | None = None
) -> Checkpoint:
    own = None if tokenizer is None else read_tokenizer(tokenizer)
    path = local_path(source) or hub.download(str(source), tokenizer=own is None)
    if path.is_dir():
        return hf_folder.read_steadily(path, lambda: _read_folder(path, own, heads))
    return hf_folder.read_steadily(path.parent, lambda: _read_file(path, own, heads))


def read_config(source: PathLike, heads: int | None = None) -> ModelConfig:
    """A model's config. For one on the hub, only config.json is fetched."""
    if local_path(source) is None and (folder := hub.download_config(str(source))):
        settings = hf_config.read(folder)
        denied: dict[str, Any] = dict.fromkeys(settings.added_biases, False)
        return replace(settings.config, **denied)
    return read_checkpoint(source, heads=heads).config


def read_tokenizer(source: Tokenizer | PathLike) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    if not isinstance(source, str | os.PathLike):  # such as transformers' or tiktoken's
        cure = "name a hub model such as gpt2, or save it and name its folder or tokenizer.json"
        raise GlassGPTError(f"`tokenizer` is a name or a path, not {type(source).__name__}; {cure}")
    path = local_path(source) or hub.download(str(source), weights=False)
    if not path.is_dir():
        return read_tokenizer_file(path)
    if (path / "meta.pkl").exists():
        return read_tokenizer_file(path / "meta.pkl")

    def read() -> Tokenizer | None:
        folder, model = hf_folder.current(path), None
        with suppress(GlassGPTError):  # a tokenizer needs no model beside it, nor one that glassgpt can run
            model = hf_config.read(folder)
        return read_tokenizer_folder(folder, model)

    if (tokenizer := hf_folder.read_steadily(path, read)) is None:
        raise GlassGPTError(
            f"{source} has no tokenizer: it needs tokenizer.json, vocab.json and merges.txt, or meta.pkl"
        )
    return tokenizer


def local_path(source: PathLike) -> Path | None:
    """The file or folder that `source` names, or None for a model on the hub. A mistyped path is never sent there."""
    # os.path, unlike Path, takes an unknown ~user or an overlong name for a path that does not exist.
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    exists = text != "" and os.path.exists(path)  # noqa: PTH110
    if source in hub.SHORT_NAMES:
        # The book has its readers download TensorFlow's files to a folder called gpt2.
        holds_model = path.is_dir() and (hf_folder.has_model(path) or model_files(path) or _checkpoints(path))
        return path if holds_model else None
    if exists:
        return path
    name, pinned, revision = text.partition("@")
    if isinstance(source, str) and _is_hub_name(name) and (not pinned or REVISION.fullmatch(revision)):
        return None
    raise GlassGPTError(
        f"there is no file or folder {text!r:.300}; check the path, "
        f"or name a hub model as owner/name, owner/name@revision or one of {', '.join(hub.SHORT_NAMES)}"
    )


def _is_hub_name(name: str) -> bool:
    if not HUB_NAME.fullmatch(name):
        return name in hub.SHORT_NAMES
    return not Path(name).parent.is_dir() and Path(name).suffix.lower() not in FILE_SUFFIXES


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in CHECKPOINT_SUFFIXES)


def _read_folder(folder: Path, tokenizer: Tokenizer | None, heads: int | None) -> Checkpoint:
    if hf_folder.has_model(folder):
        return hf.read(folder, tokenizer, base=_base(hf_folder.current(folder), tokenizer is None))
    files = _checkpoints(folder)  # such as the one in nanoGPT's output folder
    if len(files) > 1:
        raise GlassGPTError(f"{folder} holds {len(files)} checkpoints; name one, such as {files[0]}")
    if not files:
        foreign.check_not_foreign([*folder.glob("*"), *folder.glob("*M/*")], foreign.OTHERS)  # the book's gpt2/124M
        raise GlassGPTError(f"{folder} holds no model: it has no {hf_config.FILE} and no .pt or .pth file")
    if tokenizer is None and (folder / WHOLE).exists():
        tokenizer = read_tokenizer_file(folder / WHOLE)
    return _read_file(files[0], tokenizer, heads)


def _base(folder: Path, tokenizer: bool) -> Path | None:
    """For an adapter that comes without weights, the folder of the model that it changes."""
    if not (folder / hf_folder.ADAPTER).exists() or any((folder / name).exists() for name in hf_folder.WEIGHT_FILES):
        return None
    name, revision = peft.base_of(folder)
    try:
        base = local_path(name) or hub.download(f"{name}@{revision}" if revision else name, tokenizer=tokenizer)
        if not (hf_folder.current(base) / hf_config.FILE).exists() or (base / hf_folder.ADAPTER).exists():
            raise GlassGPTError(f"{base} must be a folder with a whole model and no adapter")
    except GlassGPTError as error:
        raise GlassGPTError(f"{folder} holds an adapter, whose base does not open: {error}") from None
    return base


def _is_own_save(path: Path) -> bool:
    """Whether these are the weights of a folder of glassgpt's own type, which has a state dict's names."""
    config = path.with_name(hf_config.FILE)
    return path.name == hf_folder.WEIGHTS and read_json_object(config, missing_ok=True).get("model_type") == OWN_TYPE


def _read_file(path: Path, tokenizer: Tokenizer | None, heads: int | None) -> Checkpoint:
    if hf_folder.has_model(path.parent) and (path.suffix == ".json" or path.name in hf_folder.ADAPTER_WEIGHT_FILES):
        return _read_folder(path.parent, tokenizer, heads)
    weights = open_weights(path)
    found, naming = weights.tensors, GPT2.naming
    if any(name.startswith(f"{OWN.blocks}.") for name in found) and not _is_own_save(path):
        return book.read(weights, tokenizer, heads)
    # nanoGPT has GPT-2's names, but keeps Q, K and V as [3 × width, width] where transformers has the transpose.
    qkv = found.get(naming.name(in_block(0, f"{QUERIES}.weight")))
    if qkv and (weights.settings or qkv.shape[:1] > qkv.shape[1:]):
        return nanogpt.read(weights, tokenizer, heads)
    if (path.parent / hf_config.FILE).exists():
        return hf.read(path.parent, tokenizer, weights)
    if not any(name.startswith(f"{naming.blocks}.") for name in found):
        raise GlassGPTError(
            f"{path} is no GPT-2 in a layout that glassgpt knows, and any other model needs its {hf_config.FILE} "
            f"beside it; its first tensor is {next(iter(found), None)!r:.100}"
        )
    if table := found.get(naming.name(TOKEN_TABLE)):  # transformers leaves a tied head out
        weights = replace(weights, tensors={naming.name(HEAD_WEIGHT): table} | found)
    return state_dict.read(weights, naming, tokenizer, heads)
