"""Weights that come without a whole config, which their names and shapes then have to supply."""

import re
from dataclasses import replace
from typing import Any

from glassgpt.checkpoint import Checkpoint, Tensor, check_fit
from glassgpt.checkpoint.naming import Naming, tie_if_equal
from glassgpt.checkpoint.weight_files import WeightFile
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.tokenizer import Tokenizer

GPT2_HEADS = {768: 12, 1024: 16, 1280: 20, 1600: 25}  # by width
BIAS_OF = {
    "qkv_bias": "attn.W_query.bias",
    "out_bias": "attn.out_proj.bias",
    "ff_bias": "ff.layers.0.bias",
    "norm_bias": "norm1.shift",
    "head_bias": "out_head.bias",
}


def read(
    weights: WeightFile, naming: Naming, tokenizer: Tokenizer | None, heads: int | None, **known: Any
) -> Checkpoint:
    """`known` holds the fields of ModelConfig that the file records. They count for more than what is inferred."""
    found = weights.tensors
    config = _infer(found, naming, known.pop("n_heads", heads), known)
    # A state dict lists a tied head as well, so one without a head has lost it.
    tensors = naming.read(found, config)
    tensors, tied = tie_if_equal(tensors, Naming({}))
    check_fit(tokenizer, config)
    return Checkpoint.build(replace(config, tie_weights=tied), tensors, tokenizer, stamp=weights.stamp)


def _infer(found: dict[str, Tensor], naming: Naming, heads: int | None, known: dict[str, Any]) -> ModelConfig:
    def matrix(ours: str) -> tuple[int, ...]:
        if (name := naming.name(ours)) not in found:
            raise GlassGPTError(f"the checkpoint lacks tensor {name}")
        if len(shape := found[name].shape) != 2 or 0 in shape:
            raise GlassGPTError(f"tensor {name} has shape {list(shape)}; it must be a matrix")
        return shape[::-1] if naming.flips(ours) else shape

    vocabulary, width = matrix("tok_emb.weight")
    _, attention = matrix("trf_blocks.0.attn.out_proj.weight")
    if heads is None and not (attention == width and (heads := GPT2_HEADS.get(width))):
        raise GlassGPTError("this checkpoint does not record its number of attention heads; give it with --heads")
    if attention % check_int("heads", heads, 1):
        raise GlassGPTError(f"an attention width of {attention} cannot be split into {heads} heads; check --heads")
    layers = [re.match(rf"{naming.name('trf_blocks')}\.([0-9]{{1,12}})\.", name) for name in found]
    inferred: dict[str, Any] = {
        "vocab_size": vocabulary,
        "context_length": matrix("pos_emb.weight")[0],
        "emb_dim": width,
        "n_heads": heads,
        "n_layers": 1 + max(int(layer[1]) for layer in layers if layer),
        "head_dim": attention // heads,
        "hidden_dim": matrix("trf_blocks.0.ff.layers.0.weight")[0],
    }
    for flag, ours in BIAS_OF.items():
        ending = naming.name(ours)
        inferred[flag] = any(name.endswith(ending) for name in found)
    return ModelConfig(**inferred | known)
