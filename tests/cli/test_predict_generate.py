import json
import os
import re
import signal
import subprocess
import sys

import pytest

from glassgpt.cli import terminal

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from glassgpt.cli import main; main()"


def test_predict_without_torch():
    command = [sys.executable, "-c", WITHOUT_TORCH, "predict", "The cat sat", "--top", "3"]
    lines = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()
    rows = [re.fullmatch(r"(.*?) +([\d.]+)% █+.?", line).groups() for line in lines]
    assert rows == [('" on"', "22.4"), ('" in"', "13.2"), ('" down"', "7.3"), ("50,254 others", "57.1")]


def test_generate(cli):
    result = cli("generate", "Every effort moves you", "--temperature", 0, "--max-tokens", 20)
    assert result.out == " forward.\n\nThe first step is to understand the importance of your work.\n\nThe second\n"


def test_prompts_from_an_argument_standard_input_or_a_file(cli, tiny, tiny_folder, tmp_path):
    common = "generate", "--model", tiny_folder, "--seed", 5
    expected = [tiny.generate(prompt, seed=5).text for prompt in ("café", "b")]
    assert cli(*common, "café").out == cli(*common, stdin="café\n".encode()).out == expected[0] + "\n"
    (tmp_path / "prompts").write_bytes("café \r\n\r\nb".encode("utf-8-sig"))
    lines = cli(*common, "--file", tmp_path / "prompts", "--json").out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == expected


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.txt", " one, two \nb\n", []),
        ("a.jsonl", '{"id": 1, "prompt": " one, two"}\n{"id": 2, "prompt": "b"}\n', []),
        ("a.json", '[" one, two", "b"]', []),
        ("a.csv", 'id,Prompt\r\n1," one, two"\r\n2,b\r\n', []),
        ("a.tsv", "id\tquestion\n1\t one, two\n2\tb\n", ["--field", "question"]),
    ],
)
def test_a_file_of_rows_gives_its_prompts_and_not_its_syntax(cli, tiny, tiny_folder, tmp_path, name, content, flags):
    (tmp_path / name).write_bytes(content.encode())
    expected = [(prompt, tiny.generate(prompt, seed=5).text) for prompt in (" one, two", "b")]
    for file in tmp_path / name, "-":
        result = cli("generate", "-m", tiny_folder, "--seed", 5, "--json", "-f", file, *flags, stdin=content.encode())
        assert [(row["prompt"], row["text"]) for row in map(json.loads, result.out.splitlines())] == expected


def test_a_field_makes_a_pipe_a_file_of_prompts(cli, tiny_folder):
    out = cli("generate", "-m", tiny_folder, "--field", "q", "--json", stdin=b"id,q\n1,one\n2,two\n").out
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == ["one", "two"]


def test_a_bad_row_is_named_before_anything_is_written(cli, tiny_folder, tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nfine\nü\n", "utf-8")
    status, out, err = cli("generate", "-m", tiny_folder, "-f", tmp_path / "a.csv")
    assert (status, out, "a.csv, line 3" in err) == (1, "", True)


def test_choices(cli, tiny, tiny_folder):
    command = "predict", "Hello", "-m", tiny_folder, "--choice", " you all", "--choice", "!"
    expected = tiny.predict("Hello", choices=[" you all", "!"]).top
    assert json.loads(cli(*command, "--json").out)["top"] == [vars(one) for one in expected]
    shares = re.findall(r'^".*" +(\S+)%', cli(*command).out, re.MULTILINE)
    assert list(map(float, shares)) == pytest.approx([100 * one.probability for one in expected], rel=0.2, abs=0)


def test_a_schema_or_a_regex(cli, tiny_folder, tmp_path):
    (tmp_path / "schema.json").write_bytes('{"enum": [123456]}\r\n'.encode("utf-8-sig"))
    common = "generate", "Say", "-m", tiny_folder
    assert cli(*common, "--schema", tmp_path / "schema.json") == (0, "123456\n", "")
    assert "not complete" in cli(*common, "--schema", tmp_path / "schema.json", "--max-tokens", 2).err
    assert re.fullmatch("[0-9]{4}\n", cli(*common, "--regex", "[0-9]{4}").out)


def test_models_side_by_side(cli, tiny, tiny_folder):
    models = "--model", tiny_folder, "--model", "gpt2"
    first, second = map(json.loads, cli("predict", "The cat sat", *models, "--json").out.splitlines())
    assert (first["top"][0]["id"], second["top"][0]["text"]) == (tiny.predict("The cat sat").top[0].id, " on")
    assert cli("predict", "The cat sat", *models).out.splitlines()[1].count("%") == 2
    assert cli("generate", "The", *models, "--max-tokens", 2).out.count("── ") == 2


def test_a_cut_prompt_is_reported(cli, tiny_folder):
    for command in ["predict"], ["generate"], ["score", "b", "--stride", 1, "--prompt"]:
        assert "first 6 tokens were cut" in cli(*command, "a" * 70, "--model", tiny_folder).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a", "--temperature", "nan"], "temperature"),
        (["a", "--temperature", "hot"], "temperature"),
        (["a", "--colour"], "--colour"),
        (["ü"], "'ü'"),
        (["--file", "missing.txt"], "missing.txt"),
        (["a", "--instruct"], "no template"),
        (["a", "--schema", "missing.json"], "missing.json"),
        (["a", "--regex", "("], "regex"),
        (["a", "--field", "text"], "--file"),
        (["a", "--context", "65"], "--context"),
    ],
)
def test_an_error_is_one_line(cli, tiny_folder, arguments, cause):
    status, out, err = cli("generate", "--model", tiny_folder, *arguments)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_text_cannot_control_the_terminal():
    assert terminal.visible("a\x1b[2J\x9b\r\tb\n") == "a\\x1b[2J\\x9b\\r\tb\n"


@pytest.mark.parametrize("how", ["ctrl-c", "head"])
def test_stopping_leaves_no_traceback(tiny_folder, how):
    if how == "ctrl-c" and sys.platform == "win32":
        pytest.skip("POSIX signals")
    command = [sys.executable, "-m", "glassgpt", "generate", "a", "-m", tiny_folder, "--ignore-eos"]
    command += ["--max-tokens", "999999999"]

    def hear_ctrl_c():  # a shell's background jobs start with it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    prepare = hear_ctrl_c if how == "ctrl-c" else None
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=prepare) as process:
        assert process.stdout.read(10)
        if how == "ctrl-c":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read().strip() == b""
    assert process.returncode != 0


def test_a_locale_that_is_not_utf8_changes_nothing(cli, tiny_folder, tmp_path):
    (tmp_path / "a.txt").write_bytes("café\r\nb".encode("utf-8-sig"))
    (tmp_path / "a.jsonl").write_bytes('{"text": "café\\nb"}\r\n'.encode("utf-8-sig"))
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    common = ["score", "--model", tiny_folder, "--by", "token", "--format", "jsonl"]
    clean = [(row["token"], row["logprob"]) for row in map(json.loads, cli(*common, "café\nb").out.splitlines())]
    assert len(clean) == 6
    for name in "a.txt", "a.jsonl":
        command = [sys.executable, "-m", "glassgpt", *common, "--file", tmp_path / name]
        lines = subprocess.run(command, env=ascii_locale, capture_output=True, check=True).stdout.splitlines()
        assert [(row["token"], row["logprob"]) for row in map(json.loads, lines)] == clean


def test_prompts_from_several_files(cli, tiny_folder, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    (tmp_path / "b.csv").write_text("prompt\nthree\n")
    out = cli("generate", "-m", tiny_folder, "-f", tmp_path / "a.txt", "-f", tmp_path / "b.csv", "--json").out
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == ["one", "two", "three"]
