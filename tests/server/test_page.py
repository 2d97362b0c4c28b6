"""The examples in docs/serving.md."""

import re
from pathlib import Path

import pytest

from glassgpt.server.bodies import CompletionBody

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_first_example_on_real_gpt2(start, gpt2, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    code, address = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], "http://127.0.0.1:8000"
    assert address in code
    exec(code.replace(address, start({"gpt2": gpt2}).url), {})
    story = gpt2.generate("Once upon a time", 40, temperature=1, seed=1).text
    assert capsys.readouterr().out == f" forward.\n\nThe first step is to understand\n{story}"


def test_it_names_every_parameter_and_metric(start, tiny):
    metrics = re.findall(r"^# TYPE (glassgpt_\w+)(?<!_created) ", start({"tiny": tiny}).http.get("/metrics").text, re.M)
    names = {*CompletionBody.model_fields, *metrics} - {"user", "suffix"}
    assert metrics and [name for name in names if f"`{name}" not in PAGE] == []
