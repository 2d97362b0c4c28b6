import math

import openai
import pytest

ASK = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def client(serve, tuned, tiny):
    return serve({"tuned": tuned, "tiny": tiny}).openai()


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


def test_a_reply_can_be_sent_back_as_it_came(client):
    reply = chat(client, ASK, max_tokens=4).choices[0].message
    assert chat(client, [*ASK, reply.model_dump(), *ASK], max_tokens=4).usage.prompt_tokens > 20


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
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function"}]}, "tools"),
    ],
)
def test_what_it_cannot_do_is_a_400(client, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(client, **{"messages": ASK, **options})
