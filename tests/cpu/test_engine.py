"""The kernels against glassgpt.nn. test_targets.py runs this file again for other instruction sets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import random_module

import glassgpt
from glassgpt.backend import SHORTLIST, Hook, Segment, Wish
from glassgpt.config import ACTIVATIONS
from glassgpt.cpu import CpuBackend, engine, target

FLAGS = "qkv_bias", "out_bias", "ff_bias", "norm_bias", "head_bias", "tie_weights", "scale_by_layer"
MODERN = "qk_norm", "gated", "parallel_residual"
rotary = st.fixed_dictionaries(
    {"positions": st.just("rotary"), "head_dim": st.sampled_from([8, 24, 64, 72, 136])},
    optional={"rotary_share": st.just(0.25), "rotary_base": st.just(50)},
).flatmap(
    lambda some: st.sampled_from(
        [
            some,
            *(
                some | {"rotary_scaling": kind, "rotary_factor": 4, "rotary_context": 64}
                for kind in ("linear", "llama3")
            ),
        ]
    )
)
heads = st.sampled_from([(1, 1), (2, 2), (3, 3), (2, 1), (6, 2), (7, 1)])
sizes = st.fixed_dictionaries(
    {
        "vocab_size": st.integers(2, 300),
        "context_length": st.sampled_from([1, 7, 65, 140, 300]),
        "emb_dim": st.integers(8, 140),
        "norm": st.sampled_from(["layer", "rms"]),
        "n_layers": st.integers(1, 3),
        "head_dim": st.sampled_from([1, 5, 16, 33, 64, 70, 131]),
        "hidden_dim": st.sampled_from([1, 17, 64, 200, 1024, 1100]),
        "activation": st.sampled_from(ACTIVATIONS),
        "norm_eps": st.sampled_from([1e-5, 0.1]),
        **dict.fromkeys(FLAGS + MODERN, st.booleans()),
    }
)
configs = st.builds(
    lambda sizes, heads, positions: sizes | positions | {"n_heads": heads[0], "n_kv_heads": heads[1]},
    sizes,
    heads,
    st.just({}) | rotary,
)


@pytest.fixture(autouse=True)
def share_even_small_jobs(monkeypatch):
    monkeypatch.setattr(engine, "SMALL_JOB", 0)


def random_ids(module, seed=0):
    return np.random.default_rng(seed).integers(module.cfg.vocab_size, size=module.cfg.context_length).tolist()


def reference(module, ids):
    return module(torch.tensor([ids]))[0].detach().numpy()


@given(configs)
def test_float32_equals_the_readable_model(config):
    module = random_module(**config)
    ids = random_ids(module)
    np.testing.assert_allclose(glassgpt.load(module, threads=2).logits(ids), reference(module, ids), atol=5e-5)


@given(configs)
def test_int8_is_close_to_the_readable_model(config):
    module = random_module(**config)
    ids = random_ids(module)
    error = glassgpt.load(module, "int8", threads=2).logits(ids) - (expected := reference(module, ids))
    assert np.sqrt(np.mean(error**2)) < 0.05 * max(1, expected.std())


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_results_do_not_depend_on_pieces_neighbours_or_threads(precision):
    module = random_module(context_length=600, emb_dim=70, head_dim=35, vocab_size=700)
    ids, other = random_ids(module), random_ids(module, 1)
    whole = glassgpt.load(module, precision, threads=1).backend.forward([Segment(0, 0, ids, 600)])
    expected, scores = whole.array(), whole.score(other)
    backend, start = glassgpt.load(module, precision, threads=3).backend, 0
    for size in 1, 1, 5, 7, 49, 1, 64, 1, 130, 341:  # across tiles, panels and each growth of the cache
        stop = start + size
        backend.forward([Segment(1, start, other[start:stop], 0)])  # as a rejected draft leaves behind
        pair = backend.forward([Segment(0, start, other[start:stop], 1), Segment(1, start, ids[start:stop], size)])
        mine = pair.select(range(1, size + 1))
        np.testing.assert_array_equal(mine.array(), expected[start:stop])
        np.testing.assert_array_equal(mine.score(other[start:stop]).logprobs, scores.logprobs[start:stop])
        backend.copy(1, 2, start)
        np.testing.assert_array_equal(backend.forward([Segment(2, start, [ids[start]], 1)]).array()[0], expected[start])
        start = stop


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("vocabulary", [50, 1030, 9001])
def test_reductions_agree_with_the_whole_rows(precision, vocabulary):
    module = random_module(vocab_size=vocabulary, emb_dim=128, context_length=100, head_bias=True)
    targets, mask = random_ids(module, 1), np.arange(vocabulary) % 3 == 0
    logits = glassgpt.load(module, precision, threads=2).backend.forward([Segment(0, 0, random_ids(module), 100)])
    rows, scores = logits.array(), logits.score(targets, mask)
    logprobs, chosen = torch.tensor(rows).double().log_softmax(-1).numpy(), (np.arange(100), targets)
    np.testing.assert_allclose(scores.logprobs, logprobs[chosen], atol=1e-5)
    np.testing.assert_allclose(scores.entropies, -(np.exp(logprobs) * logprobs).sum(1), atol=1e-5)
    np.testing.assert_allclose(scores.marked, np.log(np.exp(logprobs)[:, mask].sum(1)), atol=1e-5)
    np.testing.assert_array_equal(scores.ranks, 1 + (rows > rows[chosen][:, None]).sum(1))

    found = []
    for row, (ids, values, _) in zip(rows, logits.shortlists([Wish()] * len(rows)), strict=True):
        np.testing.assert_array_equal(values, row[ids])
        assert (np.diff(ids) > 0).all()
        found.append(np.isin(np.argsort(-row)[:SHORTLIST], ids).mean())
    screened = precision == "int8" and vocabulary == 9001
    assert np.mean(found) > 0.97 if screened else min(found) == 1


def test_a_uniform_model_keeps_all_its_ties():
    module = random_module(vocab_size=3000)
    module.out_head.weight.data.zero_()
    [(ids, _, _)] = glassgpt.load(module).backend.forward([Segment(0, 0, [1], 1)]).shortlists([Wish()])
    assert ids.tolist() == list(range(3000))


@pytest.mark.parametrize("segment", [Segment(0, 60, [1] * 5, 1), Segment(0, 0, [-1], 1), Segment(0, 0, [1], 2)])
def test_kernels_are_not_given_what_does_not_fit(tiny, segment):
    with pytest.raises(IndexError):
        tiny.backend.forward([segment])


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_an_overflow_in_one_sequence_harms_no_other(precision):
    backend = glassgpt.load(random_module(emb_dim=70, head_dim=35, qk_norm=True), precision).backend
    expected = backend.forward([Segment(0, 0, [1, 2, 3], 3)]).array()
    spoiled = Segment(1, 0, list(range(40)), 1, [Hook("residual", 0, lambda _, x: x.fill(np.nan))])
    np.testing.assert_array_equal(backend.forward([spoiled, Segment(0, 0, [1, 2, 3], 3)]).array()[1:], expected)
    np.testing.assert_array_equal(backend.forward([Segment(1, 0, [1, 2, 3], 3)]).array(), expected)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_give_float32s_bits_from_half_the_bytes(dtype, tied):
    module = random_module(emb_dim=200, hidden_dim=600, vocab_size=700, context_length=30, tie_weights=tied, gated=True)
    module.trf_blocks[0].ff.up.weight.data[:9] *= 1e-5  # subnormal in float16
    wide = glassgpt.load(module.to(getattr(torch, dtype)).float())
    narrow = replace(wide.checkpoint, tensors={k: replace(t, dtype=dtype) for k, t in wide.checkpoint.tensors.items()})
    backend, ids = CpuBackend.open(narrow, "exact", 2, None), random_ids(module)
    np.testing.assert_array_equal(backend.forward([Segment(0, 0, ids, 30)]).array(), wide.logits(ids))
    assert backend.weights.size < 0.55 * wide.backend.weights.size or (dtype == "float16" and not target.HALF_FLOATS)


def test_the_draft_models_cache_follows_the_exact_one(monkeypatch):
    monkeypatch.setattr("glassgpt.cpu.backend.DRAFT_FROM", 0)
    module = random_module(context_length=300, emb_dim=70, n_heads=4, n_kv_heads=2, head_dim=18, positions="rotary")
    backend, (ids, other) = glassgpt.load(module).backend, (random_ids(module, seed) for seed in (0, 1))
    backend.calibrate()

    def check(slot, text):
        drafted = backend.drafter().forward([Segment(slot, len(text) - 1, text[-1:], 1)]).array()[0]
        assert np.abs(drafted - reference(module, text)[-1]).max() < 0.15

    backend.forward([Segment(0, 0, ids[:200], 0), Segment(1, 0, other[:200], 0)])
    check(0, ids[:201])
    check(0, [*ids[:201], 7])
    backend.forward([Segment(0, 3, other[3:150], 0)])
    check(0, ids[:3] + other[3:151])
    backend.copy(1, 0, 180)
    check(0, other[:181])
    backend.release(0)
    backend.forward([Segment(0, 0, ids[:9], 0)])
    check(0, ids[:10])
