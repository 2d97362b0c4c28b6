"""/v1/completions through the real OpenAI client, against the Python API and the plain forward pass."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain_model import plain_logprobs
from support import ALPHABET, tiny_model
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import glassgpt
from glassgpt.decoding.sampling import Sampling
from glassgpt.server.completions import Offsets
from glassgpt.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

API_DEFAULTS = {"max_tokens": 16, "temperature": 1, "top_k": None}


@pytest.fixture(scope="module")
def live(serve, tiny, bytewise):
    return serve({"tiny": tiny, "org/bytewise": bytewise})


@pytest.fixture(scope="module")
def create(live):
    client = live.openai()
    return lambda prompt, model="tiny", **rest: client.completions.create(model=model, prompt=prompt, **rest)


def byte_id(lm, byte):
    return next(i for i in range(256) if lm.tokenizer.token_bytes(i) == bytes([byte]))


def joined(chunks):
    """A stream's choices, put together as an unstreamed response holds them."""
    choices = {}
    for part in (choice.model_dump() for chunk in chunks for choice in chunk.choices):
        whole = choices.setdefault(part["index"], part)
        if whole is not part:
            assert whole["finish_reason"] is None
            whole.update(text=whole["text"] + part["text"], finish_reason=part["finish_reason"])
            for name, values in (part["logprobs"] or {}).items():
                whole["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def test_a_plain_call_gives_the_librarys_text(create, tiny):
    result = create("Hello", seed=3)
    expected = tiny.generate("Hello", seed=3, **API_DEFAULTS)
    assert [(c.index, c.text, c.finish_reason, c.logprobs) for c in result.choices] == [
        (0, expected.text, "length", None)
    ]
    assert (result.object, result.model, result.id[:5]) == ("text_completion", "tiny", "cmpl-")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens, result.usage.total_tokens) == (5, 16, 21)


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("ab", ["ab"]),
        ([0, 1], ["ab"]),
        (["ab", "", "c"], ["ab", "", "c"]),
        ([[0, 1], [], [2]], ["ab", "", "c"]),
        ("", [""]),
        (None, [""]),
    ],
)
def test_every_prompt_form(create, tiny, prompt, texts):
    expected = [tiny.generate(text, 16, temperature=0).text for text in texts]
    assert [choice.text for choice in create(prompt, temperature=0).choices] == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0.2},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 3},
        {"presence_penalty": 2},
        {"frequency_penalty": -1},
        {"logit_bias": {7: 4}},
    ],
    ids=str,
)
def test_each_setting_has_its_effect(create, tiny, setting):
    usual = API_DEFAULTS | {"max_tokens": 40, "seed": 5, "ignore_eos": True}
    expected = tiny.generate("Hi", **usual | setting).text
    assert create("Hi", extra_body=usual | setting).choices[0].text == expected != tiny.generate("Hi", **usual).text


def test_null_means_the_default(live, create):
    names = ["model", "max_tokens", "temperature", "n", "stop", "echo", "stream", "logit_bias", "suffix", "tools"]
    text = live.complete(prompt="a", seed=1, **dict.fromkeys(names)).json()["choices"][0]["text"]
    assert text == create("a", seed=1, best_of=1, user="me", stop=[]).choices[0].text


def test_every_sampling_setting_is_a_parameter(live):
    parameters = live.http.get("/openapi.json").json()["components"]["schemas"]["CompletionBody"]["properties"]
    assert {field.name for field in fields(Sampling)} - parameters.keys() == {"schema"}


def test_a_regex_constrains_the_text(create):
    choice = create("a", model="org/bytewise", extra_body={"regex": "[0-9]{3}-[a-c]{2}"}).choices[0]
    assert re.fullmatch("[0-9]{3}-[a-c]{2}", choice.text) and choice.finish_reason == "stop"


def test_a_regex_that_fails_after_the_first_token_is_the_clients_fault(live, caplog):
    response = live.complete(prompt="a", regex="[ab][cd]☃")
    assert response.status_code == 400 and "cannot be followed" in response.text and not caplog.text


def test_n_choices_differ_and_repeat(create):
    result = create(["ab", "cde"], n=3, seed=1, extra_body={"ignore_eos": True})
    texts = [choice.text for choice in result.choices]
    assert [choice.index for choice in result.choices] == list(range(6)) and len(set(texts)) == 6
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (5, 6 * 16)
    again = [create("cde", n=n, seed=seed, extra_body={"ignore_eos": True}) for n, seed in [(3, 1), (1, 1), (3, 2)]]
    same, alone, next_seed = ([choice.text for choice in result.choices] for result in again)
    assert same == texts[3:] and alone == texts[3:4] and not set(next_seed) & set(texts)


@pytest.mark.parametrize("stream", [False, True])
def test_text_ends_before_a_stop_that_spans_tokens(create, stream):
    whole = create("Hello", seed=3).choices[0].text
    stop = whole[6:9]
    result = create("Hello", seed=3, stop=[*"@#$%^", stop], stream=stream)
    (choice,) = joined(result if stream else [result])
    assert (choice["text"], choice["finish_reason"]) == (whole[: whole.index(stop)], "stop")


def test_logprobs_are_the_models_own_whatever_the_settings(create, tiny):
    choice = create("Hello", max_tokens=5, echo=True, logprobs=3, temperature=0.3, logit_bias={9: 3}, seed=0).choices[0]
    ids, logprobs = tiny.encode(choice.text), choice.logprobs
    expected = plain_logprobs(tiny, ids)
    assert logprobs.tokens == list(choice.text) and logprobs.text_offset == list(range(10))
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    for i in range(1, 10):
        wanted = {*expected[i - 1].argsort()[-3:].tolist(), ids[i]}
        top = {tiny.tokenizer.decode([token]): expected[i - 1, token].item() for token in wanted}
        assert logprobs.top_logprobs[i] == pytest.approx(top, abs=1e-4)
        assert logprobs.token_logprobs[i] == logprobs.top_logprobs[i][logprobs.tokens[i]]


def test_logprobs_0_without_echo(create):
    choice = create("Hello", max_tokens=3, logprobs=0, seed=3).choices[0]
    assert choice.logprobs.tokens == list(choice.text) and choice.logprobs.text_offset == [5, 6, 7]
    assert [list(top) for top in choice.logprobs.top_logprobs] == [[token] for token in choice.text]


@pytest.mark.parametrize("prompt", ["a", "ab" * 32])
@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_0_scores_the_prompt(create, prompt, stream):
    result = create(prompt, max_tokens=0, echo=True, logprobs=0, stream=stream)
    (choice,) = joined(result if stream else [result])
    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert [value is None for value in choice["logprobs"]["token_logprobs"]] == [True] + [False] * (len(prompt) - 1)


def test_end_of_text_has_an_entry_but_no_text(create, tiny):
    choice = create("abc", echo=True, logprobs=1, logit_bias={tiny.tokenizer.eos_ids[0]: 100}).choices[0]
    assert (choice.text, choice.finish_reason) == ("abc", "stop")
    assert choice.logprobs.tokens == ["a", "b", "c", "<|endoftext|>"]


def test_parts_of_a_character_are_written_as_bytes(create):
    choice = create("a“b", model="org/bytewise", max_tokens=0, echo=True, logprobs=100).choices[0]
    assert choice.logprobs.tokens == ["a", r"bytes:\xe2", r"bytes:\x80", r"bytes:\x9c", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 1, 2]
    assert all(len(top) >= 100 for top in choice.logprobs.top_logprobs[1:])


@pytest.fixture(scope="module")
def sentencepiece(serve):
    """A tokenizer that puts a beginning token and a space before a text, and composes accents."""
    pieces = ["<s>", "<unk>", "▁The", "▁owl", "▁slept", ".", "▁café", "▁a"]
    inner = Inner(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    inner.add_special_tokens(["<s>"])
    inner.normalizer, inner.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    inner.decoder = decoders.Metaspace()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return serve({"lm": tiny_model(tokenizer=Tokenizer(inner))})


@pytest.mark.parametrize(
    ("prompt", "text", "offsets"),
    [
        ("The owl slept.", "The owl slept.", [0, 0, 3, 7, 13, 14]),
        ("The cafe\u0301 slept", "The cafe\u0301 slept", [0, 0, 3, 9, 15]),
        ([2, 3, 4, 5], "The owl slept.", [0, 3, 7, 13, 14]),
    ],
)
def test_the_echo_and_its_offsets_are_measured_on_the_input(sentencepiece, prompt, text, offsets):
    body = {"prompt": prompt, "max_tokens": 1, "logprobs": 0, "logit_bias": {"3": 100}}
    (echoed,), (plain,) = (sentencepiece.complete(**body, echo=echo).json()["choices"] for echo in (True, False))
    assert (echoed["text"], echoed["logprobs"]["text_offset"]) == (f"{text} owl", offsets)
    assert (plain["text"], plain["logprobs"]["text_offset"]) == (" owl", [len(text)])


def test_a_beginning_token_is_added_to_a_text_once_and_never_to_ids(sentencepiece):
    counts = [
        sentencepiece.complete(prompt=prompt).json()["usage"]["prompt_tokens"] for prompt in ("The", "<s>The", [2])
    ]
    assert counts == [2, 2, 1]
    for add, tokens in [(False, [2]), (True, [0, 2])]:
        body = {"prompt": "The", "add_special_tokens": add}
        assert sentencepiece.http.post("/tokenize", json=body).json()["tokens"] == tokens


def test_a_stream_holds_whole_characters(create, bytewise):
    bias = {byte_id(bytewise, 0xC3): 100, byte_id(bytewise, 0xA9): 60}
    settings = {"logit_bias": bias, "presence_penalty": 80, "temperature": 0, "max_tokens": 2}
    assert joined(create("a", model="org/bytewise", stream=True, **settings))[0]["text"] == "é"


@given(st.lists(st.sampled_from([b"a", b"bc", b"\xe2", b"\x80", b"\x9c", b"\x9cd", b" \xe2\x80", b"\xff"]), max_size=8))
def test_an_offset_is_that_of_the_character_which_holds_the_first_byte(tokens):
    offsets = Offsets()
    for i, token in enumerate(tokens):
        assert offsets.add(token) == len((b"".join(tokens[:i]) + token[:1]).decode(errors="replace")) - 1


@pytest.mark.parametrize("options", [{}, {"echo": True}, {"logprobs": 2}, {"echo": True, "logprobs": 0}], ids=str)
def test_a_stream_adds_up_to_the_plain_response(create, monkeypatch, options):
    monkeypatch.setattr("glassgpt.server.worker.FLUSH_SECONDS", 0)
    options = {"model": "org/bytewise", "n": 2, "seed": 8, "max_tokens": 50, **options}
    plain = create(["añb", "c"], **options)
    *chunks, last = create(["añb", "c"], stream=True, stream_options={"include_usage": True}, **options)
    assert joined(chunks) == joined([plain])
    assert (last.choices, last.usage) == ([], plain.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_a_stream_on_the_wire(live):
    response = live.complete(prompt="a", stream=True)
    *events, done, rest = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream") and (done, rest) == ("data: [DONE]", "")
    assert {json.loads(event.removeprefix("data: "))["object"] for event in events} == {"text_completion"}


def test_32_seeded_requests_at_once_give_what_they_give_alone(create):
    def ask(i):
        options = [{}, {"logprobs": 2, "echo": True}, {"top_p": 0.8}, {"frequency_penalty": 0.5}][i % 4]
        result = create("The cat " + "ab" * (i % 9), max_tokens=8 + i, seed=i, stream=i % 3 == 0, **options)
        return joined(result if i % 3 == 0 else [result])

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, range(32))) == list(map(ask, range(32)))


def test_the_context_may_be_filled_but_not_passed(create):
    usual = {"extra_body": {"ignore_eos": True}}
    assert create("a" * 60, max_tokens=4, **usual).usage.total_tokens == 64
    assert create("a" * 60, **usual).usage.total_tokens == 64  # the default shrinks to fit
    for prompt, options in [("a" * 60, {"max_tokens": 5}), ("a" * 64, {}), ("a" * 65, {"max_tokens": 0})]:
        with pytest.raises(openai.BadRequestError, match=f"64 tokens.* {len(prompt)} for the prompt") as error:
            create(prompt, **options)
        assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": []}, "empty list"),
        ({"prompt": [-1]}, "token id"),
        ({"prompt": [[0], [71]]}, "from 0 to 70"),
        ({"prompt": [2**63]}, "token id"),
        ({"prompt": [1.5]}, "prompt: must be a string"),
        ({"prompt": [True]}, "prompt: must be a string"),
        ({"prompt": ["a", [0]]}, "prompt: must be a string"),
        ({"prompt": "a" * 10_000}, "the prompt has 10,000 characters"),
        ({"prompt": ["a"] * 2049}, "up to 2,048"),
        ({"prompt": "a€"}, "never seen the character '€'"),
        ({"prompt": ["a"] * 1025, "n": 2}, "may be 2,048"),
        ({"prompt": ["a"] * 1000, "logprobs": 100}, "1,000,000 log-probabilities"),
        ({"n": 0}, "n: "),
        ({"n": 129}, "128"),
        ({"logprobs": 101}, "100"),
        ({"logprobs": True}, "logprobs: "),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": -2}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"71": 1}}, "from 0 to 70"),
        ({"logit_bias": {"cat": 1}}, "logit_bias: must be"),
        ({"logit_bias": {"7": 1, "07": -1}}, "logit_bias: must be"),
        ({"best_of": 3}, "best_of must equal n"),
        ({"suffix": "end"}, "suffix: must be left out"),
        ({"max_new_tokens": 3}, "'max_new_tokens' is not a parameter"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_call_is_a_400_that_names_the_cause(create, body, words):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as error:
            create("a", stream=stream, extra_body=body)
        assert words in error.value.body["message"] and error.value.type == "invalid_request_error"


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_a_modern_block_is_served(start, device):
    modern = {"norm": "rms", "positions": "rotary", "gated": True, "n_kv_heads": 1, "qk_norm": True}
    lm = tiny_model(load={"device": device, "context": 32}, **modern)
    live, ids = start({"modern": lm}), [0, 1]
    for _ in range(8):
        ids.append(int(plain_logprobs(lm, ids)[-1].argmax()))
    (choice,) = live.complete(prompt="ab", max_tokens=8, temperature=0, echo=True, ignore_eos=True).json()["choices"]
    assert choice["text"] == "".join(ALPHABET[i] for i in ids)
    assert "context length is 32 tokens" in live.complete(prompt="a" * 30, max_tokens=3).text


def test_a_classifier_is_refused_at_the_start(start):
    with pytest.raises(glassgpt.GlassGPTError, match="spam is a classifier"):
        start({"spam": tiny_model(labels=("ham", "spam"))})


def test_models_are_listed_and_chosen_by_name(live):
    models = live.openai().models
    assert [(model.id, model.context_length) for model in models.list()] == [("tiny", 64), ("org/bytewise", 64)]
    assert models.retrieve("org/bytewise").id == "org/bytewise"
    assert live.http.get("/v1/models/").json() == live.http.get("/v1/models").json()


def test_a_request_cannot_load_a_model(create, tiny_folder):
    with pytest.raises(openai.NotFoundError, match="choose from tiny, org/bytewise") as error:
        create("a", model=tiny_folder)
    assert error.value.code == "model_not_found"
