"""Shortlists must give the text that whole rows give."""

import pytest
from support import tiny_model

from glassgpt.cpu.logits import CpuLogits
from glassgpt.decoding.sampling import Sampling
from glassgpt.tokenizer import Tokenizer

LETTERS = [chr(0x4E00 + i) for i in range(5000)]  # enough that a shortlist is far from all
BIAS = {7: 6.0, 8: -100.0, 4999: 5.0}
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": -3.0, "frequency_penalty": 0.5, "logit_bias": BIAS}
WIDE_THEN_NARROW = f"([{LETTERS[0]}-{LETTERS[3999]}][{LETTERS[0]}-{LETTERS[999]}]{LETTERS[5]})+"
SHORT = [
    {"top_k": None},
    {"top_k": None, "temperature": 0.2},
    {"top_k": None, "temperature": 3},
    {"top_k": None, "top_p": 0.5},
    {"top_k": None, "top_p": 0.95, "temperature": 1},
    {"top_k": None, "logit_bias": BIAS},
    {"top_k": None, **PENALTIES},
    {"top_k": 64, "top_p": 0.3, "min_p": 0.2, **PENALTIES},
    {"temperature": 0, **PENALTIES},
    {"regex": WIDE_THEN_NARROW},
    {"regex": WIDE_THEN_NARROW, "top_k": None, **PENALTIES},
]
WHOLE = [
    {"top_k": 65},
    {"top_k": None, "min_p": 0.01},
    {"top_k": None, "top_p": 0.1},
    {"top_k": None, "temperature": 1e20},
    {"top_k": None, "top_p": 0.9, **PENALTIES},
    {"top_k": None, "top_p": 0.9, "regex": WIDE_THEN_NARROW},
]


@pytest.fixture(scope="module")
def models(load_drafted):
    tokenizer = Tokenizer.from_characters(LETTERS)
    plain = tiny_model(tokenizer=tokenizer, load={"drafts": False})
    drafted = load_drafted(tokenizer)
    drafted.scheduler.calibrate()
    return plain, drafted


@pytest.mark.parametrize("settings", SHORT + WHOLE)
def test_shortlists_give_the_text_of_whole_rows(models, monkeypatch, settings):
    def texts(lm, **options):
        sampling = Sampling(40, seed=1, **settings)
        return list(lm.run(lm.prepare([1, 2, 3], sampling, choice=i, **options) for i in range(8)))

    expected = texts(models[0], alternatives=0)  # log-probabilities need whole rows
    if settings in SHORT:
        monkeypatch.setattr(CpuLogits, "array", None)
    kept = models[1].activity.drafts_kept
    assert [texts(lm) for lm in models] == [expected] * 2
    assert models[1].activity.drafts_kept - kept > 150
