import csv
import io
import json

import numpy as np
import pytest
import torch
from support import TINY, character_tokenizer
from transformers import GPT2Config, GPT2ForSequenceClassification

import glassgpt
from glassgpt import GlassGPTError

LABELS = ["ham", "spam", "=odd"]


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    sizes = {"vocab_size": TINY["vocab_size"], "n_positions": 64, "n_embd": 32, "n_head": 2, "n_layer": 2}
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], TINY["vocab_size"] - 1)
    config = GPT2Config(**sizes, **ends, id2label=dict(enumerate(LABELS)), initializer_range=0.2)
    return GPT2ForSequenceClassification(config).eval()


@pytest.fixture(scope="module")
def folder(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    theirs.save_pretrained(folder)
    character_tokenizer().inner.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="module")
def lm(folder):
    return glassgpt.load(folder)


@pytest.fixture(scope="module")
def expected(theirs):
    def probabilities(text):
        return theirs(torch.tensor([character_tokenizer().encode(text)])).logits[0].softmax(-1).detach().numpy()

    return probabilities


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_probabilities_equal_transformers(folder, expected, device):
    texts = [f"{i * 7919} wins {'a prize ' * (i % 6)}" for i in range(150)]
    for text, result in zip(texts, glassgpt.load(folder, device=device).classify(iter(texts)), strict=True):
        np.testing.assert_allclose(result.probabilities, expected(text), atol=1e-5)
        assert [one.text for one in result.top] == [LABELS[i] for i in np.argsort(-expected(text))]


def test_a_long_text_loses_its_end_and_says_so(lm, expected):
    text = "0123456789" * 7
    [result] = lm.classify([text])
    np.testing.assert_allclose(result.probabilities, expected(text[:64]), atol=1e-5)
    assert result.dropped == 6


def test_padding_as_in_the_book(lm, expected):
    short, long = lm.classify(["ab", "abcdef"], pad_to=4)
    np.testing.assert_allclose(short.probabilities, expected("ab" + "<|endoftext|>" * 2), atol=1e-5)
    np.testing.assert_allclose(long.probabilities, expected("abcd"), atol=1e-5)


def test_each_kind_of_model_refuses_the_others_calls(lm, tiny):
    for call in lm.generate, lm.stream, lm.score, lm.predict:
        with pytest.raises(GlassGPTError, match="classifier"):
            call("a")
    with pytest.raises(GlassGPTError, match="language model"):
        tiny.classify(["a"])


@pytest.mark.parametrize(("texts", "cause"), [("abc", "takes a list"), ([""], "empty"), ([None], "string")])
def test_bad_texts(lm, texts, cause):
    with pytest.raises(GlassGPTError, match=cause):
        lm.classify(texts)


def test_rows_in_and_the_same_rows_out(cli, folder, expected, tmp_path):
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_bytes(f'ID,Text,label\r\n007,"Hi, you",ham\r\n8,,spam\r\n9,{"a" * 70},ham\r\n'.encode("utf-8-sig"))
    status, _, err = cli("classify", "-m", folder, "-f", source, "-o", out)
    assert (status, "1 of 3 rows have no text" in err, "1 of 3 texts were too long" in err) == (0, True, True)
    first, empty, _ = csv.DictReader(io.StringIO(out.read_text("utf-8-sig")))
    assert list(first)[:5] == ["ID", "Text", "input_label", "label", "probability"]
    assert (first["ID"], first["Text"], first["input_label"]) == ("007", "Hi, you", "ham")
    np.testing.assert_allclose([float(first[f"probability_{name}"]) for name in LABELS], expected("Hi, you"), atol=1e-5)
    assert first["label"].lstrip("'") == LABELS[expected("Hi, you").argmax()]
    assert (empty["ID"], empty["label"]) == ("8", "")


def test_an_argument_lines_and_a_pipe_agree(cli, folder, tmp_path):
    (tmp_path / "lines.txt").write_text("one two\n\n")
    common = "classify", "-m", folder, "--json"
    outputs = {
        cli(*common, "one two").out,
        cli(*common, "-f", tmp_path / "lines.txt").out,
        cli(*common, stdin=b"one two\r\n").out,
        cli(*common, stdin=b'{"text": "one two"}\n').out,
    }
    assert [json.loads(line)["text"] for line in outputs] == ["one two"]


def test_an_error_names_its_row_and_spares_the_files(cli, folder, tiny_folder, tmp_path):
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("text\nfine\nü\n", "utf-8")
    out.write_text("earlier")
    assert "in.csv, line 3" in cli("classify", "-m", folder, "-f", source, "-o", out).err
    assert cli("classify", "-m", folder, "-f", source, "-o", source).status == 1
    assert "language model" in cli("classify", "-m", tiny_folder, "a", "-o", out).err
    assert (source.read_text("utf-8"), out.read_text()) == ("text\nfine\nü\n", "earlier")


def test_a_folder_of_files_that_spell_their_columns_differently(cli, folder, tmp_path):
    (tmp_path / "a.csv").write_text("id,text,label\n1,one,x\n")
    (tmp_path / "b.csv").write_text("ID,Text,Label\n2,two,y\n")
    (tmp_path / "c.jsonl").write_text('{"id": 3, "text": null, "label": "z"}\n')
    status, out, _ = cli("classify", "-m", folder, "-f", tmp_path, "--format", "csv")
    rows = csv.DictReader(io.StringIO(out))
    assert status == 0
    assert [(row["id"], row["text"], row["input_label"], row["file"], bool(row["label"])) for row in rows] == [
        ("1", "one", "x", str(tmp_path / "a.csv"), True),
        ("2", "two", "y", str(tmp_path / "b.csv"), True),
        ("3", "", "z", str(tmp_path / "c.jsonl"), False),
    ]
