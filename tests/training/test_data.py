import codecs
import json
import os
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import character_tokenizer

from glassgpt import GlassGPTError
from glassgpt.text.chunks import PIECE
from glassgpt.training import tokens
from glassgpt.training.batches import Examples, Windows
from glassgpt.training.corpus import Corpus
from glassgpt.training.settings import TrainSettings
from glassgpt.training.start import split

END = "<|endoftext|>"


@pytest.fixture
def tokenised(tmp_path):
    """Writes files, and returns their token file under the tests' character tokenizer."""
    (tmp_path / "tokens").mkdir()

    def run(files, tokenizer=None):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = Corpus([tmp_path / name for name in files], "utf-8")
        return tokens.tokenise(found, tokenizer or character_tokenizer(), tmp_path / "tokens", show=False)

    return run


def decoded(file):
    return character_tokenizer().decode(file.open().ids)


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture(scope="module")
def bpe(text):
    return tokens.make_tokenizer(TrainSettings(vocab_size=280), [Corpus([text], "utf-8")])


def test_documents_are_parted_by_end_of_text(tokenised):
    files = {
        "a.txt": "one",
        "empty.txt": "",
        "b.jsonl": jsonl({"text": "two"}, {"Text": "3"}),
        "c.csv": "n;text\n1;four",
    }
    assert decoded(tokenised(files)) == END.join(["one", "two", "3", "four"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_change_nothing(tokenised, encoding):
    assert decoded(tokenised({"a.txt": "café\r\nb".encode(encoding)})) == "café\nb"
    assert decoded(tokenised({"a.jsonl": '{"text": "café\\r\\nb"}\r\n\r\n'.encode(encoding)})) == "café\nb"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "café".encode("latin-1")}, "a.txt is not utf-8.*--encoding"),
        ({"a.txt": "cafe".encode("utf-16le")}, "a.txt holds NUL.*--encoding"),
        ({"a.jsonl": jsonl({"text": "a"}, {"body": "b"})}, "line 2: a row needs the fields.*'body'"),
        ({"a.jsonl": jsonl({"prompt": "a", "completion": 7})}, "line 1: the field 'completion' must be a string"),
        ({"a.jsonl": jsonl({"text": "a"}, {"prompt": "a", "completion": "b"})}, "line 2 mix plain text with examples"),
        ({"a.jsonl": jsonl({"text": "a"}, {"text": "ß"})}, "line 2: .*never seen the character 'ß'"),
        ({"a.jsonl": '{"text": "\\ud800"}'}, "line 1: .*not valid Unicode"),
    ],
)
def test_bad_data_is_named_and_leaves_no_tokens(tokenised, tmp_path, files, message):
    with pytest.raises(GlassGPTError, match=message):
        tokenised(files)
    assert not list((tmp_path / "tokens").iterdir())


def test_only_answers_and_their_end_of_text_are_scored(tokenised, bpe):
    rows = [{"instruction": "Add", "input": "1 2", "output": "3"}, {"Instruction": "Greet", "Output": "Hello"}]
    file = tokenised({"a.json": json.dumps([*rows, {"prompt": "", "completion": "x"}], indent=2)}, bpe)
    data = Examples(*file.open(), 128)
    batches = [data.batches(row[None], 1)[0] for row in data.sample(10**6)]
    assert [bpe.decode(batch.targets) for batch in batches] == ["3" + END, "Hello" + END, "x" + END]
    assert [bpe.decode(batch.inputs[0]) for batch in batches] == [
        "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n3",
        "### Instruction:\nGreet\n\n### Response:\nHello",
        END + "x",
    ]


def test_a_prompt_that_fills_the_context_is_skipped_and_a_long_answer_cut():
    data = Examples(np.arange(60), np.array([[0, 8, 12], [12, 19, 30], [30, 32, 39]]), 8)
    assert (data.skipped, data.cut, data.sample(100).tolist()) == (1, 1, [[12, 19, 21], [30, 32, 39]])


def test_one_long_example_does_not_shrink_the_batches_of_short_ones():
    rows = np.array([[0, 1, 11]] * 7 + [[0, 1, 101]])
    assert [tuple(b.inputs.shape) for b in Examples(np.arange(101), rows, 100).batches(rows, None, 60)] == [
        (1, 100),
        (6, 10),
        (1, 10),
    ]


def test_a_long_document_has_the_ids_of_the_whole(tokenised, bpe, text):
    whole = text.read_text(encoding="utf-8").replace("\n", " \n\n") * 30
    assert len(whole) > 2 * PIECE
    assert tokenised({"a.txt": whole}, bpe).open().ids.tolist() == bpe.encode(whole)


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "GROUP", PIECE)
    peaks = []
    for copies in (40_000, 160_000):
        (tmp_path / "a.txt").write_text("a cat " * copies)
        tracemalloc.start()
        file = tokens.tokenise(Corpus([tmp_path / "a.txt"], "utf-8"), character_tokenizer(), tmp_path, show=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert file.count == 6 * copies
    assert peaks[1] < 1.2 * peaks[0]


def test_a_changed_corpus_is_tokenised_again_even_at_the_same_size_and_date(tokenised, tmp_path):
    assert not tokenised({"a.txt": "cat"}).reused
    assert tokenised({"a.txt": "cat"}).reused
    before = (tmp_path / "a.txt").stat()
    (tmp_path / "a.txt").write_text("dog")
    os.utime(tmp_path / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    file = tokens.tokenise(Corpus([tmp_path / "a.txt"], "utf-8"), character_tokenizer(), tmp_path / "tokens", False)
    assert (file.reused, decoded(file)) == (False, "dog")
    file.path.write_bytes(b"\0\0")
    assert decoded(tokenised({"a.txt": "dog"})) == "dog"


def test_a_new_bpe_tokenizer_learns_words_and_spells_anything(bpe):
    assert (bpe.size, bpe.eos_ids) == (280, (279,))
    assert len(bpe.encode(" the cat sat on a mat")) <= 10
    assert bpe.decode(bpe.encode(f"日本 {END}")) == f"日本 {END}"


def test_the_size_of_a_new_vocabulary_does_not_depend_on_the_encoding(tmp_path):
    text = " ".join(map(str, range(90_000)))[:400_000]
    (tmp_path / "a.txt").write_bytes(codecs.BOM_UTF16_LE + text.encode("utf-16le"))
    assert tokens.make_tokenizer(TrainSettings(), [Corpus([tmp_path / "a.txt"], "utf-8")]).size == 512


def test_a_folder_gives_its_text_files_in_order(tmp_path):
    for name in [
        "b.TXT",
        "a/é x.md",
        "photo.png",
        ".git/c.txt",
        "run/log.jsonl",
        "old/model.safetensors",
        "old/x.json",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    notes = []
    found = Corpus.find([str(tmp_path)], "utf-8", tmp_path / "run", notes.append)
    assert found.files == [tmp_path / "b.TXT", tmp_path / "a/é x.md"]
    assert notes[0].endswith("left out for their suffix: 1")


@given(st.integers(1, 9), st.integers(1, 60), st.integers(1, 7))
def test_windows_cover_each_target_once(context, extra, batch):
    data = Windows(np.arange(context + extra), context)
    assert sorted(t for part in data.batches(data.sample(10**6), batch) for t in part.targets.tolist()) == [
        *range(1, context + extra)
    ]
    rows = np.concatenate([data.shuffled(i * batch, batch, seed=1) for i in range(2 * data.count)])
    assert rows.tolist() == Windows(data.tokens, context).shuffled(0, len(rows), seed=1).tolist()
    assert ((rows[:, 2] - rows[:, 1] == context) & (rows[:, 0] >= 0)).all()
    assert max(Counter(t for _, first, end in rows[: data.count] for t in range(first, end)).values()) == 1


def test_the_last_tenth_is_held_out_up_to_a_cap(tokenised, monkeypatch):
    file = tokenised({"a.txt": "a" * 900 + "b" * 100})
    data, held_out = split([file], 8)
    assert [character_tokenizer().decode(part.tokens) for part in (data, held_out)] == ["a" * 900, "b" * 100]
    monkeypatch.setattr("glassgpt.training.start.MOST_HELD_OUT_TOKENS", 30)
    assert [len(part.tokens) for part in split([file], 8)] == [970, 30]
    assert [len(part.tokens) for part in split([file, tokenised({"v.txt": "val"})], 8)] == [1000, 3]
