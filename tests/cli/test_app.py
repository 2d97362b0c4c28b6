import ast
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import glassgpt
from glassgpt import GlassGPTError, errors
from glassgpt.cli import COMMANDS, signatures

PAGES = ["", *COMMANDS, *(f"eval {task}" for task in ("perplexity", "cloze", "choice", "harness"))]
# Types, constants, keyword arguments, class and constant names, and the backticks of Python's messages.
PYTHON = r"[<{]\w|\w\[|\b(None|True|False|str|int|float|bool|dict|tuple|INTEGER|FLOAT|GPTModel)\b|\bGPT_|\w=|`"
VALUES = {
    *("N", "X", "TEXT", "FILE", "FOLDER", "PATH", "FIELD", "FORMAT", "UNIT", "ENCODING", "REGEX", "HOST", "KEY"),
    *("MODEL", "TOKENIZER", "PRECISION", "DEVICE", "DTYPE", "PRESET", "FAMILY", "SIZE", "OPTIMIZER", "/"),
}


@pytest.mark.parametrize("page", PAGES)
def test_help_has_an_example_and_no_python_types(cli, page):
    text = cli(*page.split(), "--help").out
    assert f"glassgpt {page}" in " ".join(text.partition("Example")[2].split())
    assert not re.search(r"Example: .*\n.", text)  # one that is wrapped cannot be copied
    assert not re.search(PYTHON, text)
    assert set(re.findall(r"(?m)^  (?:-\w, )?--[a-z-]+ (\S+)", text)) <= VALUES
    assert not re.search(r"(?m)^  \w+ .*\w\.\.\.$", text.partition("Commands:")[2])  # a summary that was cut short


@pytest.mark.parametrize("page", [page for page in PAGES if page not in ("", "eval", "summary", "train", "convert")])
def test_every_command_that_runs_a_model_has_all_load_options(cli, page):
    flags = set(re.findall(r"--[a-z-]+", cli(*page.split(), "--help").out))
    assert flags >= {"--precision", "--device", "--threads", "--tokenizer", "--heads", "--context"}


def test_python_names_the_argument_and_a_command_its_flag(cli, tiny, tiny_folder):
    assert cli("generate", "a", "-m", tiny_folder, "--top-k", -1).err.startswith("error: --top-k must be")
    assert "drop --stop and --ignore-eos" in cli("generate", "a", "--regex", "a", "--stop", "b").err
    with pytest.raises(GlassGPTError, match=r"^top_k must be") as caught:
        tiny.generate("a", top_k=-1)
    assert errors.spell(str(caught.value)) == str(caught.value)  # the command is over


def test_values_are_spelled_as_on_a_command_line(monkeypatch):
    monkeypatch.setattr(errors, "_flags", {"to": "--to", "from_": "--from", "compile": "--compile"})
    message = "`to='hf'`, `from_`, `compile=True`, `compile=False`, `other`, `ls -l`"
    assert errors.spell(message) == "--to hf, --from, --compile, --no-compile, `other`, `ls -l`"


def test_no_message_outside_the_commands_names_a_flag():
    package, found = Path(glassgpt.__file__).parent, []
    for path in set(package.rglob("*.py")) - set(package.glob("cli/*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Raise) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "warn"):
                found += [f"{path.name}:{node.lineno}"] * bool(re.search(r"[ '\"]--[a-z]{2}", ast.unparse(node)))
    assert not found


def test_a_warning_is_one_note(cli, tiny_folder, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "input": "b"}\n' * 3)
    status, _, err = cli("generate", "-f", tmp_path / "a.jsonl", "-m", tiny_folder)
    assert (status, err.count("\n"), err.startswith("note: "), "--field" in err) == (0, 1, True, True)


def test_windows_gets_wildcards_in_files_and_not_in_texts(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(signatures, "WINDOWS", True)
    monkeypatch.chdir(tmp_path)
    for name in "b.txt", "a.txt", "[a].txt", "x":
        Path(name).write_text("Hello")

    def rows(*arguments):
        result = cli("score", *arguments, "-m", tiny_folder, "--by", "text", "--json")
        return list(map(json.loads, result.out.splitlines()))

    assert [row["file"] for row in rows("-f", "?.txt", "-f", "[a].txt")] == ["a.txt", "b.txt", "[a].txt"]
    assert rows("?")[0]["text"] == "?"
    assert "*.csv" in cli("score", "-f", "*.csv", "-m", tiny_folder).err


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sigterm_clears_an_unfinished_file(tiny_folder, tmp_path):
    command = [sys.executable, "-m", "glassgpt", "score", "-f", "-", "--lines", "-m", tiny_folder]
    with subprocess.Popen([*command, "-o", tmp_path / "a.csv"], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        while not any(tmp_path.iterdir()):  # each write waits for the command to read
            child.stdin.write(b"Hello" + b" " * 200_000 + b"\n")
            child.stdin.flush()
        child.send_signal(signal.SIGTERM)
        child.stdin.close()  # Python misses a signal that comes just before a read, until that read ends
        assert (child.stderr.read(), child.wait()) == (b"", 143)
    assert not any(tmp_path.iterdir())
