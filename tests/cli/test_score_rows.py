"""score on a corpus with a word or a region in each row."""

import json
import random

import pandas
import pytest
from styles import styled
from support import tiny_model

import glassgpt

TEXTS = ['"Hello there," she said. "The owl slept."', 'The cat said "no" and left, then "the theory" slept']


@pytest.fixture(scope="module")
def models():
    return {style: tiny_model(tokenizer=styled(style)) for style in ("gpt2", "sentencepiece")}


@pytest.fixture
def score(cli, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(glassgpt, "load", lambda name, **_: models[name])

    def score(name, content, *arguments):
        (tmp_path / name).write_text(content, "utf-8")
        return cli("score", "--file", name, *arguments, stdin=content.encode())

    return score


def table(texts):
    rows = [(item, zone, word) for item, text in enumerate(texts) for zone, word in enumerate(text.split())]
    return pandas.DataFrame(rows, columns=["item", "zone", "word"])


def raw_tsv(frame):
    return "".join("\t".join(map(str, row)) + "\n" for row in [frame.columns, *frame.values])


def rows(outcome):
    assert outcome.status == 0, outcome.err
    return pandas.DataFrame(map(json.loads, outcome.out.splitlines()))


WRITERS = {
    "a.tsv": raw_tsv,
    "quoted.tsv": lambda frame: frame.to_csv(sep="\t", index=False),
    "a.csv": lambda frame: frame.to_csv(index=False),
    "-": lambda frame: frame.to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_row_comes_back_with_the_surprisal_of_its_word_in_the_whole_text(score, models, name):
    given = table(TEXTS).assign(start="x")
    arguments = "--field", "word", "--join", "item", "--bos", "--json", "-m", "gpt2", "-m", "sentencepiece"
    found = rows(score(name, WRITERS[name](given), *arguments))
    assert list(found.columns[:6]) == ["model", "text_number", "item", "zone", "word", "input_start"]
    for model, lm in models.items():
        own, words = found[found.model == model], [w for one in lm.score_batch(TEXTS, bos=True) for w in one.words]
        assert own[["item", "zone", "word"]].astype(str).values.tolist() == table(TEXTS).astype(str).values.tolist()
        for column in ("surprisal", "surprisal_corrected"):
            assert own[column].tolist() == pytest.approx([getattr(word, column) for word in words], abs=1e-3)


def test_ten_thousand_rows_with_dialogue_cost_what_their_texts_do(score, models):
    lm, choose = models["gpt2"], random.Random(0).choice
    words = ['"Hello', 'there,"', "she", "said.", '"no"', "The", "owl", "slept"]
    texts = [" ".join(choose(words) for _ in range(50)) for _ in range(200)]

    def counted(work):
        lm.forget()
        before = lm.scheduler.tokens_read
        return work(), lm.scheduler.tokens_read - before

    found, read = counted(lambda: rows(score("a.tsv", raw_tsv(table(texts)), "--join", "item", "--json", "-m", "gpt2")))
    whole, read_whole = counted(lambda: lm.score_batch(texts))
    expected = [word.surprisal_corrected for one in whole for word in one.words]
    assert len(found) == 10_000 and read <= read_whole
    assert found.surprisal_corrected.tolist() == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_regions_and_punctuation_add_up_to_their_words(score, models):
    content = "item,region\n1,The owl\n1,\n1,slept\n1,.\n"
    status, _, err = score("a.csv", content, "--join", "item", "--bos", "-m", "gpt2", "-o", "out.csv")
    assert status == 0 and "line 3: the field 'region' is empty" in err
    found = pandas.read_csv("out.csv")
    for column in ("surprisal", "surprisal_corrected"):
        the, owl, slept = (getattr(word, column) for word in models["gpt2"].score("The owl slept.", bos=True).words)
        assert [found[column][0], found[column][2:].sum()] == pytest.approx([the + owl, slept], abs=1e-3)
    assert found.surprisal.isna().tolist() == [False, True, False, False] and not found.shares_token.any()
    by_text = rows(score("a.csv", content, "--join", "item", "--by", "text", "--json", "-m", "gpt2"))
    assert by_text[["item", "text"]].values.tolist() == [["1", "The owl slept."]]


def test_a_token_across_two_rows_is_counted_once_and_marked(score, models):
    outcome = score(
        "a.csv", "item,word\n1,ok\n1,我\n1,爱你", "--join", "item", "--bos", "--json", "-m", "sentencepiece"
    )
    found, whole = rows(outcome), models["sentencepiece"].score("ok我爱你", bos=True)
    assert whole.tokens[-1] == "我爱你" or whole.tokens[-2] == "我爱"
    assert found.shares_token.tolist() == [False, True, True] and "lie across two rows" in outcome.err
    assert found.surprisal.sum() == pytest.approx(whole.totals.surprisal, abs=1e-3)


@pytest.mark.parametrize("format", ["table", "color", "csv"])
def test_rows_with_different_fields_in_every_format(score, format):
    content = '{"item": 1, "word": "The"}\n{"item": 1, "word": "owl", "note": "\\u001b"}'
    status, out, _ = score("a.jsonl", content, "--join", "item", "--format", format, "-m", "gpt2")
    assert status == 0 and "owl" in out and (format == "color" or ("note" in out and "\\x1b" in out))


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("item,word\n1,If\n1,you", ["--field", "word"], "add --join"),
        ("item,word\n1,a\n2,b\n1,c", ["--join", "item"], "line 4: item '1' comes again"),
        ("item,word\n1,a\n,b", ["--join", "item"], "line 3: the field 'item' is empty"),
        ("item,word\n1,a", ["--join", "story"], "there is no field 'story'"),
        ("item,word,sentence\n1,a,a b", ["--join", "item"], "name one with --field"),
        ("item,word\n1,a", ["--separator", ""], "add --join"),
    ],
)
def test_what_has_no_one_reading_is_refused(score, content, arguments, message):
    status, out, err = score("a.csv", content, "-m", "gpt2", *arguments)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1


def test_several_fields_name_a_text_and_words_may_stand_alone(score):
    content = "item,condition,word\n1,a,If\n1.0,a,you\n1,b,If\n"
    found = rows(score("a.csv", content, "--join", "item", "--join", "condition", "--json", "-m", "gpt2"))
    assert found.text_number.tolist() == [1, 1, 2]
    assert len(rows(score("a.csv", content, "--field", "word", "--alone", "--by", "text", "--json", "-m", "gpt2"))) == 3
