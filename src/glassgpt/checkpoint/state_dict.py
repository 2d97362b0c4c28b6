"""Weights that come without a whole config, which their names and shapes then have to supply."""

import re
from dataclasses import replace
from typing import Any

from glassgpt.checkpoint.holding import with_derived_sizes
from glassgpt.checkpoint.model import GPT2_VOCABULARY, Checkpoint, check_fit, has_gpt2_vocabulary
from glassgpt.checkpoint.naming import OWN, Naming, tie_if_equal
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.checkpoint.weight_files import WeightFile
from glassgpt.config import HEAD_BIAS, HEAD_WEIGHT, POSITION_TABLE, TOKEN_TABLE, ModelConfig, in_block
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.tokenizer import Tokenizer

GPT2_HEADS = {768: 12, 1024: 16, 1280: 20, 1600: 25}  # by width


def read(
    weights: WeightFile, naming: Naming, tokenizer: Tokenizer | None, heads: int | None, **known: Any
) -> Checkpoint:
    """`known` holds the fields of ModelConfig that the file records. They count for more than what is inferred."""
    found = weights.tensors
    config = _infer(found, naming, known.pop("n_heads", heads), known)
    # A state dict lists a tied head as well, so one without a head has lost it.
    tensors, tied = tie_if_equal(naming.read(found, config), OWN)
    check_fit(tokenizer, config)

    # GPT-2's relatives pad the vocabulary for speed. The real tokens are to share all the probability.
    size = config.vocab_size
    if config.positions == "learned" and tokenizer:
        size = tokenizer.size
    elif has_gpt2_vocabulary(config) and not tokenizer:
        size = GPT2_VOCABULARY
    by_token = (TOKEN_TABLE, *(() if config.labels else config.head.shapes()))
    tensors |= {name: tensors[name].rows(0, size) for name in by_token if name in tensors}
    config = replace(config, vocab_size=size, tie_weights=tied)
    return Checkpoint.build(config, tensors, tokenizer, weights)


def _infer(found: dict[str, Tensor], naming: Naming, heads: int | None, known: dict[str, Any]) -> ModelConfig:
    def matrix(ours: str) -> tuple[int, ...]:
        if (name := naming.name(ours)) not in found:
            raise GlassGPTError(f"the checkpoint lacks tensor {name}")
        if len(shape := found[name].shape) != 2 or 0 in shape:
            raise GlassGPTError(f"tensor {name} has shape {list(shape)}; it must be a matrix")
        return shape[::-1] if naming.flips(name) else shape

    # Any model with the recorded switches has the same names.
    like = ModelConfig(1, 1, 1, 1, 1, gated=known.get("gated", False))
    first = {role: next(iter(projection.parts)) for role, projection in like.matrices.items()}
    vocabulary, width = matrix(TOKEN_TABLE)
    _, attention = matrix(in_block(0, f"{first['out_proj']}.weight"))
    if heads is None and attention == width:
        heads = GPT2_HEADS.get(width)
    if heads is None:
        raise GlassGPTError("this checkpoint does not record its number of attention heads; give it with `heads`")
    if attention % check_int("heads", heads, 1):
        raise GlassGPTError(f"an attention width of {attention} cannot be split into {heads} heads; check `heads`")
    layers = [re.match(rf"{naming.blocks}\.([0-9]{{1,12}})\.", name) for name in found]
    inferred: dict[str, Any] = {
        "vocab_size": vocabulary,
        "emb_dim": width,
        "n_heads": heads,
        "n_layers": 1 + max(int(layer[1]) for layer in layers if layer),
        "head_dim": attention // heads,
        "hidden_dim": matrix(in_block(0, f"{first['widen']}.weight"))[0],
        "head_bias": naming.name(HEAD_BIAS) in found,
    }
    if known.get("positions") != "rotary":
        inferred["context_length"] = matrix(POSITION_TABLE)[0]
    biases = {"qkv_bias": first["qkv"], "out_bias": first["out_proj"], "ff_bias": first["widen"]}
    biases = {flag: f"{module}.bias" for flag, module in biases.items()} | {"norm_bias": "norm1.shift"}
    for flag, ours in biases.items():
        ending = naming.name(in_block(0, ours)).removeprefix(f"{naming.blocks}.0")
        inferred[flag] = any(name.endswith(ending) for name in found)
    if inferred["head_bias"] and 1 < (outputs := matrix(HEAD_WEIGHT)[0]) < vocabulary:
        inferred["labels"] = tuple(map(str, range(outputs)))
    return with_derived_sizes(ModelConfig.of(inferred | known))
