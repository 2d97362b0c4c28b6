import json
import math
from dataclasses import replace
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field
from support import tiny_model
from transformers import PreTrainedTokenizerFast

import glassgpt

ASK = [{"role": "user", "content": "Why?"}]
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


class Pet(BaseModel, extra="forbid"):
    name: str = Field(max_length=4)
    kind: Literal["cat", "dog"]
    legs: int = Field(ge=0, le=8)


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def live(serve, tuned, tiny):
    lm = tiny_model(2, context_length=512, tokenizer=tuned.tokenizer)
    jinja = glassgpt.Model(replace(lm.checkpoint, chat_template=TEMPLATE), lm.backend)
    return serve({"tuned": tuned, "jinja": jinja, "tiny": tiny})


@pytest.fixture(scope="module")
def client(live):
    return live.openai()


def chat(client, messages, **options):
    return client.chat.completions.create(**{"model": "tuned", "messages": messages, "seed": 2, **options})


@pytest.mark.parametrize(
    ("turns", "prompt"),
    [
        ([("user", "Why?")], "Q: Why?\nA:"),
        ([("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])], "Q: a\nb\nA:"),
        ([("system", "Be brief."), ("user", "{input}")], "Be brief.\n\nQ: {input}\nA:"),
        ([("user", "a"), ("assistant", "b"), ("user", "c"), ("user", "d")], "Q: a\nA:b\n\nQ: c\n\nd\nA:"),
    ],
)
def test_messages_are_worded_by_the_template(client, tuned, turns, prompt):
    result = chat(client, [{"role": role, "content": content} for role, content in turns], max_completion_tokens=20)
    assert result.choices[0].message.content == tuned.generate(prompt, 20, temperature=1, top_k=None, seed=2).text
    assert (result.object, result.choices[0].message.role) == ("chat.completion", "assistant")
    assert result.usage.prompt_tokens == len(prompt)


def test_a_jinja_template_gives_the_ids_that_transformers_gives(client, live):
    messages = [{"role": "system", "content": " Be brief. "}, *ASK, {"role": "assistant", "content": "So."}, *ASK]
    lm = live.workers["jinja"].model
    theirs = PreTrainedTokenizerFast(tokenizer_object=lm.tokenizer.inner, chat_template=TEMPLATE)
    ids = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    result = chat(client, messages, model="jinja", max_tokens=20, temperature=0)
    assert result.usage.prompt_tokens == len(ids)
    assert result.choices[0].message.content == lm.generate(ids, 20, temperature=0).text
    assert [model.chat for model in client.models.list()] == [True, True, False]


def test_a_special_token_typed_in_a_message_stays_text(client):
    def count(text):
        return chat(client, [{"role": "user", "content": text}], model="jinja", max_tokens=0).usage.prompt_tokens

    assert count("<|endoftext|>") == count("x" * len("<|endoftext|>"))


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "tool_choice": "none", "parallel_tool_calls": True},
        {"functions": [], "function_call": "auto", "tool_choice": "auto"},
        {"store": False, "metadata": {"chat": "1"}, "service_tier": "auto", "safety_identifier": "me"},
        {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}},
        {"modalities": ["text"], "reasoning_effort": "none", "response_format": {"type": "text"}},
        {"top_k": -1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_fields_that_ask_for_nothing_change_nothing(live, fields):
    for path, body in [("/v1/chat/completions", {"messages": ASK}), ("/v1/completions", {"prompt": "a"})]:
        plain, full = (live.http.post(path, json=body | {"seed": 1, "max_tokens": 8} | more) for more in ({}, fields))
        assert full.json()["choices"] == plain.json()["choices"]


def test_seed_minus_1_is_random(client):
    settings = {"seed": -1, "max_tokens": 20, "extra_body": {"ignore_eos": True}}
    assert chat(client, ASK, **settings).choices != chat(client, ASK, **settings).choices


def test_an_assistants_null_content_is_empty(client):
    null, empty = ([*ASK, {"role": "assistant", "content": content}, *ASK] for content in (None, ""))
    assert chat(client, null, max_tokens=8).choices == chat(client, empty, max_tokens=8).choices


def test_the_openai_client_parses_a_pydantic_class(client):
    result = client.chat.completions.parse(model="jinja", messages=ASK, response_format=Pet, n=4, seed=1)
    assert all(isinstance(choice.message.parsed, Pet) and choice.finish_reason == "stop" for choice in result.choices)
    with client.chat.completions.stream(model="jinja", messages=ASK, response_format=Pet, seed=1) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == result.choices[0].message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model="jinja", messages=ASK, response_format=Pet, max_completion_tokens=5)


def test_langchain_gets_structured_output(live):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="jinja", base_url=f"{live.url}/v1", api_key="none", http_client=live.http, seed=1)
    assert isinstance(model.with_structured_output(Pet).invoke("Name a pet."), Pet)
    as_dict = model.with_structured_output(Pet.model_json_schema()).invoke("Name a pet.")
    jsonschema.validate(as_dict, Pet.model_json_schema())


def test_json_mode_writes_an_object(client, tuned):
    closing = {str(token): 4 for token in tuned.encode('"}:1')}
    result = chat(client, ASK, model="jinja", response_format={"type": "json_object"}, logit_bias=closing, n=4)
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in result.choices)


def test_a_reply_can_be_sent_back_as_it_came(client):
    reply = chat(client, ASK, max_tokens=4).choices[0].message
    plain = chat(client, [*ASK, {"role": "assistant", "content": reply.content}, *ASK], max_tokens=4)
    labelled = [*ASK, reply.model_dump() | {"parsed": {"a": 1}}, ASK[0] | {"name": "me", "images": []}]
    assert chat(client, labelled, max_tokens=4).choices == plain.choices


def test_a_broken_template_leaves_a_model_listed_and_good_for_plain_text(start, tiny):
    live = start({"broken": glassgpt.Model(replace(tiny.checkpoint, chat_template="{% for"), tiny_model().backend)})
    assert [model.chat for model in live.openai().models.list()] == [False]
    assert live.complete(prompt="a").status_code == 200


def test_without_a_limit_it_writes_to_the_end_of_the_context(client):
    result = chat(client, ASK, extra_body={"ignore_eos": True})
    assert (result.usage.total_tokens, result.choices[0].finish_reason) == (128, "length")


def test_the_clients_stream_helper_gets_the_plain_answer(client, tuned):
    options = {"max_tokens": 60, "n": 2, "logprobs": True, "top_logprobs": 2}
    plain = chat(client, ASK, **options)
    with client.chat.completions.stream(model="tuned", messages=ASK, seed=2, **options) as stream:
        stream.until_done()
    for ours, theirs in zip(plain.choices, stream.current_completion_snapshot.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert theirs.message.role == "assistant" and ours.logprobs.content == theirs.logprobs.content

    best = tuned.predict("Q: Why?\nA:", top=2).top
    top = plain.choices[0].logprobs.content[0].top_logprobs
    assert [bytes(entry.bytes) for entry in top] == [tuned.tokenizer.token_bytes(token.id) for token in best]
    assert [math.exp(entry.logprob) for entry in top] == pytest.approx([token.probability for token in best], 1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "tiny"}, "no template; use /v1/completions"),
        ({"messages": []}, "at least 1"),
        ({"messages": [*ASK, {"role": "assistant", "content": "So"}]}, "end with a message from the user"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "list of text parts"),
        ({"messages": [{"role": "user", "content": "a" * 200}]}, "maximum context length"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "user", "content": "What is this?", "images": ["AAAA"]}]}, "images"),
        ({"messages": [*ASK, {"role": "assistant", "text": "So."}, *ASK]}, "only its role and content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}, *ASK]}, "does not call tools"),
        ({"tools": [{"type": "function"}]}, "does not call tools"),
        ({"tool_choice": "required"}, "does not call tools"),
        ({"store": True}, "stores nothing"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"response_format": {"type": "json_schema"}}, "need each other"),
        ({"response_format": {"json_schema": {"schema": {}}}}, "need each other"),
        ({"response_format": json_schema({"type": "integer", "minimum": 2, "maximum": 1})}, "schema"),
        ({"response_format": json_schema({"type": "sonnet"})}, "schema"),
        ({"response_format": {"type": "json_object"}, "stop": "x"}, "decides where the text ends"),
    ],
)
def test_what_it_cannot_do_is_a_400(client, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(client, **{"messages": ASK, **options})
