"""The kernels against plain NumPy. This needs no torch, and test_targets.py runs it for other instruction sets."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from plain_model import configs, log_softmax, plain_logits, random_checkpoint

from glassgpt.backend import LUCK, SHORTLIST, Hook, Segment, Wish, token_numbers
from glassgpt.cpu import CpuBackend, target, team

both_precisions = pytest.mark.parametrize("precision", ["exact", "int8"])


@pytest.fixture(autouse=True)
def share_even_small_jobs(monkeypatch):
    monkeypatch.setattr(team, "JOINING", 1)


def random_ids(checkpoint, seed=0, length=None):
    config = checkpoint.config
    return np.random.default_rng(seed).integers(config.vocab_size, size=length or config.context_length).tolist()


def open_backend(checkpoint, precision="exact", threads=2):
    return CpuBackend.open(checkpoint, precision, threads, lambda _: random_ids(checkpoint, 99, 128))


def read(backend, ids):
    return backend.forward([Segment(0, 0, ids, len(ids))])


@given(configs())
def test_every_config(config):
    checkpoint = random_checkpoint(**config)
    expected = plain_logits(checkpoint, ids := random_ids(checkpoint))
    np.testing.assert_allclose(read(open_backend(checkpoint), ids).array(), expected, atol=5e-5)
    error = read(open_backend(checkpoint, "int8"), ids).array() - expected
    assert np.sqrt(np.mean(error**2)) < 0.05 * max(1, expected.std())


@both_precisions
@pytest.mark.parametrize("config", [{"head_dim": 35}, {"head_dim": 34, "n_kv_heads": 1, "positions": "rotary"}])
def test_results_do_not_depend_on_pieces_neighbours_or_threads(precision, config):
    checkpoint = random_checkpoint(context_length=600, emb_dim=70, vocab_size=700, **config)
    ids, other = random_ids(checkpoint), random_ids(checkpoint, 1)
    whole = read(open_backend(checkpoint, precision, threads=1), ids)
    expected, scores = whole.array(), whole.score(other)
    backend, start = open_backend(checkpoint, precision, threads=3), 0
    for size in 1, 1, 5, 7, 49, 1, 64, 1, 130, 341:  # across tiles, panels and pages
        stop = start + size
        backend.forward([Segment(1, start, other[start:stop], 0)])  # as a rejected draft leaves behind
        pair = backend.forward([Segment(0, start, other[start:stop], 1), Segment(1, start, ids[start:stop], size)])
        mine = pair.select(range(1, size + 1))
        np.testing.assert_array_equal(mine.array(), expected[start:stop])
        np.testing.assert_array_equal(mine.score(other[start:stop]).logprobs, scores.logprobs[start:stop])
        backend.copy(1, 2, start)
        np.testing.assert_array_equal(backend.forward([Segment(2, start, [ids[start]], 1)]).array()[0], expected[start])
        start = stop


@both_precisions
@pytest.mark.parametrize("vocabulary", [50, 1030, 9001])
def test_reductions_agree_with_the_whole_rows(precision, vocabulary):
    checkpoint = random_checkpoint(vocab_size=vocabulary, emb_dim=128, context_length=100, head_bias=True)
    targets, mask = random_ids(checkpoint, 1), np.arange(vocabulary) % 3 == 0
    logits = read(open_backend(checkpoint, precision), random_ids(checkpoint))
    rows, scores = logits.array(), logits.score(targets, mask)
    logprobs, chosen = log_softmax(rows), (np.arange(100), targets)
    np.testing.assert_allclose(scores.logprobs, logprobs[chosen], atol=1e-5)
    np.testing.assert_allclose(scores.entropies, -(np.exp(logprobs) * logprobs).sum(1), atol=1e-5)
    np.testing.assert_allclose(scores.marked, np.log(np.exp(logprobs)[:, mask].sum(1)), atol=1e-5)
    np.testing.assert_array_equal(scores.ranks, 1 + (rows > rows[chosen][:, None]).sum(1))

    found = []
    for row, (ids, values, _) in zip(rows, logits.shortlists([Wish()] * 100), strict=True):
        np.testing.assert_array_equal(values, row[ids])
        assert (np.diff(ids) > 0).all()
        found.append(np.isin(np.argsort(-row)[:SHORTLIST], ids).mean())
    screened = precision == "int8" and vocabulary == 9001
    assert np.mean(found) > 0.995 if screened else min(found) == 1  # these rows are flat, the hardest kind


def test_a_shortlist_holds_what_was_wished_for():
    checkpoint = random_checkpoint(vocab_size=5000, context_length=20)
    logits, rng = read(open_backend(checkpoint), random_ids(checkpoint)), np.random.default_rng(0)
    keys, rows = (rng.integers(2**64, size=20, dtype=np.uint64) | 1).tolist(), logits.array()
    wishes = [Wish(np.argsort(-row)[::100], 0.9, key, True) for row, key in zip(rows, keys, strict=True)]
    for row, wish, (ids, values, unlisted) in zip(rows, wishes, logits.shortlists(wishes), strict=True):
        np.testing.assert_array_equal(values, row[ids])
        row[wish.named] = -np.inf
        weights = np.exp((row.astype(np.float64) - row.max()) / 0.9)
        lucky = 1 - token_numbers(5000) * wish.key / 2**64 < 0.999 * LUCK * weights / weights.sum()
        assert {*wish.named, *np.argsort(-row)[:SHORTLIST], *np.flatnonzero(lucky)} <= {*ids}
        assert len(ids) < 250
        weights[ids] = 0
        np.testing.assert_allclose(unlisted, [weights[row > bar].sum() for bar in [-np.inf, *values]], rtol=1e-4)


def test_a_uniform_model_keeps_all_its_ties():
    checkpoint = random_checkpoint(vocab_size=3000)
    checkpoint.tensors["out_head.weight"].read().fill(0)
    assert read(open_backend(checkpoint), [1]).shortlists([Wish()])[0].ids.tolist() == list(range(3000))


@pytest.mark.parametrize("segment", [Segment(0, 60, [1] * 5, 1), Segment(0, 0, [-1], 1), Segment(0, 0, [1], 2)])
def test_kernels_are_not_given_what_does_not_fit(segment):
    with pytest.raises(IndexError):
        open_backend(random_checkpoint()).forward([segment])


@both_precisions
def test_an_overflow_in_one_sequence_harms_no_other(precision):
    backend = open_backend(random_checkpoint(emb_dim=70, head_dim=35, qk_norm=True), precision)
    expected = read(backend, [1, 2, 3]).array()
    spoiled = Segment(1, 0, list(range(40)), 1, [Hook("residual", 0, lambda _, x: x.fill(np.nan))])
    np.testing.assert_array_equal(backend.forward([spoiled, Segment(0, 0, [1, 2, 3], 3)]).array()[1:], expected)
    np.testing.assert_array_equal(backend.forward([Segment(1, 0, [1, 2, 3], 3)]).array(), expected)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_weights_give_float32s_bits_from_half_the_bytes(dtype, tied):
    narrow = random_checkpoint(0, dtype, emb_dim=200, hidden_dim=600, vocab_size=700, tie_weights=tied, gated=True)
    narrow.tensors["trf_blocks.0.ff.up.weight"].read()[:9] /= 2**14  # subnormal in float16
    wide = replace(narrow, tensors={name: replace(one, dtype="float32") for name, one in narrow.tensors.items()})
    ids, (narrow, wide) = random_ids(narrow), map(open_backend, (narrow, wide))
    np.testing.assert_array_equal(read(narrow, ids).array(), read(wide, ids).array())
    assert narrow.weights.size < 0.55 * wide.weights.size or (dtype == np.float16 and not target.HALF_FLOATS)


def test_the_draft_models_cache_follows_the_exact_one(monkeypatch):
    monkeypatch.setattr("glassgpt.cpu.backend.DRAFT_FROM", 0)
    checkpoint = random_checkpoint(context_length=300, emb_dim=72, n_heads=4, n_kv_heads=2, positions="rotary")
    backend, ids, other = open_backend(checkpoint), random_ids(checkpoint), random_ids(checkpoint, 1)
    backend.calibrate()

    def check(text):
        drafted = backend.drafter().forward([Segment(0, len(text) - 1, text[-1:], 1)]).array()[0]
        assert np.abs(drafted - plain_logits(checkpoint, text)[-1]).max() < 0.15

    backend.forward([Segment(0, 0, ids[:200], 0), Segment(1, 0, other[:200], 0)])
    check(ids[:201])
    check([*ids[:201], 7])
    backend.forward([Segment(0, 3, other[3:150], 0)])
    check(ids[:3] + other[3:151])
    backend.copy(1, 0, 180)
    check(other[:181])
    backend.release(0)
    backend.forward([Segment(0, 0, ids[:9], 0)])
    check(ids[:10])
