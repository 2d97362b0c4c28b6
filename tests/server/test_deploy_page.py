"""Follows docs/deploy.md on a tiny model, with a real kill in the middle of training."""

import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import gguf
from support import random_module

import glassgpt

PAGE = (Path(__file__).parents[2] / "docs" / "deploy.md").read_text("utf-8")


def block(kind):
    return re.search(f"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_engineers_path(cli, start, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    glassgpt.load(random_module(vocab_size=50257, context_length=128, emb_dim=8)).save("base")
    Path("tasks.jsonl").write_text(block("jsonl") * 40)
    lines = re.findall("^glassgpt (.*)", PAGE.replace("--from gpt2", "--from base --batch-size 2"), re.MULTILINE)
    train, resume, generate, convert, serve = map(shlex.split, lines)

    with subprocess.Popen([sys.executable, "-m", "glassgpt", *train], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("tuned/training/state.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode != 0
    assert json.loads(cli(*resume, "--json").out)["steps"] == 2 * 108 // 2

    answer = cli(*generate).out
    assert cli(*convert).status == 0
    assert gguf.GGUFReader("tuned.gguf").get_field("gpt2.embedding_length").contents() == 8
    server = start({serve[-1]: glassgpt.load(serve[-1])})
    exec(block("python").replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out == answer
