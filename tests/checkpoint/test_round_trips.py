"""Random configs through every format that can hold them."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from hypothesis import given
from hypothesis import strategies as st
from support import random_module

from glassgpt import GlassGPTError, ModelConfig
from glassgpt.checkpoint import book, gguf, hf
from glassgpt.config import ACTIVATIONS
from glassgpt.sources import open_checkpoint

FLAGS = (
    "qkv_bias",
    "out_bias",
    "ff_bias",
    "norm_bias",
    "head_bias",
    "tie_weights",
    "scale_attention",
    "scale_by_layer",
)
CONFIGS = st.builds(
    ModelConfig,
    vocab_size=st.integers(2, 40),
    context_length=st.integers(1, 9),
    emb_dim=st.integers(3, 13),
    n_heads=st.integers(1, 3),
    n_layers=st.integers(1, 3),
    head_dim=st.integers(1, 5),
    hidden_dim=st.integers(1, 20),
    drop_rate=st.sampled_from([0, 0.25]),
    activation=st.sampled_from(ACTIVATIONS),
    norm_eps=st.sampled_from([1e-5, 1e-3]),
    **dict.fromkeys(FLAGS, st.booleans()),
)
GPT2_ARITHMETIC = {"activation": "gelu_tanh", "head_bias": False, "scale_attention": True, "scale_by_layer": False}
GPT2_CONFIGS = CONFIGS.map(lambda config: replace(config, emb_dim=config.attention_dim, **GPT2_ARITHMETIC))


@given(config=CONFIGS)
def test_hf(config, tmp_path):
    before = open_checkpoint(random_module(**asdict(config)))
    hf.write(before, tmp_path)
    after = open_checkpoint(tmp_path)
    assert after.config == config
    np.testing.assert_equal(*({name: side.array(name) for name in side.tensors} for side in (before, after)))


@given(config=CONFIGS.map(lambda config: replace(config, **GPT2_ARITHMETIC | {"head_bias": config.head_bias})))
def test_state_dict(config, same_logits, tmp_path):
    module = random_module(**asdict(config := replace(config, norm_eps=1e-5, drop_rate=0)))
    torch.save(module.state_dict(), tmp_path / "model.pth")
    assert same_logits(tmp_path / "model.pth", module, heads=config.n_heads) == config


@given(config=GPT2_CONFIGS.map(lambda config: replace(config, hidden_dim=0, norm_eps=1e-5)))
def test_pth(config, same_logits, tmp_path):
    module = random_module(**asdict(config))
    book.write(open_checkpoint(module), tmp_path / "model.pth")
    assert same_logits(tmp_path / "model.pth", module) == replace(config, out_bias=True, ff_bias=True, norm_bias=True)


@given(config=GPT2_CONFIGS)
def test_gguf(config, their_model, same_logits, tmp_path):
    """The file is read back with the gguf package, into transformers' model."""
    module = random_module(**asdict(config))
    gguf.write(open_checkpoint(module), tmp_path / "model.gguf")
    reader = GGUFReader(tmp_path / "model.gguf")
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    keys = {
        "vocab_size": "vocab_size",
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_layer": "block_count",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    }
    model = their_model(
        tie_word_embeddings=False, **{k: reader.fields[f"gpt2.{v}"].contents() for k, v in keys.items()}
    )
    state = {"lm_head.weight": tensors.pop("output.weight", tensors["token_embd.weight"])}
    parts = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "blk": "h", "attn_norm": "ln_1"}
    parts |= {"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_norm": "ln_2"}
    parts |= {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    for name, value in tensors.items():
        theirs = ".".join(parts.get(part, part) for part in name.split("."))
        state[f"transformer.{theirs}"] = value.t() if name.startswith("blk") else value
    model.load_state_dict(state)
    same_logits(module, model)


@pytest.mark.parametrize(
    ("config", "reason", "writers"),
    [
        ({"activation": "gelu_erf"}, "activation='gelu_erf'", [gguf, book]),
        ({"head_bias": True}, "head_bias", [gguf, book]),
        ({"head_dim": 5}, "head_dim=5", [gguf, book]),
        ({"scale_attention": False}, "scale_attention", [gguf, book]),
        ({"scale_by_layer": True}, "scale_by_layer", [gguf, book]),
        ({"hidden_dim": 5}, "hidden_dim", [book]),
        ({"norm_eps": 0.1}, "norm_eps", [book]),
        ({"context_length": 20_000}, "context over 16,384", [book]),
    ],
)
def test_what_a_format_cannot_hold_is_refused(config, reason, writers, tmp_path):
    for writer in writers:
        with pytest.raises(GlassGPTError, match=f"cannot express .*{reason}"):
            writer.write(open_checkpoint(random_module(**config)), tmp_path / "out")
    assert not any(tmp_path.iterdir())
