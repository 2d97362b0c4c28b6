import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassgpt import GlassGPTError
from glassgpt.decoding.noise import Noise, gumbel
from glassgpt.decoding.penalties import Penalties
from glassgpt.decoding.sampling import Sampling
from glassgpt.decoding.text import TextStream

HALVES = np.log(np.array([0.5, 0.25, 0.125, 0.125], np.float32))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_p": 0.75}, 2),
        ({"top_p": 0.76}, 3),
        ({"top_p": 0}, 1),
        ({"top_p": 1}, 4),
        ({"top_k": 3}, 4),
        ({"top_k": 10**9}, 4),
        ({"min_p": 0.5}, 2),
        ({"temperature": 1e-30}, 1),
    ],
)
def test_what_is_kept(settings, kept):
    chances = Sampling(**{"temperature": 1, "top_k": None} | settings).probabilities(HALVES)
    assert np.flatnonzero(chances).tolist() == list(range(kept))
    assert chances.sum() == pytest.approx(1)


@given(st.integers(0, 999), st.floats(0.2, 3), st.integers(1, 300), st.floats(0.05, 0.99), st.floats(0, 0.3))
def test_the_same_distribution_as_transformers(seed, temperature, top_k, top_p, min_p):
    import torch
    from transformers import generation

    row, prompt, generated = np.random.default_rng(seed).normal(0, 3, 200).astype(np.float32), [3, 5, 5], [7, 3]
    expected = torch.tensor(row)[None]
    for step in (
        generation.SequenceBiasLogitsProcessor({(5,): 4.0}),
        generation.RepetitionPenaltyLogitsProcessor(1.3),
        generation.TemperatureLogitsWarper(temperature),
        generation.TopKLogitsWarper(top_k),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ):
        expected = step(torch.tensor([prompt + generated]), expected)
    sampling = Sampling(1, temperature, top_k, top_p, min_p, 1.3, logit_bias={5: 4})
    penalties = Penalties(sampling, prompt, 200)
    penalties.append(generated[1])
    found = sampling.probabilities(penalties.apply(np.arange(200), row, drafts=generated[:1]))
    np.testing.assert_allclose(found, expected.softmax(-1)[0], atol=1e-5)


@pytest.mark.parametrize("written", range(4))
def test_presence_and_frequency_penalties_count_generated_tokens_and_drafts_only(written):
    penalties, tokens = Penalties(Sampling(presence_penalty=1, frequency_penalty=0.5), [0], 3), [1, 2, 2]
    for token in tokens[:written]:
        penalties.append(token)
    assert penalties.apply(np.arange(3), np.zeros(3, np.float32), tokens[written:]).tolist() == [0, -1.5, -2]


def test_a_penalty_keeps_no_more_for_a_longer_text():
    penalties, sizes = Penalties(Sampling(repetition_penalty=1.2), [0], 50), []
    for length in 1000, 10_000:
        for i in range(length):
            penalties.append(i % 50)
        sizes.append(len(pickle.dumps(penalties)))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"temperature": float("inf")},
        {"seed": -1},
        {"seed": 2**64},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"max_tokens": -1},
        {"repetition_penalty": 0},
        {"stop": ""},
        {"stop": [1]},
        {"logit_bias": [1]},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(GlassGPTError, match=next(iter(settings))):
        Sampling(**settings)


def test_noise_is_gumbel_and_independent():
    flat = np.arange(40), np.zeros(40)
    noise = np.array([Noise(seed, [token], 40).add_to(flat)[1] for seed in range(100) for token in range(100)])
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert noise.var() == pytest.approx(np.pi**2 / 6, abs=0.02)
    assert np.abs(np.corrcoef(noise.T) - np.eye(40)).max() < 0.045  # 4.5 standard errors
    for lag in 1, 100:  # another prompt of the same length, and the next seed
        assert abs(np.corrcoef(noise[lag:].ravel(), noise[:-lag].ravel())[0, 1]) < 0.007


@pytest.mark.parametrize("spread", [0.5, 2, 4])
def test_the_winner_is_always_a_contender(spread):
    ids, weights = np.arange(5000), np.random.default_rng(0).normal(0, spread, 5000)
    for seed in range(300):
        noise = Noise(seed, [1], 5000)
        kept, scores = noise.add_to((ids, weights))
        assert kept[scores.argmax()] == (weights + gumbel(noise.numbers * noise.multiplier())).argmax()


def test_noise_follows_the_tokens_however_they_came():
    written = Noise(1, [4], 9)
    written.append(5)
    assert written.multiplier([6]) == Noise(1, [4, 5, 6], 9).multiplier() != Noise(1, [3, 5, 6], 9).multiplier()


@given(st.text("ab€", max_size=20), st.lists(st.text("ab€", min_size=2, max_size=4), max_size=1), st.integers(1, 5))
def test_a_stream_gives_the_text_before_its_stop(text, stops, size):
    stream, data, pieces = TextStream(stops), text.encode(), []
    for start in range(0, len(data), size):
        if not stream.stopped:
            pieces.append(stream.add(data[start : start + size], final=start + size >= len(data)))
    assert "".join(pieces) == (text.split(stops[0])[0] if stops else text)
