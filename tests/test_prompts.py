import warnings

import numpy as np
import pytest
from chatting import SMOL, conversation, save_chat_model, worded
from support import ALPHABET, tiny_model
from tokenizers.processors import TemplateProcessing

import glassgpt
from glassgpt import GlassGPTError, GlassGPTWarning
from glassgpt.template import DEFAULT_TEMPLATE, apply_template
from glassgpt.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return glassgpt.load(save_chat_model(tmp_path_factory.mktemp("chat")))


def test_messages_go_wherever_a_prompt_goes(chatty):
    messages, text = conversation("Hi", "Yo", "Bye", system="S"), worded("Hi", "Yo", "Bye", system="S")
    for call in (
        chatty.encode,
        chatty.logits,
        lambda prompt: chatty.predict(prompt).probabilities,
        lambda prompt: chatty.predict(prompt, choices=["no", "yes"]).probabilities,
        lambda prompt: chatty.generate(prompt, seed=1).ids,
        lambda prompt: chatty.generate_batch([prompt, prompt], seed=1)[1].ids,
        lambda prompt: list(chatty.stream(prompt, seed=1)),
        lambda prompt: chatty.score("Fine", prompt=prompt).logprobs,
        lambda prompt: chatty.inspect(prompt).hidden_states,
        lambda prompt: chatty.activations([prompt], "neurons", 1)[0],
        lambda prompt: chatty.patch(prompt, prompt, "a").effects,
    ):
        np.testing.assert_array_equal(call(messages), call(text))


def test_a_model_without_a_template_refuses_messages(tiny):
    with pytest.raises(GlassGPTError, match="no template"):
        tiny.generate(conversation("Hi"))


def test_a_bare_prompt_gets_one_hint(tmp_path, tiny):
    lm = glassgpt.load(save_chat_model(tmp_path))
    with warnings.catch_warnings(record=True, action="always", category=GlassGPTWarning) as caught:
        for prompt in conversation("Hi"), worded("Hi"), [1, 2]:
            lm.generate(prompt, 1)
        tiny.generate("Hi", 1)
        assert not caught
        lm.generate("Hi", 1)
        lm.generate("Ho", 1)
    assert ["give it messages" in str(one.message) for one in caught] == [True]


def test_a_broken_template_matters_only_to_messages(tmp_path, tiny):
    lm = glassgpt.load(save_chat_model(tmp_path, "{% if %}"))
    assert lm.generate("Hi", seed=1) == tiny.generate("Hi", seed=1)
    with pytest.raises(GlassGPTError, match="chat template cannot be read"):
        lm.generate(conversation("Hi"))


def test_a_model_tuned_on_instructions_takes_messages(gpt2):
    from dataclasses import replace

    lm = glassgpt.Model(replace(gpt2.checkpoint, template=DEFAULT_TEMPLATE), gpt2.backend, drafts=False)
    prompt = apply_template(lm.checkpoint.template, "Name a river.")
    assert lm.encode(conversation("Name a river.")) == lm.encode(prompt)
    assert (lm.is_bare("Name a river."), lm.is_bare(prompt)) == (True, False)


def test_the_beginning_token_comes_once_and_survives_cutting():
    inner, bos = Tokenizer.from_characters([*ALPHABET[:-1], "<s>"]).inner, len(ALPHABET) - 1
    inner.add_special_tokens(["<s>"])
    inner.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    lm = tiny_model(tokenizer=Tokenizer(inner), load={"context": 4})
    assert lm.window("ab") == lm.window("<s>ab") == lm.window("ab", bos=True) == ([bos, 0, 1], 0)
    assert lm.window("a" * 200_000 + "bcd") == ([bos, 1, 2, 3], 200_000)
    assert lm.window("") == ([bos], 0)
    assert lm.window([0, 1]) == ([0, 1], 0)


def test_bos_puts_end_of_text_first_once_and_it_survives_cutting(tiny):
    end = tiny.tokenizer.start_id
    assert tiny.window("ab", bos=True) == tiny.window([end, 0, 1], bos=True) == ([end, 0, 1], 0)
    assert tiny.window("b" + "a" * 70, bos=True) == ([end] + [0] * 63, 8)


def test_smollm2_answers_as_in_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    messages = conversation("Name a river.", "The Nile.", "And one in Europe? One sentence.", system="Be brief.")
    inputs = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    *expected, end = model.generate(**inputs, max_new_tokens=60, do_sample=False)[0].tolist()
    lm = glassgpt.load(SMOL, drafts=False)
    result = lm.generate(messages, 60, temperature=0)
    assert (lm.encode(messages) + result.ids, result.finish_reason) == (expected, "stop")
    assert end == lm.chat_template.end_id
