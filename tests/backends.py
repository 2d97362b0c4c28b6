"""Tiny models of every kind, on the PyTorch back end."""

import numpy as np
import pytest
import torch

from glassgpt.nn import GPTModel
from glassgpt.nn.weights import stock_checkpoint
from glassgpt.torch_backend import TorchBackend

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

SIZES = {"vocab_size": 211, "context_length": 150, "emb_dim": 24, "n_heads": 3, "n_layers": 2}
LLAMA = {"norm": "rms", "positions": "rotary", "gated": True, "activation": "silu", "ff_bias": False, "n_heads": 6}
FAMILIES = {
    "llama": LLAMA | {"n_kv_heads": 2, "rotary_scaling": "llama3", "rotary_factor": 8, "rotary_context": 64},
    "qwen2": LLAMA | {"n_kv_heads": 1, "qkv_bias": True},
    "qwen3": LLAMA | {"n_kv_heads": 3, "qk_norm": True, "head_dim": 10},
    "gpt_neox": {"positions": "rotary", "rotary_share": 0.25, "parallel_residual": True, "activation": "gelu_erf"},
}
VARIANTS = [
    {"qkv_bias": True, "out_bias": True, "tie_weights": True, "drop_rate": 0.5},
    {"emb_dim": 19, "head_dim": 7, "hidden_dim": 33, "head_bias": True, "activation": "relu", "ff_bias": False},
    {"scale_attention": False, "scale_by_layer": True, "norm_bias": False, "activation": "gelu_erf"},
    {"labels": ("no", "yes")},
    *FAMILIES.values(),
]
TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()


def make(device="cpu", precision="exact", threads=None, edit=lambda model: None, **config):
    torch.manual_seed(0)
    model = GPTModel(SIZES | config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    edit(model)
    return model, TorchBackend(stock_checkpoint(model), device, precision, threads)


def plain(model, tokens):
    return model(torch.tensor([tokens]))[0].numpy()
