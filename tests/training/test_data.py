import codecs
import gzip
import json
import os
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import character_tokenizer
from tokenizers.processors import TemplateProcessing

from glassgpt import GlassGPTError
from glassgpt.template import default_source
from glassgpt.text.chunks import PIECE
from glassgpt.text.inputs import Reading
from glassgpt.tokenizer import Tokenizer
from glassgpt.training import tokens
from glassgpt.training.batches import Examples, Windows
from glassgpt.training.corpus import Corpus
from glassgpt.training.vocabulary import learn_bpe

END = "<|endoftext|>"


def tokenise(corpus, folder, tokenizer=None):
    tokenizer = tokenizer or character_tokenizer()
    return tokens.tokenise(corpus, tokens.Encoder(tokenizer, default_source(tokenizer)), folder, show=False)


@pytest.fixture
def tokenised(tmp_path):
    """Writes files, and returns their token file under the tests' character tokenizer."""
    (tmp_path / "tokens").mkdir()

    def run(files, tokenizer=None, **reading):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tokenise(
            Corpus([tmp_path / name for name in files], Reading(**reading)), tmp_path / "tokens", tokenizer
        )[0]

    return run


def examples(file, tokenizer):
    """Each example's inputs and targets, as text."""
    data = Examples(file.open(), 256)
    batches = [data.batches(row[None], 1)[0] for row in data.sample(10**6)]
    return [(tokenizer.decode(batch.inputs[0]), tokenizer.decode(batch.targets)) for batch in batches]


def answers(*lengths):
    """Examples from the lengths of their prompts and answers."""
    scored = np.concatenate([[False] * prompt + [True] * answer for prompt, answer in lengths])
    ends = np.cumsum([sum(pair) for pair in lengths])
    return tokens.Tokens("answers", np.arange(len(scored)), np.stack([[0, *ends[:-1]], ends, 0 * ends], axis=1), scored)


def decoded(file):
    return character_tokenizer().decode(file.open().ids)


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture(scope="module")
def bpe(text):
    return learn_bpe(Corpus([text]), 280)


def test_documents_are_parted_by_end_of_text(tokenised):
    files = {
        "a.txt": "one",
        "empty.txt": "",
        "b.jsonl": jsonl({"text": "two"}, {"Text": "3"}),
        "c.csv": "n;text\n;four",
    }
    assert decoded(tokenised(files)) == END.join(["one", "two", "3", "four"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_change_nothing(tokenised, encoding):
    assert decoded(tokenised({"a.txt": "café\r\nb".encode(encoding)})) == "café\nb"
    assert decoded(tokenised({"a.jsonl": '{"text": "café\\r\\nb"}\r\n\r\n'.encode(encoding)})) == "café\nb"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "café".encode("latin-1")}, "a.txt is not utf-8.*encoding"),
        ({"a.txt": "cafe".encode("utf-16le")}, "a.txt holds NUL.*UTF-16"),
        ({"a.jsonl": jsonl({"text": "a"}, {"body": "b"})}, "line 2: a row needs the fields.*'body'"),
        ({"a.jsonl": jsonl({"prompt": "a", "completion": 7})}, "line 1: the field 'completion' must be a string"),
        ({"a.jsonl": jsonl({"text": "a"}, {"prompt": "a", "completion": "b"})}, "line 2 mix plain text with examples"),
        ({"a.jsonl": jsonl({"text": "a"}, {"text": "ß"})}, "line 2: .*never seen the character 'ß'"),
        ({"a.jsonl": jsonl({"prompt": "a", "output": "b", "response": "c"})}, "both 'output' and 'response'"),
        ({"a.jsonl": jsonl({"messages": [{"role": "tool", "content": "a"}]})}, "line 1: the role of message 1"),
        ({"a.jsonl": jsonl({"messages": [{"from": "gpt", "value": "a"}]})}, "line 1: .*another before it"),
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
    assert examples(file, bpe) == [
        ("### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n3", "3" + END),
        ("### Instruction:\nGreet\n\n### Response:\nHello", "Hello" + END),
        (END + "x", "x" + END),
    ]


def test_only_the_assistants_turns_are_scored_in_either_spelling(tokenised, bpe):
    turns = [("system", "system", "Be brief"), ("user", "human", "Hi"), ("assistant", "gpt", "Yes")]
    turns += [("user", "human", f"Bye{END}"), ("assistant", "gpt", "No"), ("user", "human", "Unanswered")]
    openai = {"messages": [{"role": role, "content": text} for role, _, text in turns]}
    sharegpt = {"system": "Be brief", "conversations": [{"from": role, "value": text} for _, role, text in turns[1:]]}
    file = tokenised({"a.jsonl": jsonl(openai, sharegpt)}, bpe)
    asking = "### Instruction:\n{}\n\n### Response:\n".format
    whole = f"Be brief\n\n{asking('Hi')}Yes{END}\n\n{asking('Bye' + END)}No"
    assert examples(file, bpe) == [(whole, f"Yes{END}No{END}")] * 2
    assert np.count_nonzero(file.open().ids == bpe.eos_ids[0]) == 4  # the one that was typed stays text


def test_a_table_keeps_the_space_before_a_completion(tokenised, bpe):
    file = tokenised({"a.csv": 'prompt,completion\n"The capital is"," Paris"\n'}, bpe)
    assert examples(file, bpe) == [("The capital is Paris", " Paris" + END)]


def test_whatever_is_not_learned_is_named_even_when_the_tokens_are_reused(tokenised, bpe):
    table = "id,prompt,input,output\n1,Add,1+2=,3\n2,Greet,,\n3,Part,, \n"
    for _ in range(2):
        with pytest.warns(UserWarning) as notes:
            assert examples(tokenised({"a.csv": table}, bpe), bpe) == [("Add\n\n1+2=3", "3" + END)]
        unused, empty = (str(note.message) for note in notes)
        assert "not trained on: 'id'" in unused
        assert "empty text or answer: 2" in empty and empty.endswith("a.csv, line 3")
    with pytest.warns(UserWarning, match="not trained on: 'Label'; to learn labels, name their field with `label`"):
        tokenised({"b.csv": "Label,Text\nham,Hello\n"})


def test_any_column_and_gzip_and_an_array_of_strings_are_read(tokenised):
    assert decoded(tokenised({"a.jsonl.gz": gzip.compress(b'{"Body": "one"}')}, field="body")) == "one"
    assert decoded(tokenised({"a.json": '["one", "two"]'})) == f"one{END}two"


@pytest.mark.filterwarnings("ignore:.*is learned as")
def test_a_beginning_token_opens_every_document_and_prompt(tokenised):
    tokenizer = Tokenizer.from_characters([*"abc\n", "<s>", END])
    tokenizer.inner.add_special_tokens(["<s>"])
    tokenizer.inner.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 4)])
    tokenizer = Tokenizer(tokenizer.inner)
    assert tokenizer.decode(tokenised({"a.txt": "a", "b.txt": "b"}, tokenizer).open().ids) == f"<s>a{END}<s>b"
    file = tokenised({"a.jsonl": jsonl({"prompt": "a", "completion": "b"})}, tokenizer)
    assert examples(file, tokenizer) == [("<s>ab", "b" + END)]


def test_a_prompt_that_fills_the_context_is_skipped_and_a_long_answer_cut():
    data = Examples(answers((9, 3), (7, 11), (2, 5)), 8)
    assert (data.skipped, data.cut, data.sample(100)[:, :3].tolist()) == (1, 1, [[12, 8, 2], [30, 6, 5]])


@pytest.mark.parametrize("pack", [False, True])
def test_one_long_example_does_not_shrink_the_batches_of_short_ones(pack):
    data = Examples(answers(*[(1, 10)] * 7, (1, 100)), 100)
    shapes = [tuple(batch.inputs.shape) for batch in data.batches(data.sample(10**6), None, 60, pack)]
    assert shapes == [(1, 100), (6, 10), (1, 10)]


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
        file = tokenise(Corpus([tmp_path / "a.txt"]), tmp_path)[0]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert file.count == 6 * copies
    assert peaks[1] < 1.2 * peaks[0]


def test_a_changed_corpus_is_tokenised_again_even_at_the_same_size_and_date(tokenised, tmp_path):
    tokenised({"a.txt": "cat"})
    assert tokenise(Corpus([tmp_path / "a.txt"]), tmp_path / "tokens")[1]
    before = (tmp_path / "a.txt").stat()
    (tmp_path / "a.txt").write_text("dog")
    os.utime(tmp_path / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    file, reused = tokenise(Corpus([tmp_path / "a.txt"]), tmp_path / "tokens")
    assert (reused, decoded(file)) == (False, "dog")
    file.stem.with_suffix(".ids").write_bytes(b"\0\0")
    assert decoded(tokenised({"a.txt": "dog"})) == "dog"


def test_a_new_bpe_tokenizer_learns_words_and_spells_anything(bpe):
    assert (bpe.size, bpe.eos_ids) == (280, (279,))
    assert len(bpe.encode(" the cat sat on a mat")) <= 10
    assert bpe.decode(bpe.encode(f"日本 {END}")) == f"日本 {END}"


def test_the_size_of_a_new_vocabulary_does_not_depend_on_the_encoding(tmp_path):
    text = " ".join(map(str, range(90_000)))[:400_000]
    (tmp_path / "a.txt").write_bytes(codecs.BOM_UTF16_LE + text.encode("utf-16le"))
    assert learn_bpe(Corpus([tmp_path / "a.txt"]), None).size == 512


@given(st.integers(1, 9), st.integers(1, 60), st.integers(1, 7))
def test_windows_cover_each_target_once(context, extra, batch):
    data = Windows(np.arange(context + extra), context)
    assert sorted(t for part in data.batches(data.sample(10**6), batch) for t in part.targets.tolist()) == [
        *range(1, context + extra)
    ]
    rows = np.concatenate([data.shuffled(i * batch, batch, seed=1) for i in range(2 * data.count)])
    assert rows.tolist() == Windows(data.ids, context).shuffled(0, len(rows), seed=1).tolist()
    assert ((rows[:, 1] == context) & (rows[:, 0] >= 0)).all()
    assert (
        max(Counter(t for start, length, *_ in rows[: data.count] for t in range(start, start + length)).values()) == 1
    )


def test_an_empty_instruction_does_not_hide_a_prompt(tokenised, bpe):
    rows = {"instruction": None, "prompt": "Q:", "completion": "A"}, {"prompt": "", "Instruction": "Q", "output": "A"}
    found = examples(tokenised({"a.jsonl": jsonl(*rows)}, bpe), bpe)
    assert [inputs for inputs, _ in found] == ["Q:A", "### Instruction:\nQ\n\n### Response:\nA"]
    with pytest.raises(GlassGPTError, match="both 'instruction' and 'prompt'"):
        tokenised({"a.jsonl": jsonl(rows[0] | {"instruction": "P"})}, bpe)


def test_a_whole_number_is_one_label_however_a_table_spells_it(tmp_path, bpe):
    (path := tmp_path / "a.csv").write_text("text,label\na,1\nb,1.0\nc,10\nd,2.00\ne,-1.0\n")
    assert Corpus([path], label="label").labels(bpe) == ("-1", "1", "2", "10")


@pytest.mark.parametrize(("name", "yes", "no"), [("weight", 1.0, 0), ("train", True, False), ("Loss", True, False)])
def test_a_mark_on_a_turn_is_accepted_only_if_it_is_followed(tokenised, bpe, name, yes, no):
    def chat(user, assistant):
        turns = [
            {"role": "user", "content": "Hi", name: user},
            {"role": "assistant", "content": "Yes", name: assistant},
        ]
        return tokenised({"a.jsonl": jsonl({"messages": turns})}, bpe)

    assert examples(chat(no, yes), bpe)[0][1] == examples(chat(None, None), bpe)[0][1] == "Yes" + END
    for marks in [(None, no), (None, 0.5), (0.5 if name == "weight" else yes, yes)]:
        with pytest.raises(GlassGPTError, match=f"line 1: a turn has '{name.lower()}'"):
            chat(*marks)


def test_a_prompt_that_runs_into_its_completion_is_shown_once(tokenised, bpe):
    with pytest.warns(UserWarning, match="line 3 is learned as 'The capital isParis'") as notes:
        tokenised({"a.csv": "prompt, completion\n1+1=, 2\nThe capital is, Paris\nIts river is, the Seine\n"}, bpe)
    assert len(notes) == 1
