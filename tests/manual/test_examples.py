"""Each page's examples, on the real models wherever the page shows their output."""

import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import random_module, tiny_model

import glassgpt
from glassgpt.checkpoint import gpt2_tokenizer

STORY = "It was late when the cat came home, and nobody had waited up.\n" * 40


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A stand-in for a downloaded model, with GPT-2's tokenizer."""
    folder = tmp_path_factory.mktemp("small")
    tiny_model(tokenizer=gpt2_tokenizer(), context_length=128, emb_dim=8).save(folder)
    return shlex.quote(str(folder))


def call(reader, route, body=None):
    import httpx

    method = "GET" if body is None else "POST"
    return httpx.request(method, reader.server.url + route, json=body, timeout=None, trust_env=False).raise_for_status()


def test_the_readme(reader, serving, small):
    Path("my.txt").write_text(STORY, "utf-8")
    swaps = [("EleutherAI/pythia-70m", small), ("--out run", "--out run --steps 2"), ("-m gpt2", "-m gpt2 --limit 20")]
    reader.follow("README.md", [*swaps, ('moves you"', 'moves you" --max-tokens 2')])
    assert reader.checked == 3 and Path("run.gguf").stat().st_size
    assert [model["id"] for model in call(reader, "/v1/models").json()["data"]] == ["gpt2", "run"]


def test_the_learners_path(reader, serving, tiny_folder):
    Path("story.txt").write_text(STORY, "utf-8")
    swaps = [("--from gpt2", f"--from {shlex.quote(tiny_folder)}"), ("--minutes 2", "--steps 2")]
    reader.follow("docs/learn.md", [*swaps, ("steps=100", "steps=2")])
    assert reader.checked == 10 and glassgpt.load("modern").config.positions == "rotary"
    assert all(Path(name).stat().st_size for name in ("attention.png", "lens.png", "storyteller/loss.png"))
    for name in ("gpt2", "storyteller"):
        assert call(reader, "/explorer/inspect", {"model": name, "text": "It was"}).json()


@pytest.mark.parametrize(("page", "outputs"), [("how-it-works", 6), ("inside", 5), ("reference", 1)])
def test_pages_that_need_no_files(reader, page, outputs):
    reader.follow(f"docs/{page}.md")
    assert reader.checked == outputs


def test_scoring(reader, tiny_folder):
    reader.follow("docs/scoring.md", [("distilgpt2", shlex.quote(tiny_folder))])
    assert reader.checked == 4 and not any(outcome.err for outcome in reader.outcomes)


def test_chat(reader):
    tiny_model(labels=("ham", "spam")).save("spam")
    Path("messages.csv").write_text("id,text\n1,Hello\n", "utf-8")
    reader.follow("docs/chat.md")
    assert reader.checked == 3 and "probability_spam" in Path("labelled.csv").read_text("utf-8")


def test_data_files(reader):
    Path("story.txt").write_text("It was late.\n\nShe slept.\n", "utf-8")
    Path("reviews.csv").write_text("stars,Review\n5,Good one\n1,Bad one\n3,Fair one\n", "utf-8")
    reader.follow("docs/files.md", [("--by text", "--by text --json")])
    assert [outcome.out.count("\n") for outcome in reader.outcomes] == [1, 2, 3]


def test_formats(reader, small):
    import torch

    torch.save(random_module(tokenizer=gpt2_tokenizer(), emb_dim=8).state_dict(), "model.pth")
    nanogpt = ('glassgpt generate "ROMEO:"', "")  # tests/checkpoint makes such files
    reader.follow("docs/formats.md", [("EleutherAI/pythia-70m", small), ("convert gpt2", f"convert {small}"), nanogpt])
    assert Path("gpt2.gguf").stat().st_size and "'qkv_bias': False" in reader.outcomes[-1].out


def test_serving(reader, serving):
    from glassgpt.server.bodies import CompletionBody

    reader.follow("docs/serving.md")
    assert reader.checked == 2
    assert call(reader, "/v1/completions", json.loads(re.search("-d '(.*)'", reader.text)[1])).json()["choices"]

    metrics = re.findall(r"^# TYPE (glassgpt_\w+)(?<!_created) ", call(reader, "/metrics").text, re.M)
    names = {re.sub("(?<=prompt_cache_).*", "", name) for name in (*CompletionBody.model_fields, *metrics)}
    assert metrics and [name for name in names if f"`{name}" not in reader.text] == []


def test_training(reader, small):
    Path("stories").mkdir()
    for name, text in {"my.txt": STORY, "stories/first.txt": STORY, "stories/latest.txt": "Quite another day."}.items():
        Path(name).write_text(text, "utf-8")
    Path("chats.jsonl").write_text(
        "".join(f'{{"instruction": "Say {n}.", "output": "{n}"}}\n' for n in range(9)), "utf-8"
    )
    Path("spam.csv").write_text("Label,Text\n" + "".join(f"spam,Win {n}\nham,At {n}\n" for n in range(9)), "utf-8")
    budgets = [("--minutes 2", "--steps 2"), ("--minutes 30", "--steps 3"), ("--size 3m", "--size tiny --steps 1")]
    budgets += [
        ("minutes=2", "steps=2"),
        ("minutes=1", "steps=1"),
        ("range(500)", "range(9)"),
        ("--val s", "--steps 1 --val s"),
    ]
    models = [("--from gpt2", f"--from {small}"), ('from_="gpt2"', f"from_={shlex.split(small)[0]!r}")]
    models += [("--from HuggingFaceTB/SmolLM2-135M-Instruct", f"--from {small} --lora")]
    shown = [("```text", "```")]  # a template, and a table from real data
    reader.follow("docs/training.md", [*budgets, *models, *shown])
    assert all(Path(name, "model.safetensors").exists() for name in ("run", "modern", "tuned", "filter", "sums"))


def test_the_engineers_path_with_a_real_kill(reader, serving, small):
    import gguf
    import torch  # noqa: F401  # the first command needs it

    def run_and_kill(line):
        del reader.run  # for the first command only
        examples = Path("tasks.jsonl")
        examples.write_text(examples.read_text("utf-8-sig") * 40, "utf-8")
        with subprocess.Popen(
            [sys.executable, "-m", "glassgpt", *shlex.split(line)], stderr=subprocess.DEVNULL
        ) as child:
            while child.poll() is None and not Path("tuned/training/state.safetensors").exists():
                time.sleep(0.005)
            child.kill()
        assert child.returncode != 0

    reader.run = run_and_kill
    reader.follow(
        "docs/deploy.md", [("--from gpt2", f"--from {small} --batch-size 2"), ("--resume", "--resume --json")]
    )
    resumed, answer = reader.outcomes[:2]
    assert json.loads(resumed.out)["steps"] == 2 * 108 // 2 and reader.printed == answer.out
    assert gguf.GGUFReader("tuned.gguf").get_field("gpt2.embedding_length").contents() == 8
