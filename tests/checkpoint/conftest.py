import json

import numpy as np
import pytest
from support import ALPHABET

from glassgpt.sources import open_checkpoint

MODERN = {
    "max_position_embeddings": 16,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 20,
}
GROUPED = MODERN | {"num_key_value_heads": 2}
SIZES = {
    "gpt2": {"n_positions": 16, "n_embd": 12, "n_head": 3, "n_layer": 2},
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 12},
    "gpt_neox": MODERN,
}


@pytest.fixture(scope="session")
def same_logits():
    """Asserts that a source gives the logits of `reference`, a PyTorch model of ours or of transformers."""
    import torch

    from glassgpt.nn import GPTModel

    @torch.no_grad()
    def check(source, reference, **options):
        model = GPTModel.from_checkpoint(open_checkpoint(source, **options))
        ids = torch.arange(min(7, model.cfg.context_length))[None] * 5 % model.cfg.vocab_size
        expected = reference(ids)
        expected = getattr(expected, "logits", expected)[..., : model.cfg.vocab_size]
        logits = model(ids)[:, -1] if expected.ndim == 2 else model(ids)  # a classifier's are the last token's
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=1e-4)
        return model.cfg

    return check


@pytest.fixture(scope="session")
def their_model():
    """Makes a tiny model of transformers' in which every parameter matters."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    def make(model_type="gpt2", classifier=False, **keys):
        torch.manual_seed(0)
        keys = {"vocab_size": len(ALPHABET), "bos_token_id": None, "eos_token_id": None} | SIZES[model_type] | keys
        kind = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
        model = kind.from_config(AutoConfig.for_model(model_type, **keys)).eval()
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        return model

    return make


@pytest.fixture(params=SIZES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def edit_json():
    def edit(path, **keys):
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))

    return edit
