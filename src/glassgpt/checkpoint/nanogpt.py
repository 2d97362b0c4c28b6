"""The ckpt.pt that nanoGPT's train.py writes."""

from dataclasses import replace

from glassgpt.checkpoint import state_dict
from glassgpt.checkpoint.families.gpt2 import GPT2
from glassgpt.checkpoint.holding import BIAS_FLAGS
from glassgpt.checkpoint.model import Checkpoint
from glassgpt.checkpoint.weight_files import WeightFile
from glassgpt.errors import GlassGPTError
from glassgpt.tokenizer import Tokenizer

NAMING = replace(GPT2.naming, transposed=False)
ARGUMENTS = {
    "vocab_size": "vocab_size",
    "context_length": "block_size",
    "emb_dim": "n_embd",
    "n_heads": "n_head",
    "n_layers": "n_layer",
    "drop_rate": "dropout",
    **dict.fromkeys(BIAS_FLAGS, "bias"),
}


def read(weights: WeightFile, tokenizer: Tokenizer | None, heads: int | None) -> Checkpoint:
    arguments = weights.settings
    if not arguments:  # nanoGPT's relatives use the same names with another GELU
        raise GlassGPTError(
            "this state dict has nanoGPT's names but no model_args, so its activation is unknown; "
            "open the ckpt.pt that nanoGPT's train.py wrote"
        )
    known = {name: arguments[key] for name, key in ARGUMENTS.items() if arguments.get(key) is not None}
    return state_dict.read(weights, NAMING, tokenizer, heads, activation="gelu_erf", **known)
