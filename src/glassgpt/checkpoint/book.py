"""State dicts of glassgpt.nn, and of the models in Sebastian Raschka's Build a Large Language Model (From Scratch)."""

from collections import OrderedDict
from typing import Any

import numpy as np

from glassgpt.checkpoint import Checkpoint, check_expressible, saving, state_dict
from glassgpt.checkpoint.naming import TORCH_NORMS, Naming, with_biases
from glassgpt.checkpoint.weight_files import WeightFile
from glassgpt.config import GPT_CONFIG_124M, ModelConfig
from glassgpt.errors import require
from glassgpt.files import PathLike, atomic
from glassgpt.tokenizer import Tokenizer

OWN = Naming({})
BOOK = Naming({"attn": "att"})
FAST = Naming({"attn": "att", "W_query": "qkv", "W_key": "qkv", "W_value": "qkv", "out_proj": "proj", **TORCH_NORMS})
# What no shape tells. glassgpt keeps it in a state dict's _metadata, which load_state_dict passes over.
RECORDED = ("n_heads", "drop_rate", "activation", "norm_eps", "scale_attention", "scale_by_layer")
MAX_CONTEXT = 2**14  # the book's class stores a mask of context × context floats


def read(weights: WeightFile, tokenizer: Tokenizer | None, heads: int | None) -> Checkpoint:
    parts = {part for name in weights.tensors for part in name.split(".")}
    naming = FAST if "qkv" in parts else BOOK if "att" in parts else OWN
    known = {name: weights.settings[name] for name in RECORDED if name in weights.settings}
    return state_dict.read(weights, naming, tokenizer, heads, **known)


def write(checkpoint: Checkpoint, path: PathLike) -> None:
    """Write a state dict that the book's GPTModel(book_config(config)) loads strictly."""
    config = checkpoint.config
    obstacles = {
        "a feed-forward width other than 4 × emb_dim": config.hidden_dim != 4 * config.emb_dim,
        f"a norm epsilon of {config.norm_eps}": config.norm_eps != 1e-5,
        f"a context over {MAX_CONTEXT:,} tokens": config.context_length > MAX_CONTEXT,
    }
    check_expressible(config, "the book's GPTModel", obstacles)
    require("torch", "torch", "writing a .pth file")
    import torch

    tensors = BOOK.write(checkpoint, with_biases(config, ("out_bias", "ff_bias", "norm_bias")))
    state: Any = OrderedDict((name, torch.from_numpy(np.require(t.read(), None, "W"))) for name, t in tensors.items())
    state.setdefault("out_head.weight", state["tok_emb.weight"])
    mask = torch.ones(config.context_length, config.context_length).triu_(1)
    state.update((f"trf_blocks.{layer}.att.mask", mask) for layer in range(config.n_layers))
    state._metadata = {"glassgpt": {"n_heads": config.n_heads, "drop_rate": float(config.drop_rate)}}
    with saving(path) as path, atomic(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch fails again as it closes the archive, which hides a full disk
            raise error.__context__ or error from None


def book_config(config: ModelConfig) -> dict[str, Any]:
    """The dict that the book's GPTModel takes."""
    return {key: getattr(config, key) for key in GPT_CONFIG_124M}
