import numpy as np
import pytest
from support import random_module

import glassgpt
from glassgpt import GlassGPTError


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


def test_a_loaded_model_is_a_copy():
    module = random_module()
    lm = glassgpt.load(module, device="torch-cpu")
    before = lm.logits([1, 2])
    module.out_head.weight.data.zero_()
    np.testing.assert_array_equal(lm.logits([1, 2]), before)
    with pytest.raises(GlassGPTError, match="without a tokenizer"):
        lm.generate("text")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "int4"}, "precision"),
        ({"device": "tpu"}, "device"),
        ({"threads": 0}, "threads"),
        ({"precision": "int8", "device": "cuda"}, "cpu only"),
        ({"precision": "bfloat16", "device": "cpu"}, "needs a GPU"),
        ({"source": 7}, "a model is"),
    ],
)
def test_bad_arguments_to_load(arguments, message):
    with pytest.raises(GlassGPTError, match=message):
        glassgpt.load(**arguments)
