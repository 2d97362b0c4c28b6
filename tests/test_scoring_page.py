"""Follows docs/scoring.md: saves its files, runs its commands and code, and checks the output that it shows."""

import re
import shlex
from pathlib import Path

import glassgpt

PAGE = Path(__file__).parents[1] / "docs" / "scoring.md"


def test_the_page_works(cli, capsys, gpt2, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(glassgpt, "load", lambda name, *_, **__: {"gpt2": gpt2, "distilgpt2": tiny}[name])
    page, names, kinds = PAGE.read_text("utf-8"), {}, set()
    for block in re.finditer(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        kind, body = block.groups()
        kinds.add(kind)
        if kind in ("csv", "tsv"):
            Path(re.findall(r"Here is `(.+?)`", page[: block.start()])[-1]).write_text(
                body, "utf-8-sig", newline="\r\n"
            )
        elif kind == "sh":
            for line in body.splitlines():
                status, out, err = cli(*shlex.split(line)[1:])
                assert (status, err) == (0, "") and (out or "--out" in line), line
        elif kind == "python":
            exec(body, names)
        else:
            assert capsys.readouterr().out.split() == body.split()
    assert kinds == {"csv", "tsv", "sh", "python", "text"}
