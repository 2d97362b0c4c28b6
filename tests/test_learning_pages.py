"""Follows docs/learn.md and docs/how-it-works.md: runs their code and commands, and checks the output they show."""

import re
import shlex
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import glassgpt
from glassgpt.server.serving import Server

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def follow(cli, capsys, gpt2, tmp_path, monkeypatch):
    load = glassgpt.load
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(glassgpt, "load", lambda name, *a, **k: gpt2 if name == "gpt2" else load(name, *a, **k))

    def follow(page, shrink=lambda line: line):
        names, checked = {}, 0
        for kind, body in re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S):
            if kind == "python":
                exec(shrink(body), names)
            elif kind == "text":
                assert capsys.readouterr().out.split() == body.split()
                checked += 1
            elif kind == "sh":
                for line in re.findall("^glassgpt (.*)", body, re.M):
                    status, _, err = cli(*shlex.split(shrink(line)))
                    assert status == 0, err
        assert checked > 3

    return follow


def test_the_learners_path(follow, tiny_folder, monkeypatch):
    Path("story.txt").write_text("It was late when the cat came home, and nobody had waited up.\n" * 40)
    served = []

    def visit(server, sockets):
        with TestClient(server.app, base_url="http://127.0.0.1") as http:
            for model in http.get("/explorer/models").json():
                answer = http.post("/explorer/inspect", json={"model": model["name"], "text": "It was"})
                served.append((model["name"], answer.status_code))

    def shrink(line):
        line = line.replace("--from gpt2", f"--from {shlex.quote(tiny_folder)}").replace("--minutes 2", "--steps 2")
        return line.replace("serve --", "serve --port 0 --").replace("minutes=1", "steps=2, quiet=True")

    monkeypatch.setattr(Server, "run", visit)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    follow("learn.md", shrink)
    assert served == [("gpt2", 200), ("storyteller", 200)]
    assert all(Path(name).stat().st_size for name in ("attention.png", "lens.png", "storyteller/loss.png"))


def test_how_it_works(follow):
    follow("how-it-works.md")


def test_links_to_the_code_lead_to_it():
    links = re.findall(r"\[`(\w+)`\]\((\S+?\.py)\)", (DOCS / "how-it-works.md").read_text("utf-8"))
    assert links
    for name, path in links:
        assert re.search(rf"^(class|def) {name}\b", (DOCS / path).read_text("utf-8"), re.M), name
