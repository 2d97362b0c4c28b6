import json
import re
from collections import Counter
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from styles import STYLES, styled
from support import ALPHABET, tiny_model

from glassgpt import GlassGPTError
from glassgpt.decoding.sampling import Sampling
from glassgpt.tokenizer import Tokenizer


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    name: str = pydantic.Field(max_length=4)
    age: int | None = pydantic.Field(None, ge=0, le=30)


WORD = {"type": "string", "maxLength": 5}
TREE = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": -5, "maximum": 120}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(**{"naïve 我": {"enum": ["é\n", 'a"b', 1.5, None, "<|endoftext|> <s>", "    x"]}}),
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"const": {"a": [1]}}], "items": False, "minItems": 2},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 999, "multipleOf": 7},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"oneOf": [record(kind={"const": "a"}, text=WORD), record(kind={"const": "b"})]},
    TREE,
    Pet.model_json_schema(),
]


@pytest.fixture(scope="module")
def models(load_drafted):
    """A model with no drafts, then the same with a draft model, and with free guesses only."""
    tokenizer = styled("gpt2")
    plain = tiny_model(tokenizer=tokenizer, load={"drafts": False})
    return plain, load_drafted(tokenizer), load_drafted(tokenizer, length=0)


def samples(lm, count, max_tokens=200, **settings):
    sampling = Sampling(max_tokens, seed=1, **settings)
    return list(lm.run(lm.prepare("a", sampling, choice=i) for i in range(count)))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_thousand_hot_samples_validate(models, schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["email"]))
    results = samples(models[1], 1000 // len(SCHEMAS), temperature=1.2, top_k=None, schema=schema)
    for result in results:
        assert result.finish_reason == "stop"
        validator.validate(json.loads(result.text))
    assert len({result.text for result in results}) > 1


@pytest.mark.parametrize("style", STYLES)
def test_every_kind_of_tokenizer(style):
    tokenizer = styled(style)
    lm = tiny_model(tokenizer=tokenizer)
    for schema in SCHEMAS[:3]:
        for result in samples(lm, 8, top_k=None, schema=schema):
            jsonschema.validate(json.loads(result.text), schema)
    pattern = r"The owl  [a-zé我]{2,5} e\u0301 <s>\n[0-9]"
    assert all(re.fullmatch(pattern, result.text) for result in samples(lm, 8, regex=pattern))


@pytest.mark.parametrize("style", ["gpt2", "smollm", "qwen", "llama3"])
def test_forced_text_gets_its_usual_tokens(style):
    tokenizer, text = styled(style), "She opened the door; the theory is 2024"
    lm = tiny_model(tokenizer=tokenizer)
    assert lm.generate("The", regex=text).ids == tokenizer.encode(text)


def test_an_alphabet_without_an_end_token():
    lm = tiny_model(tokenizer=Tokenizer.from_characters("ab\né"))
    assert all(re.fullmatch("aé[ab]{3}", result.text) for result in samples(lm, 9, regex="aé[a-z]{3}"))
    assert lm.generate("a", 9, regex="b+").finish_reason == "length"
    for pattern in "abc", "[x-z]", "[ab]c":
        with pytest.raises(GlassGPTError, match="tokenizer lacks"):
            lm.generate("a", regex=pattern)


def test_a_pydantic_class_and_json_text(models):
    result = models[0].generate("The", 200, seed=1, schema=Pet)
    assert Pet.model_validate_json(result.text).kind in ("cat", "dog")
    assert models[0].generate("The", 200, seed=1, schema=json.dumps(Pet.model_json_schema())) == result


@given(
    st.sampled_from([*({"schema": schema} for schema in SCHEMAS), {"regex": "(The cat [a-c]{1,3} sat\n)+"}]),
    st.integers(0, 999),
    st.sampled_from([{}, {"temperature": 0}, {"top_k": 3}, {"top_k": 0, "top_p": 0.9}, {"repetition_penalty": 1.3}]),
)
def test_one_seed_one_text_with_drafts_or_logprobs_or_neither(models, grammar, seed, settings):
    sampling = Sampling(90, seed=seed, **grammar, **settings)
    (expected,) = models[0].run([models[0].prepare("The cat", sampling)])
    for lm in models:
        streams = [lm.prepare("The cat", sampling, alternatives=alternatives) for alternatives in (None, 0)]
        assert list(lm.run(streams)) == [expected] * 2
        assert [entry.id for entry in streams[1].logprobs] == streams[1].ids


def test_drafts_are_kept_under_a_schema(models):
    before = models[1].activity
    result = models[1].generate("The", 40, seed=1, regex="[a-z ]{200}")
    assert models[1].activity.drafts_kept - before.drafts_kept > len(result.ids) // 2


def test_forced_tokens_take_no_steps(models):
    lm, before = models[0], models[0].scheduler.batch.steps
    result = lm.generate("The", regex="The answer is [01], and then [01], and that is all")
    assert len(result.ids) > 20 and lm.scheduler.batch.steps - before == 2


def test_draws_follow_the_masked_distribution(drafted):
    allowed = [ALPHABET.index(letter) for letter in "abcdefgh"]
    chances = drafted.predict("a").probabilities[allowed] ** (1 / 1.2)
    expected = 2000 * chances / chances.sum()
    counts = Counter(result.text for result in samples(drafted, 2000, temperature=1.2, regex="[a-h]"))
    assert sum((counts[letter] - n) ** 2 / n for letter, n in zip("abcdefgh", expected, strict=True)) < 24.3  # 99.9%


def test_greedy_takes_the_likeliest_allowed_token(tiny):
    ids = tiny.generate([1], regex="([a-z][a-j]){20}", temperature=0).ids
    rows = tiny.logits([1, *ids])
    assert ids == [int(np.argmax(rows[i, : 10 if i % 2 else 26])) for i in range(40)]


def test_cut_output_is_marked(models):
    whole = models[0].generate("The", 200, seed=1, schema=SCHEMAS[0])
    for count in range(len(whole.ids) + 1):
        result = models[1].generate("The", count, seed=1, schema=SCHEMAS[0])
        assert (result.ids, result.finish_reason) == (whole.ids[:count], "length" if count < len(whole.ids) else "stop")


def test_a_long_chain_of_references_does_not_overflow_the_stack(models):
    links = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1999)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"1999": {"type": "null"}}}
    assert models[0].generate("The", 3, schema=schema).text.startswith("[")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"schema": record(a={"enum": []})}, "Unsatisfiable"),
        ({"schema": record(a={"type": "boolean"}, b={"$ref": "#"})}, "without end"),
        ({"schema": {"$ref": "#/$defs/a", "$defs": {"a": record(b={"$ref": "#/$defs/a"})}}}, "without end"),
        ({"schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use anyOf"),
        ({"schema": {"type": "strng"}}, "strng"),
        ({"schema": {"enum": list(range(100_000))}}, "200,000 characters"),
        ({"schema": {"const": [1] * 20_000}}, "10,000 values"),
        ({"schema": {"properties": {str(i): {} for i in range(3000)}}}, "2,000 keys"),
        ({"schema": {"type": "array", "items": {"const": 1}, "minItems": 10**8}}, "dictates"),
        ({"schema": nested(70)}, "64 levels"),
        ({"schema": "[" * 100_000}, "not valid JSON"),
        ({"schema": {"const": float("nan")}}, "not valid JSON"),
        ({"schema": {"const": {1}}}, "not valid JSON"),
        ({"schema": {"const": "\ud800"}}, "not valid Unicode"),
        ({"schema": int}, "pydantic class"),
        ({"schema": {}, "regex": "a"}, "not both"),
        ({"schema": {}, "stop": "}"}, "drop `stop`"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text matches"),
        ({"regex": ""}, "only the empty text"),
        ({"regex": 7}, "must be a string"),
    ],
)
def test_refused_before_any_work_in_one_line(models, settings, message):
    with pytest.raises(GlassGPTError, match=message) as caught:
        models[0].prepare("The", Sampling(**settings))
    assert "\n" not in str(caught.value)
