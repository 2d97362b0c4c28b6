from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain_model import plain_logprobs
from styles import styled
from support import ALPHABET, character_tokenizer, random_module, tiny_model

import glassgpt
from glassgpt.backend import Hook
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import Sampling

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_greedy_is_the_plain_loop(device):
    import torch

    from glassgpt.nn import generate_text_simple

    expected = generate_text_simple(random_module(), torch.tensor([[1, 2, 3]]), 50, 64)[0, 3:]
    assert tiny_model(load={"device": device}).generate([1, 2, 3], 50, **GREEDY).ids == expected.tolist()


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
@pytest.mark.parametrize(("context", "length"), [(8, 7), (8, 8), (8, 9), (1, 1), (2, 5)])
def test_the_window_rule(device, context, length):
    lm = tiny_model(load={"device": device}, context_length=context, tokenizer=None)
    prompt = list(range(10, 10 + length))
    window, expected = prompt[-context:], []
    for _ in range(20):
        expected.append(int(plain_logprobs(lm, window)[-1].argmax()))
        window = window + expected[-1:]
        if len(window) > context:
            window = window[-max(1, context * 3 // 4) :]
    result = lm.generate(prompt, 20, **GREEDY)
    assert (result.ids, result.dropped, result.finish_reason) == (expected, max(0, length - context), "length")


settings = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "max_tokens": st.integers(0, 90)},
    optional={
        "temperature": st.sampled_from([0, 0.3, 1.5]),
        "top_k": st.sampled_from([None, 2, 70]),
        "top_p": st.just(0.8),
        "repetition_penalty": st.just(1.4),
        "frequency_penalty": st.just(0.5),
        "stop": st.sampled_from(["e", "ab"]),
        "ignore_eos": st.booleans(),
        "edits": st.just([glassgpt.Edit("values", 0, head=1, add=0.5)]),
    },
)


@given(st.lists(st.text("ab", max_size=70), min_size=1, max_size=6), settings)
def test_alone_batched_streamed_and_drafted_are_one_text(tiny, drafted, alone, prompts, settings):
    prompts = [*prompts, prompts[0] + "c", prompts[0]]
    expected = [alone(prompt, **settings) for prompt in prompts]
    for lm in tiny, drafted:
        assert lm.generate_batch(prompts, **settings) == expected
        assert lm.generate(prompts[0], **settings) == expected[0]
        assert "".join(lm.stream(prompts[0][:64], **settings)) == lm.generate(prompts[0][:64], **settings).text


def test_drafted_sampling_follows_predict(drafted):
    """The second token is always a checked draft. Its distribution is a sum over the first."""
    first = drafted.predict("ab").probabilities
    expected = sum(chance * drafted.predict([0, 1, token]).probabilities for token, chance in enumerate(first))
    before, draws = drafted.scheduler.drafts_proposed, 3000
    texts = (drafted.generate("ab", 3, temperature=1, top_k=None, seed=s, ignore_eos=True) for s in range(draws))
    counts = Counter(text.ids[1] for text in texts)
    assert drafted.scheduler.drafts_proposed - before == draws
    chi_square = sum((counts[token] - draws * chance) ** 2 / (draws * chance) for token, chance in enumerate(expected))
    assert chi_square < 112  # the 99.9th percentile with 70 degrees of freedom
    assert len(ALPHABET) == 71


def test_a_then_b_then_a_and_in_pieces(tiny, monkeypatch):
    a, b = "The quick brown fox", "The quick red hen"
    expected = tiny_model().logits(a)
    for prompt in a, b, a:
        tiny.generate(prompt, 5)
    np.testing.assert_array_equal(tiny.logits(a), expected)
    monkeypatch.setattr(tiny.backend, "step_tokens", 4)
    np.testing.assert_array_equal(tiny.logits(a), expected)
    assert tiny.generate(a[::-1], seed=1) == tiny_model().generate(a[::-1], seed=1)


def test_a_shared_prefix_is_read_once():
    lm = tiny_model(load={"drafts": False})
    lm.generate_batch(["x" * 40 + ending for ending in "abcde"], 1)
    assert lm.scheduler.tokens_read == 40 + 5
    lm.generate("x" * 40 + "f", 1)
    assert lm.scheduler.tokens_read == 40 + 6


def test_more_prompts_than_slots(tiny):
    prompts = [f"{i} " * (1 + i % 7) for i in range(3 * tiny.backend.slots)]
    assert tiny.generate_batch(prompts, 9, seed=3) == [tiny.generate(prompt, 9, seed=3) for prompt in prompts]


def test_an_abandoned_stream_frees_its_slot(tiny):
    stream = tiny.stream("abc", 10**9, ignore_eos=True)
    next(stream)
    del stream
    tiny.generate("abc", 2)
    assert not tiny.scheduler.busy


def test_end_of_text_stops_unless_ignored(tiny):
    end = tiny.tokenizer.eos_ids[0]
    result = tiny.generate("abc", logit_bias={end: 100})
    assert (result.text, result.ids, result.finish_reason) == ("", [], "stop")
    assert tiny.generate("abc", 2, logit_bias={end: 100}, ignore_eos=True).text == "<|endoftext|>" * 2
    assert tiny.generate("", seed=1) == tiny.generate([end], seed=1)


@pytest.mark.parametrize(
    ("stop", "text"), [("ward.\n", " for"), ("irs", " forward.\n\nThe f"), (["zz", "."], " forward")]
)
def test_stop_strings_across_and_inside_tokens(gpt2, stop, text):
    result = gpt2.generate("Every effort moves you", temperature=0, stop=stop)
    assert (result.text, result.finish_reason) == (text, "stop")
    assert "".join(gpt2.stream("Every effort moves you", temperature=0, stop=stop)) == text


@pytest.mark.parametrize(("ids", "pieces"), [([564, 250], [" ", "“"]), ([564], [" \ufffd"])])
def test_a_character_split_between_tokens(gpt2, ids, pieces):
    request = Request([0], Sampling(len(ids)), gpt2.tokenizer)
    for token in ids:
        request.append(token)
    assert request.pieces == pieces


def test_padding_rows_keep_their_probability_and_spell_nothing():
    module = random_module(vocab_size=50304, head_bias=True)
    module.out_head.bias.data[50300] = 100
    lm = glassgpt.load(module)
    assert lm.predict("Hi").probabilities[50300] == pytest.approx(1)
    result = lm.generate("Hi", 3, seed=0)
    assert (result.ids, result.text) == ([50300] * 3, "")


def test_overflowing_weights_are_an_error_not_nan():
    module = random_module()
    module.out_head.weight.data.fill_(3e38)
    lm = glassgpt.load(module, tokenizer=character_tokenizer())
    for call in lm.predict, lm.generate:
        with pytest.raises(glassgpt.GlassGPTError, match="not finite"):
            call("abc")


def test_different_prompts_draw_independently_under_one_seed():
    module = random_module()
    module.out_head.weight.data.zero_()  # every token is as likely, so only the noise decides
    lm = glassgpt.load(module, tokenizer=character_tokenizer())
    texts = lm.generate_batch([[token, 1] for token in range(64)], 1, seed=1, top_k=None, ignore_eos=True)
    assert len({text.ids[0] for text in texts}) > 30  # 42 are expected of 71


def test_a_beginning_token_survives_sliding():
    tokenizer = styled("llama3")
    lm = tiny_model(tokenizer=tokenizer, context_length=8)
    window, expected = tokenizer.begin(tokenizer.encode("The owl")), []
    for _ in range(20):
        expected.append(int(plain_logprobs(lm, window)[-1].argmax()))
        window = window + expected[-1:]
        if len(window) > 8:
            window = window[:1] + window[-5:]
    assert lm.generate("The owl", 20, **GREEDY).ids == expected


def test_a_steps_requests_share_one_call_of_their_reader(tiny):
    calls = []

    def reader(logits, targets):
        calls.append(targets)
        return np.split(logits.score([token for own in targets for token in own]).logprobs, len(targets))

    prompts = [[1, 2, 3, 4], [5, 6, 7, 8]]
    requests = [Request(ids, Sampling(0), tiny.tokenizer, score_from=2, reader=reader) for ids in prompts]
    for ids, request in zip(prompts, tiny.scheduler.run(requests), strict=True):
        logprobs = plain_logprobs(tiny, ids)
        np.testing.assert_allclose(request.results[0], logprobs[[1, 2], ids[2:]], atol=1e-4)
    assert calls == [[[3, 4], [7, 8]]]


def test_one_requests_error_is_its_own(tiny, alone):
    overflow = [Hook("residual", 1, lambda _, x: x.fill(np.nan))]
    bad, good = (Request([1, 2], Sampling(9, seed=1), tiny.tokenizer, hooks=hooks) for hooks in (overflow, ()))
    tiny.scheduler.submit([bad, good])
    while tiny.scheduler.busy:
        tiny.scheduler.step()
    assert bad.finish_reason == "error" and "not finite" in str(bad.error)
    assert "".join(good.pieces) == alone([1, 2], 9, seed=1).text


def test_an_edited_sequence_neither_takes_nor_leaves_a_prefix(drafted, alone):
    prompt, edits = "The quick brown fox jumps", [glassgpt.Edit("values", 0, add=3.0)]
    expected = [alone(prompt, 12, seed=1, edits=own) for own in (None, edits)]
    assert expected[0] != expected[1]
    for order in [0, 1, 0], [1, 0, 1]:
        drafted.forget()
        streams = [drafted.prepare(prompt, Sampling(12, seed=1), edits=(None, edits)[i]) for i in order]
        assert list(drafted.run(streams)) == [expected[i] for i in order]
        assert [drafted.generate(prompt, 12, seed=1, edits=(None, edits)[i]) for i in order] == [
            expected[i] for i in order
        ]
