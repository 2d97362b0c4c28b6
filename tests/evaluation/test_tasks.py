import json
import math
import statistics

import numpy as np
import pytest
from plain_model import plain_logprobs
from support import character_tokenizer, random_module

import glassgpt
from glassgpt import GlassGPTError, evaluation
from glassgpt.errors import GlassGPTWarning
from glassgpt.evaluation.estimates import Mean
from glassgpt.evaluation.questions import read_questions
from glassgpt.scoring import scorer

pytestmark = pytest.mark.filterwarnings("ignore:the model does not see")

WORDS = ["red", "a", "elephant", "went home", "I", "xyz", "is it", "no", "seventeen"]


def logprob(lm, context, continuation):
    ids = lm.encode(context + continuation) if context else [lm.tokenizer.start_id, *lm.encode(continuation)]
    rows = plain_logprobs(lm, ids[:-1])
    return float(rows[range(len(rows)), ids[1:]][-len(continuation) :].sum())


def with_error(values):
    return pytest.approx((statistics.mean(values), statistics.stdev(values) / math.sqrt(len(values))), rel=1e-4)


@pytest.fixture
def write(tmp_path):
    def write(content, name="items.jsonl"):
        (tmp_path / name).write_text(
            content if isinstance(content, str) else "\n".join(map(json.dumps, content)), "utf-8"
        )
        return tmp_path / name

    return write


def test_mean_of_samples_with_several_units():
    mean, amounts, units = Mean(), np.array([10.0, 14, 3, 9]), np.array([4, 5, 1, 4])
    for sample in zip(amounts, units, strict=True):
        mean.add(*sample)
    ratio = amounts.sum() / units.sum()
    assert mean.estimate() == pytest.approx((ratio, (amounts - ratio * units).std(ddof=1) / 2 / units.mean()))


@pytest.mark.parametrize("stride", [None, 64])
def test_perplexity_of_a_corpus_is_that_of_its_score(tiny, write, stride):
    text = "A café, and then another.\n" * 12
    result, score = evaluation.perplexity(tiny, write(text, "a.txt"), stride=stride), tiny.score(text, stride=stride)
    assert result.counts == {"tokens": len(text) - 1, "bytes": len(text.encode()) - 1}
    assert result.metrics["perplexity"].value == pytest.approx(score.perplexity, rel=1e-5)
    assert result.metrics["bits_per_byte"].value == pytest.approx(score.bits_per_byte, rel=1e-5)
    assert 0 < result.metrics["perplexity"].stderr < score.perplexity
    limited = evaluation.perplexity(tiny, write(text, "a.txt"), stride=stride, limit=100)
    assert limited.counts["tokens"] == 100
    assert limited.metrics["perplexity"].value == pytest.approx(math.exp(-score.logprobs[1:101].mean()), rel=1e-5)


def test_rows_and_lines_are_separate_texts(tiny, write):
    expected = math.exp(-sum(logprob(tiny, "", word) for word in WORDS) / len("".join(WORDS)))
    rows = evaluation.perplexity(tiny, write([{"Body": word} for word in WORDS]), field="body", bos=True)
    lines = evaluation.perplexity(tiny, write("\n\n".join(WORDS), "a.txt"), lines=True, bos=True)
    assert [rows.metrics["perplexity"].value, lines.metrics["perplexity"].value] == pytest.approx([expected] * 2, 1e-4)


def test_cloze(tiny, write):
    passages = [("One two", " three"), ("A b", " c"), ("Two  spaces", "  here")]
    result = evaluation.cloze(tiny, write("\n".join(map("".join, passages)), "a.txt"))
    losses = [-logprob(tiny, context, word) for context, word in passages]
    value = math.exp(statistics.mean(losses))
    assert result.metrics["perplexity"] == pytest.approx((value, value * statistics.stdev(losses) / 3**0.5), rel=1e-4)
    assert result.counts == {"items": 3, "correct": 0}


def test_cloze_needs_every_token_of_the_word(write):
    import torch

    module = random_module()
    with torch.no_grad():  # the likeliest token is a space or "a", and they tie
        module.final_norm.scale.zero_()
        module.out_head.weight.zero_()[character_tokenizer().encode(" a")] = module.final_norm.shift
    lm = glassgpt.load(module, tokenizer=character_tokenizer())
    path = write([{"text": text} for text in ["x a", "x ab", "x aaa", "x ba", "x b"]])
    assert evaluation.cloze(lm, path).metrics["accuracy"] == with_error([1, 0, 1, 0, 0])
    assert evaluation.cloze(lm, path, limit=2).counts == {"items": 2, "correct": 1}


def test_choice(tiny, write):
    items = [{"context": f"Item {i} is", "choices": (WORDS * 2)[i : i + 3], "label": i % 2} for i in range(12)]
    plain, normalized = [], []
    for item in items:
        values = np.array([logprob(tiny, item["context"], f" {choice}") for choice in item["choices"]])
        plain.append(int(values.argmax() == item["label"]))
        normalized.append(int((values / list(map(len, item["choices"]))).argmax() == item["label"]))
    assert sum(plain) != sum(normalized)
    result = evaluation.choice(tiny, write(items))
    assert result.metrics == {"accuracy": with_error(plain), "normalized_accuracy": with_error(normalized)}


def test_minimal_pairs_and_ties(tiny, write):
    pairs = [("The cats sleep", "The cats sleeps"), ("He go", "He goes"), ("We was", "We are"), ("Same", "Same")]
    expected = [float(np.sign(logprob(tiny, "", good) - logprob(tiny, "", bad)) + 1) / 2 for good, bad in pairs]
    path = write("sentence_good;sentence_bad\n" + "\n".join(map(";".join, pairs)), "a.csv")
    assert evaluation.choice(tiny, path).metrics["accuracy"] == with_error(expected)


def test_a_null_context_is_an_empty_one():
    (question,) = read_questions([{"context": None, "choices": ("a", "b"), "label": 0}], "utf-8")
    assert question.pairs == [("", "a"), ("", "b")]


def test_a_field_that_the_model_does_not_see_is_named(tiny):
    with pytest.warns(GlassGPTWarning, match="does not see these fields: 'Passage'"):
        evaluation.choice(tiny, [{"Passage": "P", "question": "Q", "choices": ["a", "b"], "label": 0}])


def test_a_corpus_gives_one_sample_for_each_window(tiny, monkeypatch):
    monkeypatch.setattr(scorer, "PART", 50)
    text = "A café, and then another.\n" * 40
    result, mean = evaluation.perplexity(tiny, [text], window=30, stride=20), Mean()
    for losses in np.split(-tiny.score(text, window=30, stride=20).logprobs[1:], range(30, len(text) - 1, 20)):
        mean.add(losses.sum(), len(losses))
    assert result.metrics["perplexity"] == pytest.approx(mean.estimate().exp(), rel=1e-4)
    assert result.settings == {"window": 30, "stride": 20}


def test_a_shared_context_is_read_once(tiny, write):
    contexts = [f"{i} is the number of this long context" for i in range(30)]
    path = write([{"context": context, "choices": ["ab", "cd", "ef", "gh"], "label": 0} for context in contexts])
    before = tiny.scheduler.tokens_read
    evaluation.choice(tiny, path)
    assert tiny.scheduler.tokens_read - before <= sum(len(context) + 4 * 3 for context in contexts)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"ctx": "Q", "endings": ["x", "y"], "label": "1"}]),
        ("a.jsonl", [{"Question": "Q", "Options": ["x", "y"], "Answer": "y"}]),
        ("a.csv", 'context,choices,label\nQ,"[""x"", ""y""]",1.0'),
        ("a.csv", "Context;Choice 1;Choice 2;Choice 3;Label\nQ;x;y;;2"),
    ],
)
def test_ways_to_spell_a_question(write, name, content):
    (question,) = read_questions(write(content, name), "utf-8")
    assert (question.context, question.choices, question.label) == ("Q", ["x", "y"], 1)


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("choice", {"choices": ["a", "b"], "label": 2}, "the label must be a number from 0 to 1"),
        ("choice", {"choices": ["a", "b"], "label": True}, "the label must be"),
        ("choice", {"choices": ["1", "2"], "label": "1"}, "the label '1' is one choice's number and another's text"),
        ("choice", {"choices": ["a", "b"]}, "there is no field 'label'"),
        ("choice", {"choices": ["a"], "label": 0}, "the choices must be two or more strings"),
        ("choice", {"choices": "a|b", "label": 0}, "the list 'choices' is not valid JSON"),
        ("choice", {"context": "", "choices": ["a", " "], "label": 0}, "a choice is empty"),
        ("choice", {"goal": "Q", "choices": ["a", "b"], "label": 0}, "there is no field 'context', only 'goal'"),
        ("choice", {"context": "C", "question": "Q", "good": "a", "bad": "b"}, "both 'context' and 'question'"),
        ("choice", {"choices": ["a", "b"], "label": 0, "answer": "b"}, "the fields 'label' and 'answer' name"),
        ("choice", {"good": "a"}, "there is no field 'bad'"),
        ("choice", {"text": "a"}, "the fields must include choices"),
        ("choice", {"good": "a", "bad": "ñ"}, "this model has never seen the character 'ñ'"),
        ("cloze", {"text": "word"}, "a passage needs a last word"),
        ("cloze", {"text": 3}, "the field 'text' must be a string"),
        ("perplexity", {"body": "a b"}, "there is no field 'text' or 'sentence', only 'body'; name the field"),
        ("perplexity", {"text": "a \ud800"}, "character 2 of the text is not valid Unicode"),
    ],
)
def test_a_malformed_row_is_reported_with_its_file_and_line(tiny, write, task, row, message):
    with pytest.raises(GlassGPTError, match=rf"items\.jsonl, line 2: {message}"):
        getattr(evaluation, task)(tiny, write([{"text": "a b", "good": "a", "bad": "b"}, row]))


@pytest.mark.parametrize("task", [evaluation.perplexity, evaluation.cloze, evaluation.choice])
def test_nothing_to_do_is_an_error(tiny, write, task):
    with pytest.raises(GlassGPTError, match=r"holds no items|nothing to score"):
        task(tiny, write(""))
    with pytest.raises(GlassGPTError, match="limit must be"):
        task(tiny, write(""), limit=0)


def test_an_unknown_setting_is_named(tiny):
    with pytest.raises(GlassGPTError, match="no setting 'bos'; there are limit"):
        evaluation.cloze(tiny, ["a b"], bos=True)
    with pytest.raises(GlassGPTError, match="no setting 'line'; did you mean `lines`"):
        evaluation.perplexity(tiny, ["a b"], line=True)
