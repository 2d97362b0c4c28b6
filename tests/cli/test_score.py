import codecs
import io
import json
import re
import sys
from dataclasses import asdict

import pandas
import pytest
from styles import styled
from support import tiny_model

import glassgpt
from glassgpt.cli.rows import JsonRows
from glassgpt.cli.score_output import Report
from glassgpt.scoring import windows
from glassgpt.text import inputs
from glassgpt.tokenizer import Tokenizer

SENTENCES = ["The café, at last.", "Long and winding. " * 8 + "End"]


@pytest.fixture
def score(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: cli("score", "--model", tiny_folder, *arguments, **options)


def rows(outcome):
    assert (outcome.status, outcome.err) == (0, "")
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_tokens_are_those_of_the_python_call(score, tiny):
    found, expected = pandas.DataFrame(rows(score(SENTENCES[1], "--json"))), tiny.score(SENTENCES[1])
    assert found.token.tolist() == expected.tokens and found.token_id.tolist() == expected.ids
    assert found.token_number.tolist() == list(range(1, len(expected.ids) + 1))
    assert found[["start", "end"]].to_numpy().tolist() == expected.offsets.tolist()
    for column in ("logprob", "surprisal", "entropy", "rank"):
        values = getattr(expected, "entropies" if column == "entropy" else f"{column}s")
        assert found[column][1:].tolist() == pytest.approx(values[1:], abs=1e-4)


def test_a_first_token_is_null_never_zero(score):
    (row,) = rows(score("H", "--json"))
    assert [row[name] for name in ("logprob", "surprisal", "rank", "entropy")] == [None] * 4
    (row,) = rows(score("H", "--json", "--by", "text"))
    assert [row[name] for name in ("tokens", "logprob", "surprisal", "perplexity")] == [0, None, None, None]


def test_a_spreadsheet_becomes_word_surprisals(score, tiny, tmp_path):
    table = f"Item;Word;Sentence\r\n7;a;{SENTENCES[0]}\r\n;;\r\n8;b;\r\n9;c;{SENTENCES[1]} \r\n"
    (tmp_path / "my é.csv").write_bytes(table.encode("utf-8-sig"))
    assert score("-f", "my é.csv", "--by", "word", "--bos", "--keep", "item", "--keep", "word", "-o", "w.csv")[0] == 0
    assert (tmp_path / "w.csv").read_bytes().startswith(codecs.BOM_UTF8)
    found = pandas.read_csv("w.csv")
    expected = pandas.DataFrame(asdict(w) for one in tiny.score_batch(SENTENCES, bos=True) for w in one.words)
    assert found.word.tolist() == " ".join(SENTENCES).split()
    assert found[["text_number", "item", "input_word"]].drop_duplicates().values.tolist() == [[1, 7, "a"], [3, 9, "c"]]
    for column in ("start", "end", "surprisal", "surprisal_corrected"):
        assert found[column].tolist() == pytest.approx(expected[column].tolist(), abs=1e-3)


def test_every_way_in(score, tiny, tmp_path):
    jsonl = "".join(json.dumps({"Body": text}) + "\n" for text in SENTENCES)
    for name, text in {"a": SENTENCES[0], "b": SENTENCES[1], "lines": "\n\n".join(SENTENCES), "a.jsonl": jsonl}.items():
        (tmp_path / name).write_text(text, "utf-8")
    expected = [one.perplexity for one in tiny.score_batch(SENTENCES)]
    for arguments, stdin in [
        (["-f", "a", "-f", "b"], ""),
        (["-f", "lines", "--lines"], ""),
        (["-f", "a.jsonl", "--field", "body"], ""),
        (["--field", "body"], jsonl),
        (["-", "--lines"], "\n".join(SENTENCES)),
    ]:
        found = rows(score(*arguments, "--by", "text", "--json", stdin=stdin.encode()))
        assert [row["perplexity"] for row in found] == pytest.approx(expected, rel=1e-4)
    assert [row["file"] for row in rows(score("-f", "a", "-f", "b", "--by", "text", "--json"))] == ["a", "b"]
    assert rows(score("-", "--json", stdin=b"Hi\n")) == rows(score("Hi", "--json"))
    assert "put --file before it" in score("lines").err


@pytest.fixture
def any_text(monkeypatch):
    """Makes the command use a model that knows every ASCII character."""
    lm = tiny_model(tokenizer=Tokenizer.from_characters([*map(chr, range(128))]))
    monkeypatch.setattr(glassgpt, "load", lambda *_, **__: lm, raising=False)


def test_csv_holds_no_formula_and_reads_back(score, any_text):
    texts = ["=1+1", " @SUM(A1)", "+a", "-b", "\tc", "'=d", "'tis", "-1.5", "NA", 'a,"b"\nc;', " "]
    jsonl = "\n".join(json.dumps({"text": text, "=x": text}) for text in texts).encode()
    out = score("--field", "text", "--keep", "=x", "--by", "text", "--format", "csv", stdin=jsonl).out
    found = pandas.read_csv(io.StringIO(out), keep_default_na=False, na_values=[""])
    assert found.text.tolist() == found["'=x"].tolist() == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert found.text.str.replace(r"^'(?='*(\s*[=+\-@]|\t))", "", regex=True).tolist() == texts  # as the docs say
    assert found.perplexity.dtype == float


@pytest.mark.parametrize("command", ["score --lines", "generate -f -", "eval cloze -", "eval choice -"])
def test_a_character_that_cannot_be_seen_is_pointed_out(cli, monkeypatch, command):
    lm, lines = tiny_model(tokenizer=styled("gpt2")), ["a café", "\ufeffa b", "a\xa0b c", "a cafe\u0301"]
    if "choice" in command:
        lines = ["good,bad", "a,b", "a,a\xa0b", "a,cafe\u0301"]
    monkeypatch.setattr(glassgpt, "load", lambda *_, **__: lm)
    status, _, err = cli(*command.split(), stdin="\n".join(lines).encode())
    assert status == 0 and err.count("\n") == 1 and "line 3: U+00A0 (no-break space)" in err


@pytest.mark.parametrize("format", ["table", "color", "csv"])
@pytest.mark.parametrize("by", ["token", "word", "text"])
def test_a_text_cannot_control_the_terminal(score, any_text, format, by):
    out = score("a\x1b]0;x\x07 b\0\r", "--format", format, "--by", by).out
    assert "\\x1b" in out and not re.search("[\x1b\x07\0\r]", re.sub(r"\x1b\[[\d;]+m", "", out))


def test_the_table(score, tiny):
    lines, expected = score("Hi you", "--by", "word").out.splitlines(), tiny.score("Hi you")
    word = expected.words[1]
    assert lines[0].split() == ["start", "end", "surprisal", "surprisal_corrected", "word"]
    assert lines[1].split() == ["0", "2", "-", "-", '"Hi"']
    assert lines[2].split() == ["3", "6", f"{word.surprisal:.3f}", f"{word.surprisal_corrected:.3f}", '"you"']
    assert lines[3].startswith(f"perplexity {expected.perplexity:,.3f}")


@pytest.mark.parametrize("by", ["token", "word"])
def test_colored_text_is_the_text(score, by):
    text = SENTENCES[1] + "\n\n again "
    out = score(text, "--format", "color", "--by", by).out.split("\n\n", 1)[1]
    assert re.sub(r"\x1b\[[\d;]+m", "", out).startswith(text + "\nperplexity")
    bits = [row["surprisal"] for row in rows(score(text, "--json", "--by", by))[1:] if row[by] != "\n"]
    shades = [(231, 230, 229, 222, 215, 209, 203)[min(6, int(value / 3))] for value in bits]
    assert list(map(int, re.findall(r"48;5;(\d+)", out))) == shades


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "in.csv", "-o", "./in.csv"], "in.csv is also an input"),
        (["-f", "bad.jsonl", "-o", "out.csv"], "bad.jsonl, line 2: not valid JSON"),
        (["-f", "unseen.csv", "-o", "out.csv"], "unseen.csv, line 3: this model has never seen the character"),
        (["-f", "empty.csv", "-o", "out.csv"], "there are no texts in empty.csv"),
        (["-f", "headless.csv"], "add a header row"),
        (["-f", "in.csv", "--keep", "id"], "in.csv, line 2: there is no field 'id'"),
        (["-f", "in.csv", "--lines", "--field", "text"], "not both"),
        (["-f", "absent.txt"], "cannot read absent.txt"),
        (["in.csv", "--field", "text"], "put --file before"),
        (["a", "-f", "in.csv"], "not both"),
        (["a", "--keep", "id"], "this input has none"),
        (["a", "-o", "absent/out.csv"], "a folder that exists"),
        (["a", "-o", "out.xlsx"], "end --out in one of"),
        (["a", "--by", "line"], "--by must be one of"),
        (["a", "--json", "--format", "csv"], "not both"),
        (["a", "--stride", "65"], "stride must be"),
    ],
)
def test_bad_input_is_one_line_and_loses_nothing(score, tmp_path, arguments, message):
    files = {"in.csv": "text\na b", "out.csv": "old", "bad.jsonl": '{"text": "a"}\n{', "unseen.csv": "text\na\nñ"}
    files |= {"empty.csv": "text\n", "headless.csv": "One sentence.\nAnother."}
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    status, out, err = score(*arguments)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1
    assert {path.name: path.read_text("utf-8") for path in tmp_path.iterdir()} == files


def test_rows_come_before_a_long_text_is_read_and_ctrl_c_leaves_no_file(score, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(JsonRows, "write", interrupt)
    assert score("-f", "-", "-o", "a.jsonl", stdin=b"some more words\n" * 100_000).status == 130
    assert 0 < sys.stdin.buffer.tell() <= 200_000 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("content", ['{"text": "One two"}\n{"text": "Three"}\n', "id,text\n1,One two\n2,Three\n"])
@pytest.mark.parametrize("arguments", [[], ["-"], ["--file", "-"]])
def test_rows_on_a_pipe_are_rows(score, content, arguments):
    found = rows(score(*arguments, "--by", "text", "--json", stdin=content.encode()))
    assert [row["text"] for row in found] == ["One two", "Three"]


def test_every_model_is_scored_and_named(score, tiny, tiny_folder, tmp_path):
    other = tiny_model(seed=1)
    other.save(tmp_path / "other")
    found = rows(score("-m", "other", "--by", "text", "--json", stdin=b"a b"))
    assert [row["model"] for row in found] == [tiny_folder, "other"]
    assert [row["perplexity"] for row in found] == pytest.approx([lm.score("a b").perplexity for lm in (tiny, other)])
    status, _, err = score("a b", "-m", "./missing", "-m", "other")
    assert status == 1 and "missing" in err


@pytest.mark.parametrize("format", ["table", "color", "csv", "jsonl"])
@pytest.mark.parametrize("by", ["token", "word", "text"])
def test_a_kept_column_is_in_every_output(score, format, by):
    out = score("--keep", "id", "--by", by, "--format", format, stdin=b"id,text\nx77,One two\n").out
    assert "x77" in out


def test_a_prompt_is_read_and_not_scored(score, tiny):
    (row,) = rows(score(" b c", "--prompt", "a", "--by", "text", "--json"))
    assert (row["tokens"], row["logprob"]) == (4, pytest.approx(tiny.score("a b c").totals.logprob, abs=1e-4))


def test_the_window_is_reported(score, tiny, monkeypatch):
    monkeypatch.setattr(windows, "DEFAULT_WINDOW", 16)
    status, out, err = score(SENTENCES[1])
    assert status == 0 and "window 16, stride 8" in out and "windows of 16 tokens" in err
    (row,) = rows(score(SENTENCES[1], "--window", 20, "--by", "text", "--json"))
    assert (row["window"], row["stride"]) == (20, 10)
    assert row["logprob"] == pytest.approx(tiny.score(SENTENCES[1], window=20).totals.logprob, abs=1e-3)


def test_out_replaces_no_input_or_model(score, tiny, tmp_path, monkeypatch):
    tiny.save(tmp_path / "m")
    (tmp_path / "s.csv").write_text("text\na b")
    assert "part of a model" in score("a b", "--json", "--out", "m/config.json").err
    with (tmp_path / "s.csv").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert glassgpt.cli.run(["score", "-m", "m", "--file", "-", "--out", "s.csv"]) == 1
    assert (tmp_path / "s.csv").read_text() == "text\na b"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and links")
def test_out_keeps_mode_and_link(score, tmp_path):
    (tmp_path / "s.csv").touch()
    (tmp_path / "s.csv").chmod(0o600)
    (tmp_path / "link.csv").symlink_to("s.csv")
    assert score("a b", "--out", "link.csv").status == 0 and (tmp_path / "link.csv").is_symlink()
    assert (tmp_path / "s.csv").stat().st_mode & 0o777 == 0o600 and len(pandas.read_csv("s.csv")) == 3


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", '{"text": " Paris is"}', []),
        ("a.csv", 'id,text\n1," Paris is "', []),
        ("a.tsv", "id\ttext\n1\t Paris is", []),
        ("a.txt", " Paris is \n", ["--lines"]),
        ("a.csv", "id,word\n1, Paris \n1,  is", ["--join", "id"]),
    ],
)
def test_a_text_keeps_the_space_between_it_and_a_prompt(score, tiny, tmp_path, name, content, flags):
    (tmp_path / name).write_text(content)
    (row,) = rows(score("-f", name, "--prompt", "The capital", "--by", "text", "--json", *flags))
    assert row["tokens"] == len(" Paris is")
    assert row["logprob"] == pytest.approx(tiny.score(" Paris is", prompt="The capital").logprobs.sum(), abs=1e-4)


def test_a_megabyte_without_spaces_is_streamed(cli, tmp_path, monkeypatch):
    text, counts, held = "".join(map(chr, range(0x4E00, 0x4E00 + 50))) * 7000, {"read": 0, "written": 0}, []
    (tmp_path / "a.txt").write_text(text, "utf-8")
    tiny_model(n_layers=1, tokenizer=Tokenizer.from_characters([*text[:50], "<|endoftext|>"])).save(tmp_path / "model")
    read_chunks, write = inputs.read_chunks, Report.write

    def counted_chunks(*arguments):
        counts["read"] = 0  # a first pass finds the size
        for chunk in read_chunks(*arguments):
            counts["read"] += len(chunk)
            yield chunk

    def counted_write(self, labels, rows, part):
        held.append(counts["read"] - counts["written"])
        counts["written"] += len(part.ids)
        write(self, labels, rows, part)

    monkeypatch.setattr(inputs, "read_chunks", counted_chunks)
    monkeypatch.setattr(Report, "write", counted_write)
    (row,) = rows(
        cli("score", "-m", tmp_path / "model", "-f", tmp_path / "a.txt", "--by", "text", "--stride", 64, "--json")
    )
    assert len(text.encode()) > 1 << 20 and row["tokens"] == len(text) - 1
    assert max(held) < len(text) / 4
