"""Tokens drawn on the device, several steps at a time, against the sampler's."""

import numpy as np
import pytest
import torch
from backends import devices
from hypothesis import given, settings
from hypothesis import strategies as st
from support import character_tokenizer, random_module

import glassgpt
from glassgpt.backend import token_numbers
from glassgpt.decoding.noise import Noise
from glassgpt.decoding.sampling import Sampling
from glassgpt.errors import GlassGPTError
from glassgpt.torch_backend.drawing import candidates_for, draw, write_orders

samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-6, 0.5, 1, 30]),
    top_k=st.sampled_from([None, 1, 3, 50, 64, 65, 1000]),
    top_p=st.sampled_from([None, 0, 0.3, 0.9, 1]),
    min_p=st.sampled_from([None, 0.05, 1]),
)


@devices
@settings(max_examples=200)
@given(st.lists(samplings, min_size=1, max_size=3), st.sampled_from([2, 70, 300]), st.booleans(), st.integers(0, 999))
def test_a_draw_is_the_samplers_or_is_left_to_it(device, batch, size, tied, seed):
    logits = np.random.default_rng(seed).normal(-100, 2, (len(batch), size)).astype(np.float32)
    if tied and all(one.top_p is None for one in batch):
        logits = logits.round()
    else:
        tied = False
    noises = [Noise(seed, [row], size) for row in range(len(batch))]
    filters = [one.filters(size) for one in batch]
    orders = write_orders(filters, len(batch))
    orders.view(np.uint64)[:, 0] = [noise.multiplier() for noise in noises]
    inputs = (torch.tensor(array, device=device) for array in (logits, token_numbers(size).view(np.int64), orders))
    drawn = draw(*inputs, candidates_for(filters, size)).T.tolist()
    for sampling, noise, row, (token, sure) in zip(batch, noises, logits, drawn, strict=True):
        ids, scores = noise.add_to(sampling.filter(np.arange(size), row))
        assert token == ids[scores.argmax()] if sure else tied


def load_both(device, module):
    """The CPU engine, and a back end that draws by itself."""
    names = "cpu", device.replace("cpu", "torch-cpu")
    reference, lm = (glassgpt.load(module, device=name, tokenizer=character_tokenizer()) for name in names)
    lm.backend.most_steps = 16
    return reference, lm


@devices
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0, "ignore_eos": True}, {"top_k": 0, "top_p": 0.8, "stop": "e"}, {"presence_penalty": 1}],
)
def test_a_seed_gives_the_cpu_engines_text_in_fewer_steps(device, options):
    reference, lm = load_both(device, random_module())
    prompts = ["The owl", "A", "A long way from here, " * 2]  # 90 tokens outgrow the context
    expected, written = (model.generate_batch(prompts, 90, seed=1, **options) for model in (reference, lm))
    assert [(one.ids, one.text, one.finish_reason) for one in written] == [
        (one.ids, one.text, one.finish_reason) for one in expected
    ]
    assert (lm.scheduler.batch.steps < max(len(one.ids) for one in written)) == ("presence_penalty" not in options)
    assert "".join(lm.stream(prompts[0], 90, seed=1, **options)) == expected[0].text
    follow_up = lm.encode(prompts[1]) + expected[1].ids[:40]  # read from the cache that those steps left
    np.testing.assert_allclose(*(model.predict(follow_up).probabilities for model in (lm, reference)), atol=1e-5)


@devices
def test_ties_beyond_the_candidates_are_the_samplers_to_settle(device):
    module = random_module(vocab_size=128)
    module.out_head.weight.data.zero_()
    reference, lm = (glassgpt.load(module, device=name) for name in ("cpu", device.replace("cpu", "torch-cpu")))
    lm.backend.most_steps = 16
    assert lm.generate([1], 30, seed=0).ids == reference.generate([1], 30, seed=0).ids


@devices
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_stop_being_finite_are_an_error(device, temperature):
    _, lm = load_both(device, random_module())
    lm.backend.model.pos_emb.weight[5] = torch.nan
    with pytest.raises(GlassGPTError, match="not finite"):
        lm.generate("Hi", 20, temperature=temperature, seed=0, ignore_eos=True)
