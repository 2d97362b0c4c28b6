import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import glassgpt
from glassgpt.checkpoint.hub import SHORT_NAMES

PROMPTS = "Every effort moves you", "The committee met on Tuesday to", "def parse(line):", "She had never seen the sea"


def log_softmax(logits):
    return torch.as_tensor(logits).log_softmax(-1)


@pytest.fixture(scope="module")
def text(gpt2):
    """1,024 tokens of varied text that neither model was calibrated on."""
    written = gpt2.generate_batch(PROMPTS, 256, temperature=1, seed=99, ignore_eos=True)
    return [token for result in written for token in result.ids]


@pytest.mark.parametrize("name", ["gpt2", "distilgpt2"])
def test_against_transformers(name, text):
    theirs, ours = AutoModelForCausalLM.from_pretrained(SHORT_NAMES[name]), glassgpt.load(name, device="cpu")
    with torch.no_grad():
        expected = log_softmax(theirs(torch.tensor([text])).logits[0])
    for length in 1, 2, 65, 1024:
        assert (log_softmax(ours.logits(text[:length])) - expected[:length]).abs().max() < 0.001
    prompt = ours.encode(PROMPTS[1])
    greedy = theirs.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    assert ours.generate(prompt, 24, temperature=0).ids == greedy.tolist()

    rounded = log_softmax(glassgpt.load(name, "int8").logits(text))
    assert (expected.exp() * (expected - rounded)).sum(-1).mean() <= 0.002
    assert (expected.argmax(-1) == rounded.argmax(-1)).float().mean() >= 0.97


def test_the_cat_sat(gpt2):
    top = [(token.text, round(100 * token.probability, 1)) for token in gpt2.predict("The cat sat", 3).top]
    assert top == [(" on", 22.4), (" in", 13.2), (" down", 7.3)]


def test_a_short_prompt_beside_a_long_one(gpt2, text):
    short, _ = gpt2.generate_batch(["This is", text[:300]], 8, temperature=0)
    assert short == gpt2.generate("This is", 8, temperature=0)
    assert short.text.startswith(" a ")


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": None, "temperature": 1, "top_p": 0.9}])
def test_one_seed_one_text(precision, settings):
    settings = settings | {"max_tokens": 48, "seed": 7, "ignore_eos": True}
    plain, drafted = (glassgpt.load("gpt2", precision, "cpu", n, drafts=n == 2) for n in (1, 2))
    controller = drafted.scheduler.drafting.controller  # it would follow the clock
    controller.model_length, controller.price_of_a_row = lambda *_: 5, lambda _: 0.0
    expected = plain.generate_batch(PROMPTS[:2], **settings)
    assert [drafted.generate(prompt, **settings) for prompt in PROMPTS[:2]] == expected
    assert drafted.generate_batch(PROMPTS[:3], **settings)[:2] == expected
    assert drafted.scheduler.drafts_kept > 20


def test_the_screened_head_finds_int8s_likeliest_tokens(text):
    lm = glassgpt.load("gpt2", "int8")
    logits = lm.backend.forward([glassgpt.backend.Segment(0, 0, text[:200], 200)])
    pairs = zip(logits.array(), logits.shortlists([glassgpt.backend.Wish()] * 200), strict=True)
    found = np.array([np.isin(np.argsort(-row)[:50], ids) for row, (ids, _, _) in pairs])
    assert found[:, :10].all()
    assert found.mean() > 0.999
