import json
import math
import re
from functools import partial

import numpy as np
import pytest
from pandas import DataFrame
from plain_model import plain_logprobs
from support import character_tokenizer, random_module

from glassgpt import Edit, GlassGPTError
from glassgpt.decoding.sampling import Sampling


@pytest.mark.parametrize("prompt", [[-1], [71], [2**63], [1.5], [True], [[1]], None, b"ab", np.array([1.0])])
def test_bad_ids_never_reach_a_kernel(tiny, prompt):
    for call in tiny.logits, tiny.predict, tiny.generate, tiny.stream, tiny.score, tiny.inspect:
        with pytest.raises(GlassGPTError, match="token id"):
            call(prompt)


def test_a_bias_for_a_token_that_does_not_exist(tiny):
    with pytest.raises(GlassGPTError, match="token id"):
        tiny.generate("a", logit_bias={71: 1})


def test_a_long_prompt_is_cut_and_says_so(tiny):
    assert tiny.predict("a" * 70).dropped == tiny.generate("a" * 70, 1).dropped == 6
    with pytest.warns(UserWarning, match="first 6 tokens"):
        assert tiny.logits("a" * 70).shape == (64, 71)


def test_a_long_text_is_encoded_in_pieces_with_the_same_ids(gpt2):
    text = "It's 12 o'clock,  said the 猫.\n\n" * 6000
    ids = gpt2.tokenizer.encode(text)
    assert gpt2.encode(text) == ids
    assert gpt2.window(text) == (ids[-1024:], len(ids) - 1024)


def test_predict(tiny):
    result, logits = tiny.predict("Hello", top=1000), tiny.logits("Hello")[-1]
    np.testing.assert_allclose(result.probabilities, np.exp(logits) / np.exp(logits).sum(), atol=1e-6)
    assert [token.id for token in result.top] == np.argsort(-logits).tolist()


def chance(logprobs_of, prompt, text):
    """The probability of a whole string, from a plain forward pass."""
    ids = character_tokenizer().encode(prompt + text)
    logprobs = logprobs_of(ids)
    return math.exp(sum(logprobs[i - 1, ids[i]] for i in range(len(prompt), len(ids))))


def test_choices_are_whole_strings_and_the_prompt_is_read_once(tiny):
    prompt, choices = "A prompt that no other test has given", [" and more", "x", " a"]
    before = tiny.scheduler.tokens_read
    result = tiny.predict(prompt, choices=choices)
    assert tiny.scheduler.tokens_read - before <= len(prompt) + len("".join(choices))
    expected = [chance(partial(plain_logprobs, tiny), prompt, choice) for choice in choices]
    np.testing.assert_allclose(result.probabilities, expected, rtol=1e-3)
    assert [(one.id, one.text) for one in result.top] == [(i, choices[i]) for i in np.argsort(expected)[::-1]]


def test_a_choice_may_finish_the_prompts_last_token(gpt2):
    spaced = gpt2.predict("She opened the ", choices=["door"]).top[0].probability
    assert spaced == pytest.approx(gpt2.predict("She opened the").probabilities[gpt2.encode(" door")[0]], rel=1e-4)


@pytest.mark.parametrize("choices", ["yes", [], [1, 2], 3, ["a", ""]])
def test_bad_choices(tiny, choices):
    with pytest.raises(GlassGPTError):
        tiny.predict("a", choices=choices)


def test_every_call_takes_edits(tiny):
    import torch

    push, module = np.linspace(-3, 3, 32, dtype=np.float32), random_module()
    module.trf_blocks[1].register_forward_pre_hook(lambda _, inputs: (inputs[0] + torch.tensor(push), *inputs[1:]))
    edits, ids = [Edit("residual", layer=1, add=push)], tiny.encode("Hello")
    logits = module(torch.tensor([ids]))[0].detach()
    assert np.abs(logits.numpy() - tiny.logits("Hello")).max() > 0.5

    np.testing.assert_allclose(tiny.logits("Hello", edits=edits), logits, atol=1e-4)
    np.testing.assert_allclose(tiny.inspect("Hello", edits=edits).logits, logits, atol=1e-4)
    np.testing.assert_allclose(tiny.predict("Hello", edits=edits[0]).probabilities, logits[-1].softmax(-1), atol=1e-5)
    whole = pytest.approx(chance(lambda _: logits.log_softmax(-1), "He", "llo"), rel=1e-3)
    assert tiny.predict("He", choices=["llo"], edits=edits).top[0].probability == whole
    assert np.exp(tiny.score("llo", prompt="He", edits=edits).totals.logprob) == whole

    for _ in range(8):
        ids.append(int(module(torch.tensor([ids]))[0, -1].argmax()))
    greedy = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    assert [one.ids for one in tiny.generate_batch(["Hello"] * 2, edits=iter(edits), **greedy)] == [ids[5:]] * 2
    assert "".join(tiny.stream("Hello", edits=edits, **greedy)) == tiny.tokenizer.decode(ids[5:])
    assert tiny.generate("Hello", **greedy).ids != ids[5:]


def test_a_negative_position_counts_from_the_end_of_the_prompt_with_choices_too(tiny):
    edit = Edit("residual", layer=1, positions=-1, set=np.linspace(-3, 3, 32))
    expected = tiny.predict("Hello", edits=edit).probabilities[tiny.encode("x")[0]]
    assert tiny.predict("Hello", choices=["x", "yz"], edits=edit).probabilities[0] == pytest.approx(expected, rel=1e-4)


def test_a_regex_and_a_schema(tiny):
    assert re.fullmatch("[0-9]{3} [a-c]", tiny.generate("Code", regex="[0-9]{3} [a-c]", seed=1).text)
    schema = {"type": "integer", "minimum": 700, "maximum": 720}
    assert json.loads(tiny.generate("JSON", schema=schema, seed=1).text) in range(700, 721)


def test_a_stream_ends_with_generates_result(tiny):
    stream, whole = tiny.stream("Hello", 20, seed=3), tiny.generate("Hello", 20, seed=3)
    assert stream.finish_reason is None
    assert ("".join(stream), stream.result) == (whole.text, whole)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_stream_that_is_given_up_stops(tiny, how):
    stream = tiny.stream("Hello", 10**6, ignore_eos=True)
    next(stream)
    if how == "close":
        stream.close()
        assert list(stream) == []
    else:
        del stream
    tiny.step()
    assert not tiny.busy


def test_streams_can_be_run_lazily_or_stepped(tiny):
    sampling, prompts = Sampling(6, seed=2), ["a", "bc", "def"]
    expected = tiny.generate_batch(prompts, 6, seed=2)
    endless = tiny.run(tiny.prepare(prompts[i % 3], sampling) for i in range(10**9))
    assert [next(endless) for _ in prompts] == expected
    del endless
    streams = [tiny.prepare(prompt, sampling) for prompt in prompts]
    tiny.start(streams)
    while tiny.busy:
        tiny.step()
    assert [stream.result for stream in streams] == expected
    assert tiny.activity.running == tiny.activity.waiting == 0


@pytest.mark.parametrize("one", ["abc", [{"role": "user", "content": "a"}], {"a": 1}, None, DataFrame({"text": ["a"]})])
def test_one_prompt_is_not_taken_for_many(tiny, one):
    for call in tiny.generate_batch, tiny.score_batch, lambda prompts: tiny.activations(prompts, "residual"):
        with pytest.raises(GlassGPTError, match="takes a list"):
            call(one)


def test_an_unknown_setting_is_named_with_the_nearest(tiny):
    for call, prompt in (tiny.generate, "a"), (tiny.stream, "a"), (tiny.generate_batch, ["a"]):
        with pytest.raises(GlassGPTError, match="no setting 'max_new_tokens'; did you mean `max_tokens`"):
            call(prompt, max_new_tokens=3)
    with pytest.raises(GlassGPTError, match="no setting 'windows'; did you mean `window`"):
        tiny.score_batch(["a"], windows=3)
