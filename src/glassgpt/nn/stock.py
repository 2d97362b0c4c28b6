"""The proof that a module is the stock computation, so that its config and weights are all there is to know of it."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from glassgpt.config import ModelConfig
from glassgpt.nn.comparing import has_global_hooks, has_hooks, own_difference
from glassgpt.nn.language_model import LanguageModel
from glassgpt.nn.model import GPTModel
from glassgpt.nn.pretrained import structural_difference

# Two tiny models that use every part between them, and the last logits that each gives for KNOWN_IDS.
# A test holds the CPU engine, which shares no code with them, to the same numbers.
SIZES: dict[str, Any] = {"vocab_size": 3, "context_length": 4, "emb_dim": 8, "n_heads": 2, "n_layers": 2}
MODERN: dict[str, Any] = {"norm": "rms", "positions": "rotary", "n_kv_heads": 1, "activation": "silu"}
MODERN |= {"qk_norm": True, "gated": True, "parallel_residual": True}
KNOWN_IDS = [2, 0, 1, 1]
KNOWN_ANSWERS = {
    ModelConfig(**SIZES, qkv_bias=True, out_bias=True): [0.54618284, -0.29159197, 0.3417857],
    ModelConfig(**SIZES, **MODERN): [-0.15178364, 0.52087934, -0.24175628],
}


def difference(module: nn.Module) -> str | None:
    """None if a module provably computes what its config describes; otherwise a clause that names what differs."""
    return next(_differences(unwrap(module)), None)


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside torch.compile or a LanguageModel, where the wrapper adds nothing to it."""
    compiler = sys.modules.get("torch._dynamo")
    if compiler and type(module) is compiler.OptimizedModule and not has_hooks(module):
        return unwrap(module.get_submodule("_orig_mod"))
    if isinstance(module, LanguageModel) and not has_hooks(module):
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            if own_difference(module, LanguageModel(1, 1, 1, 1, 1, 1, 1)) is None:
                return module.gpt
    return module


def _differences(module: nn.Module) -> Iterator[str]:
    if not isinstance(module, GPTModel):
        foreign = f"the model's class, {type(module).__name__}, is not from glassgpt.nn"
        yield "the model has a hook" if has_hooks(module) else foreign
        return
    if has_global_hooks():
        yield "a global hook is registered on every module"
    yield from (f"{name or 'the model'} has a hook" for name, part in module.named_modules() if has_hooks(part))
    if found := structural_difference(module):
        yield found
    owners: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        owner = owners.setdefault(id(parameter), name)
        if owner != name and (name != "out_head.weight" or parameter is not module.tok_emb.weight or module.cfg.labels):
            yield f"{name} is tied to {owner}"
    # All of that compares the model with a new one, which would share an edit to model.py or to a function it calls.
    if not all(_gives(config, logits) for config, logits in KNOWN_ANSWERS.items()):
        yield "the code of glassgpt.nn, or a function that it calls, has been changed"


def _gives(config: ModelConfig, expected: list[float]) -> bool:
    try:
        logits = known_model(config)(torch.tensor([KNOWN_IDS], device="cpu"))[0, -1].tolist()
    except Exception:  # edited code need not run at these sizes, or in float64
        return False
    return bool(np.allclose(logits, expected, rtol=0, atol=1e-6))


def known_model(config: ModelConfig) -> GPTModel:
    """A float64 model whose weights come from the sines of square numbers."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = GPTModel(config).double().eval()
        count = sum(parameter.numel() for parameter in model.parameters())
        nn.utils.vector_to_parameters(torch.arange(count).double().square().sin() / 2, model.parameters())
    return model
