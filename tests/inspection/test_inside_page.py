"""Follows docs/inside.md: runs its code, and checks the output that it shows."""

import re
from functools import partial
from pathlib import Path

import glassgpt

PAGE = Path(__file__).parents[2] / "docs" / "inside.md"


def test_the_guide_finds_its_heads_and_steers_its_text(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(glassgpt, "load", partial(glassgpt.load, drafts=False))  # the same text, with no calibration
    examples = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    names, printed = {}, []
    for code, _ in examples:
        exec(code, names)
        printed.append(capsys.readouterr().out)
    assert len(examples) == 5 and printed == [shown for _, shown in examples]
