"""The written-out arithmetic against the fused calls, and the later parts against transformers."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, random_module

from glassgpt.config import ACTIVATIONS
from glassgpt.nn import (
    FeedForward,
    GPTModel,
    GroupedQueryAttention,
    LayerNorm,
    MultiHeadAttention,
    RMSNorm,
    TransformerBlock,
    attend_step_by_step,
)

LLAMA = {"norm": "rms", "positions": "rotary", "gated": True, "activation": "silu", "ff_bias": False, "n_kv_heads": 2}
SWITCHES = ["qkv_bias", "out_bias", "ff_bias", "norm_bias", "qk_norm", "gated", "parallel_residual", "scale_by_layer"]
OPTIONS = st.fixed_dictionaries(
    dict.fromkeys(SWITCHES, st.booleans())
    | {
        "n_heads": st.just(6),
        "n_kv_heads": st.sampled_from([1, 2, 3, 6]),
        "head_dim": st.sampled_from([4, 12]),
        "activation": st.sampled_from(ACTIVATIONS),
        "norm": st.sampled_from(["layer", "rms"]),
        "positions": st.sampled_from(["learned", "rotary"]),
        "rotary_share": st.sampled_from([0.5, 1]),
        "labels": st.sampled_from([(), ("no", "yes")]),
    }
)
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8]])


@given(OPTIONS)
def test_every_config_is_built_and_attends_as_written_out(options):
    module = random_module(**options)
    assert {name: tuple(value.shape) for name, value in module.state_dict().items()} == module.cfg.tensor_shapes()
    assert module(IDS).shape == (2, 8, module.cfg.output_size)
    torch.testing.assert_close(module(IDS, attend=attend_step_by_step), module(IDS), atol=1e-4, rtol=0)


@given(OPTIONS)
def test_positions_and_attend_keep_packed_texts_apart(options):
    def attend(attention, *projections):
        halves = zip(*(projection.chunk(2, -2) for projection in projections), strict=True)
        return torch.cat([attention.attend(*half) for half in halves], -2)

    module = random_module(**options)
    packed = module(IDS.view(1, -1), torch.arange(8).repeat(1, 2), attend)
    torch.testing.assert_close(packed.view(2, 8, -1), module(IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"norm_bias": False}, {"norm": "rms"}])
def test_norms_are_as_written_out(options):
    norm, x = random_module(norm_eps=0.1, **options).final_norm, 1 + torch.randn(2, 5, 32)
    torch.testing.assert_close(norm.step_by_step(x), norm(x))


@pytest.mark.parametrize(
    "part", [LayerNorm, RMSNorm, MultiHeadAttention, GroupedQueryAttention, FeedForward, TransformerBlock]
)
def test_parts_take_a_dict_and_x_alone(part):
    assert part(TINY)(torch.ones(2, 5, 32)).shape == (2, 5, 32)


def test_parts_of_ones_own_may_take_x_alone():
    module = random_module()
    module.trf_blocks[0].attn = module.trf_blocks[1] = torch.nn.Identity()
    expected = module(IDS)
    module.trf_blocks = torch.nn.Sequential(module.trf_blocks[0])
    assert torch.equal(module(IDS), expected)


def test_rotary_scores_depend_on_distance_alone():
    module = random_module(n_heads=4, **LLAMA)
    torch.testing.assert_close(module(IDS, torch.arange(8) + 40), module(IDS), atol=1e-4, rtol=0)
    assert not torch.allclose(module(IDS, 2 * torch.arange(8)), module(IDS), atol=1e-2)


def test_a_cast_does_not_round_the_frequencies():
    attention, x = GroupedQueryAttention(TINY | LLAMA), torch.randn(1, 2, 1, 16)
    before = attention.rotary(x, x, torch.tensor([4000]))[0]
    assert torch.equal(attention.bfloat16().rotary(x, x, torch.tensor([4000]))[0], before)


def test_the_modern_block_is_qwen3s():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=TINY["vocab_size"], num_hidden_layers=2, head_dim=6, **sizes)
    ours = random_module(n_heads=4, head_dim=6, qk_norm=True, norm_eps=config.rms_norm_eps, **LLAMA)
    theirs = transformers.Qwen3ForCausalLM(config).eval()
    with torch.no_grad():  # both register their parameters in the same order
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.copy_(mine)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_the_modern_block_compiles_as_one_graph():
    module = GPTModel(TINY | LLAMA | {"parallel_residual": True, "qk_norm": True, "n_kv_heads": 1})
    torch.testing.assert_close(torch.compile(module, backend="eager", fullgraph=True)(IDS), module(IDS))
