"""The Triton kernels against the plain forward pass. With TRITON_INTERPRET=1 they run without a GPU, slowly."""

import os

import numpy as np
import pytest
from backends import FAMILIES, TOKENS, VARIANTS, make, needs_gpu, plain

from glassgpt.backend import Hook, Segment

pytest.importorskip("triton")

from glassgpt.torch_backend.fused import attention
from glassgpt.torch_backend.fused.blocks import FusedBlocks

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [] if INTERPRETED else [needs_gpu]


def make_fused(precision="exact", **config):
    model, backend = make("cpu" if INTERPRETED else "cuda", precision, **config)
    if INTERPRETED:
        backend.padded.fused = FusedBlocks(backend.model, backend.cache)
    assert backend.padded.fused
    return model, backend


@pytest.mark.parametrize("variant", [*VARIANTS, FAMILIES["llama"] | {"ff_bias": True}])
@pytest.mark.parametrize("starts", [[127], [63, 140], [5, 0, 135, 1, 64]])
def test_steps_give_the_plain_logits_and_leave_the_right_cache(variant, starts, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SHARES", {1: 16, 2: 2, 5: 1}[len(starts)])
    model, backend = make_fused(**variant)
    texts = [TOKENS[slot : slot + start + 4] for slot, start in enumerate(starts)]
    for slot, start in enumerate(starts):
        backend.forward([Segment(slot, 0, texts[slot][: start + 2], 0)])
        backend.forward([Segment(slot, start, [0, 0], 0)])  # wrong, and to be overwritten
    for step, length in (0, 1), (1, 1), (2, 2):
        segments = [Segment(i, at + step, texts[i][at + step :][:length], 1) for i, at in enumerate(starts)]
        expected = [plain(model, text)[at + step + length - 1] for text, at in zip(texts, starts, strict=True)]
        np.testing.assert_allclose(backend.forward(segments).array(), expected, atol=1e-4)


def test_a_large_part_that_all_keys_share_costs_no_accuracy():
    def last_logits(shared):
        def set_keys(model):
            for block in model.trf_blocks:
                block.attn.W_key.weight.zero_()
                block.attn.W_key.bias.fill_(shared)

        def vary(_, keys):
            keys += np.random.default_rng(0).integers(-2, 3, keys.shape)  # whole numbers, so exact

        _, backend = make_fused(qkv_bias=True, edit=set_keys)
        backend.forward([Segment(0, 0, TOKENS[:40], 0, [Hook("keys", 0, vary)])])
        return backend.forward([Segment(0, 40, [7], 1)]).array()

    np.testing.assert_allclose(last_logits(1e6), last_logits(0), atol=1e-4)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter has no bfloat16")
@pytest.mark.parametrize("variant", [VARIANTS[0], *FAMILIES.values()])
@pytest.mark.parametrize("lanes", [1, 5])
def test_bfloat16_is_close(variant, lanes):
    model, backend = make_fused("bfloat16", **variant)
    steps = [[Segment(slot, at, [TOKENS[at]], 1) for slot in range(lanes)] for at in range(70)]
    logits = np.array([backend.forward(segments).array()[-1] for segments in steps])
    assert 1e-3 < np.abs(logits - plain(model, TOKENS[:70])).max() < 0.1
