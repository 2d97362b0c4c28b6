"""The CPU engine against glassgpt.nn, through `load`."""

import numpy as np
import torch
from hypothesis import given
from plain_model import configs
from support import random_module

import glassgpt


@given(configs())
def test_both_precisions_agree_with_the_readable_model(config):
    module = random_module(**config)
    ids = np.random.default_rng(0).integers(module.cfg.vocab_size, size=module.cfg.context_length).tolist()
    expected = module(torch.tensor([ids]))[0].detach().numpy()
    exact, rounded = (glassgpt.load(module, precision, "cpu") for precision in ("exact", "int8"))
    np.testing.assert_allclose(exact.logits(ids), expected, atol=5e-5)
    assert np.sqrt(np.mean((rounded.logits(ids) - expected) ** 2)) < 0.05 * max(1, expected.std())
