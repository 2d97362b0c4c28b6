"""Tiny models and other things that many tests need. Only `random_module` needs torch."""

import string
from unittest import mock

from plain_model import random_checkpoint

from glassgpt import loading
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

ALPHABET = [*string.ascii_letters, *string.digits, *" \n.,!?'é", END_OF_TEXT]
TINY = {"vocab_size": len(ALPHABET), "context_length": 64, "emb_dim": 32, "n_heads": 2, "n_layers": 2}


def character_tokenizer():
    return Tokenizer.from_characters(ALPHABET)


def tiny_checkpoint(seed=0, **config):
    """Random weights, for the character tokenizer unless `tokenizer` is another or None."""
    tokenizer = config.setdefault("tokenizer", character_tokenizer())
    if tokenizer is not None:
        config.setdefault("vocab_size", tokenizer.size)
    return random_checkpoint(seed, **TINY | config)


def tiny_model(seed=0, *, load=None, **config):
    """`tiny_checkpoint`, loaded. `load` holds more arguments for glassgpt.load."""
    with mock.patch.object(loading, "open_checkpoint", return_value=tiny_checkpoint(seed, **config)):
        return loading.load(**(load or {}))


def random_module(seed=0, **config):
    """`tiny_checkpoint` as a GPTModel. It also seeds torch, for the test's own random tensors."""
    import torch

    from glassgpt.nn import GPTModel

    torch.manual_seed(seed)
    return GPTModel.from_checkpoint(tiny_checkpoint(seed, **config))
