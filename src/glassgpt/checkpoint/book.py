"""State dicts of glassgpt.nn, and of the models in Sebastian Raschka's Build a Large Language Model (From Scratch)."""

from collections import OrderedDict
from dataclasses import fields, replace
from typing import Any

import numpy as np

from glassgpt.checkpoint import state_dict
from glassgpt.checkpoint.holding import BIAS_FLAGS, check_expressible, keeping, obstacles
from glassgpt.checkpoint.model import Checkpoint
from glassgpt.checkpoint.naming import OWN, Naming
from glassgpt.checkpoint.weight_files import WeightFile
from glassgpt.config import GPT_CONFIG_124M, HEAD_WEIGHT, TOKEN_TABLE, ModelConfig, in_block
from glassgpt.errors import GlassGPTError, require, warn
from glassgpt.files import PathLike, atomic, check_replaceable, saving
from glassgpt.tokenizer import Tokenizer

QKV = ("W_query", "W_key", "W_value")
BOOK = replace(OWN, block={f"attn.{layer}": f"att.{layer}" for layer in (*QKV, "out_proj")})
FAST = Naming(block={f"attn.{layer}": "att.qkv" for layer in QKV} | {"attn.out_proj": "att.proj"})
STORED = keeping("qkv_bias", "tie_weights", out_bias=True)  # what the book's GPTModel can be
# What the tensors themselves tell. glassgpt keeps the rest in a state dict's _metadata, which load_state_dict skips.
EVIDENT = ("vocab_size", "emb_dim", "n_layers", "head_dim", "hidden_dim", "head_bias", "tie_weights", *BIAS_FLAGS)
MAX_CONTEXT = 2**14  # the book's class stores a mask of context × context floats
REBUILD = "build that module in Python, call its load_state_dict, and pass it to glassgpt.load"


def read(weights: WeightFile, tokenizer: Tokenizer | None, heads: int | None) -> Checkpoint:
    path, parts = weights.files[0], {part for name in weights.tensors for part in name.split(".")}
    if difference := weights.settings.get("difference"):
        raise GlassGPTError(f"{path} holds the weights of a changed model ({difference!s:.200}); {REBUILD}")
    if {"lora", "linear"} <= parts:
        raise GlassGPTError(f"{path} holds the book's LoRA layers, whose alpha it does not record; {REBUILD}")
    if hooked := weights.settings.get("hooked"):  # most hooks only watch, so this is no reason to refuse
        warn(f"{path} runs without the hook that {hooked!s:.200} had; if that changed its output, {REBUILD}")
    recorded = {field.name for field in fields(ModelConfig)} - {*EVIDENT}
    if weights.settings.get("positions") != "rotary":
        recorded.remove("context_length")
    known = {name: weights.settings[name] for name in recorded if weights.settings.get(name, ()) != ()}
    naming = FAST if "qkv" in parts else BOOK if "att" in parts else OWN
    checkpoint = state_dict.read(weights, naming, tokenizer, heads, **known)
    if checkpoint.config.labels and "labels" not in known:
        warn(
            f"{path} is a classifier that does not record its labels, which are numbered from 0. If it learned from "
            "padded texts, as in the book, classify with `pad_to` at that length (the book's is 120)"
        )
    return checkpoint


def write(checkpoint: Checkpoint, path: PathLike) -> None:
    """Write a state dict that the book's GPTModel(book_config(config)) loads strictly."""
    checkpoint.require_stock("a .pth export")
    config = checkpoint.config
    too_long = [f"a context over {MAX_CONTEXT:,} tokens"] if config.context_length > MAX_CONTEXT else []
    check_expressible("the book's GPTModel", obstacles(config, STORED) + too_long)
    check_replaceable(path, checkpoint.files, weights=True)
    require("torch", "torch", "writing a .pth file")
    import torch

    tensors = BOOK.write(checkpoint.tensors, STORED(config))
    state: Any = OrderedDict()  # a plain dict has no place for _metadata
    for name, tensor in tensors.items():
        state[name] = torch.from_numpy(np.require(tensor.read(), requirements=("C", "W")))
    state.setdefault(HEAD_WEIGHT, state[TOKEN_TABLE])
    mask = torch.ones(config.context_length, config.context_length).triu_(1)
    state.update((in_block(layer, "att.mask"), mask) for layer in range(config.n_layers))
    state._metadata = {"glassgpt": {"n_heads": config.n_heads, "drop_rate": config.drop_rate}}
    with saving(path) as path, atomic(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch fails again as it closes the archive, which hides a full disk
            raise error.__context__ or error from None


def book_config(config: ModelConfig) -> dict[str, Any]:
    """The dict that the book's GPTModel takes."""
    return {key: getattr(config, key) for key in GPT_CONFIG_124M}
