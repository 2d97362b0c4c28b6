import numpy as np
import pytest
import torch
from support import ALPHABET

from glassgpt.nn import GPTModel
from glassgpt.sources import open_checkpoint


@pytest.fixture(scope="session")
def same_logits():
    """Asserts that a source gives the logits of `reference`, a PyTorch model of ours or of transformers."""

    @torch.no_grad()
    def check(source, reference, **options):
        model = GPTModel.from_checkpoint(open_checkpoint(source, **options))
        ids = torch.arange(min(7, model.cfg.context_length))[None] * 5 % model.cfg.vocab_size
        expected = reference(ids)
        expected = getattr(expected, "logits", expected)[..., : model.cfg.vocab_size]
        np.testing.assert_allclose(model(ids), expected, atol=1e-4, rtol=1e-4)
        return model.cfg

    return check


@pytest.fixture(scope="session")
def their_model():
    """Makes a tiny GPT-2 of transformers' in which every parameter matters."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def make(**keys):
        torch.manual_seed(0)
        sizes = {"vocab_size": len(ALPHABET), "n_positions": 16, "n_embd": 12, "n_head": 3, "n_layer": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes | {"bos_token_id": None, "eos_token_id": None} | keys)).eval()
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        return model

    return make
