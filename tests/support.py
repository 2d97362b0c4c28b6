"""Tiny models and other things that many tests need."""

import string

import pytest

import glassgpt
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

ALPHABET = [*string.ascii_letters, *string.digits, *" \n.,!?'é", END_OF_TEXT]
TINY = {"vocab_size": len(ALPHABET), "context_length": 64, "emb_dim": 32, "n_heads": 2, "n_layers": 2}


def character_tokenizer():
    return Tokenizer.from_characters(ALPHABET)


def random_module(seed=0, **config):
    """A tiny GPTModel in which every parameter matters, norms and biases included."""
    torch = pytest.importorskip("torch")
    from glassgpt.nn import GPTModel

    torch.manual_seed(seed)
    module = GPTModel(TINY | config).eval()
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif "emb" in name or "out_head" in name:
                parameter.normal_(std=1.5 / parameter.shape[1] ** 0.5)
            else:
                parameter.mul_(2)
    return module


def tiny_model(seed=0, *, load=None, **config):
    """`random_module`, loaded with the character tokenizer. `load` holds more arguments for glassgpt.load."""
    return glassgpt.load(random_module(seed, **config), tokenizer=character_tokenizer(), **(load or {}))
