"""The back end as users reach it, against transformers and the plain greedy loop."""

import numpy as np
import pytest
import torch
from support import character_tokenizer, random_module
from transformers import GPT2LMHeadModel

import glassgpt
from glassgpt.checkpoint import hub
from glassgpt.nn import generate_text_simple

DEVICE = "cuda" if torch.cuda.is_available() else "torch-cpu"
TEXT = (
    "The keeper of the lighthouse counted {} steps on the way up and one fewer on the way down. She wrote both numbers "
    "in the log, under the weather, and asked the mainland for lamp oil, a café's worth of coffee and a new ruler.\n"
)


@pytest.mark.parametrize("name", ["gpt2", "distilgpt2"])
def test_a_real_model_agrees_with_transformers(name):
    lm = glassgpt.load(name, device=DEVICE)
    theirs = GPT2LMHeadModel.from_pretrained(hub.download(name)).eval().requires_grad_(False)
    ids = lm.encode("".join(TEXT.format(7 * number) for number in range(25)))[:1024]
    assert len(ids) == 1024

    rows = [0, 1, 16, 17, 127, 128, 511, 512, 1022, 1023]
    expected = theirs(torch.tensor([ids]), logits_to_keep=torch.tensor(rows)).logits[0].log_softmax(-1)
    for row, logprobs in zip(rows, expected, strict=True):  # each call goes on from the cache that the last one left
        np.testing.assert_allclose(np.log(lm.predict(ids[: row + 1]).probabilities), logprobs, atol=1e-3, rtol=0)

    written = lm.generate(ids[:9], 12, temperature=0).ids
    greedy = theirs(torch.tensor([ids[:9] + written[:-1]]), logits_to_keep=12).logits[0].argmax(-1)
    assert written == greedy.tolist()


def test_more_prompts_than_slots_each_get_the_plain_loops_text():
    module = random_module()
    lm = glassgpt.load(module, device=DEVICE, tokenizer=character_tokenizer())
    random = np.random.default_rng(0)
    opening = [3, 1, 4, 1, 5, 9]
    prompts = [opening[: i % 7] + random.integers(60, size=1 + i % 23).tolist() for i in range(lm.backend.slots + 8)]
    results = lm.generate_batch(prompts, 10, temperature=0, ignore_eos=True)
    expected = [generate_text_simple(module, torch.tensor([prompt]), 10, 64)[0, -10:].tolist() for prompt in prompts]
    assert [result.ids for result in results] == expected
