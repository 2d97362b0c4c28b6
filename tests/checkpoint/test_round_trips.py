"""Random configs through every format that can hold them."""

import json
from dataclasses import asdict, dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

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
LLAMA = {"norm": "rms", "gated": True, "activation": "silu", "positions": "rotary", "ff_bias": False}
SWITCHES = [
    *({flag: value} for flag in (*FLAGS, "qk_norm", "gated", "parallel_residual") for value in (False, True)),
    {"norm": "rms"},
    {"n_kv_heads": 1},
    {"head_dim": 8},
    {"hidden_dim": 5, "drop_rate": 0.25, "norm_eps": 0.01},
    {"activation": "relu"},
    {"positions": "rotary", "rotary_base": 50},
    {"rotary_scaling": "linear", "rotary_factor": 3},
    {"rotary_scaling": "llama3", "rotary_factor": 3, "rotary_context": 12},
    {"labels": ("no", "yes", "é")},
]
GPT2_ARITHMETIC = {"activation": "gelu_tanh", "head_bias": False, "scale_attention": True, "scale_by_layer": False}
GPT2_CONFIGS = CONFIGS.map(lambda config: replace(config, emb_dim=config.attention_dim, **GPT2_ARITHMETIC))


@st.composite
def any_config(draw):
    """One of the usual blocks, with some switches thrown."""
    usual = draw(st.sampled_from([{}, LLAMA, LLAMA | {"qk_norm": True}, {"positions": "rotary", "rotary_share": 0.5}]))
    thrown = draw(st.lists(st.sampled_from(SWITCHES), max_size=2))
    switches = usual | {name: value for switch in thrown for name, value in switch.items()}
    return ModelConfig(11, 9, 8, 2, 2, **switches | ({"tie_weights": False} if "labels" in switches else {}))


@settings(max_examples=50)
@given(config=any_config())
def test_any_model_reopens_and_transformers_agrees_or_refuses(config, same_logits, tmp_path):
    module = random_module(**asdict(config))
    hf.write(open_checkpoint(module), tmp_path)
    assert same_logits(tmp_path, module) == config
    if json.loads((tmp_path / "config.json").read_text())["model_type"] == "glassgpt":
        with pytest.raises(ValueError, match="glassgpt"):
            AutoConfig.from_pretrained(tmp_path)
    else:
        kind = AutoModelForSequenceClassification if config.labels else AutoModelForCausalLM
        model, report = kind.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        same_logits(module, model)


@given(config=any_config())
def test_any_state_dict_reopens(config, same_logits, tmp_path):
    module = random_module(**asdict(config))
    torch.save(module.state_dict(), tmp_path / "model.pth")
    assert same_logits(tmp_path / "model.pth", module) == config


def test_a_new_switch_is_refused_until_a_format_learns_it(tmp_path):
    @dataclass(frozen=True)
    class Later(ModelConfig):
        softcap: float = 0.0

    with mock.patch("glassgpt.checkpoint.holding.ModelConfig", Later):
        checkpoint = open_checkpoint(random_module())
        checkpoint = replace(checkpoint, config=Later(**checkpoint.config.changed(), softcap=30.0))
        for writer in (gguf, book):
            with pytest.raises(GlassGPTError, match="cannot express softcap=30"):
                writer.write(checkpoint, tmp_path / "out")


@given(config=CONFIGS)
def test_hf(config, tmp_path):
    before = open_checkpoint(random_module(**asdict(config)))
    hf.write(before, tmp_path)
    after = open_checkpoint(tmp_path)
    assert after.config == config
    np.testing.assert_equal(*({name: side.array(name) for name in side.tensors} for side in (before, after)))


@given(config=CONFIGS.map(lambda config: replace(config, **GPT2_ARITHMETIC | {"head_bias": config.head_bias})))
def test_a_state_dict_that_records_no_config(config, same_logits, tmp_path):
    module = random_module(**asdict(config := replace(config, norm_eps=1e-5, drop_rate=0)))
    torch.save(dict(module.state_dict()), tmp_path / "model.pth")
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
        ({"labels": ("a", "b")}, "labels", [gguf, book]),
        ({"norm": "rms"}, "norm='rms'", [gguf, book]),
        (LLAMA | {"rotary_share": 0.5}, "rotary_share", [gguf, book]),
        (LLAMA | {"qk_norm": True, "rotary_scaling": "llama3"}, "qk_norm|rotary_scaling", [gguf]),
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
