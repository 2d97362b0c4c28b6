"""Follows docs/chat.md: runs its commands and code, and checks the output that it shows."""

import re
import shlex
from pathlib import Path

from support import tiny_model

PAGE = Path(__file__).parents[1] / "docs" / "chat.md"


def test_the_page_works(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(labels=("ham", "spam")).save("spam")
    Path("messages.csv").write_text("id,text\n1,Hello\n")
    blocks, names = re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL), {}
    for kind, body in blocks:
        if kind == "sh":
            for line in body.splitlines():
                status, out, err = cli(*shlex.split(line)[1:], stdin=b"What is the capital of France?\n/exit")
                assert status == 0 and (out or "--out" in line), (line, err)
        elif kind == "python":
            exec(body, names)
        else:
            assert capsys.readouterr().out.split() == body.split()
    assert {kind for kind, _ in blocks} == {"sh", "python", "text"}
