"""The examples in docs/serving.md."""

import re
from pathlib import Path

import glassgpt
from glassgpt.server.bodies import CompletionBody

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")


def test_the_first_example_on_the_real_model(start, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    code, address = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], "http://127.0.0.1:8000"
    assert address in code
    lm = glassgpt.load(name := "HuggingFaceTB/SmolLM2-135M-Instruct", drafts=False)
    exec(code.replace(address, start({name: lm}).url), {})
    answer, out = (
        lm.generate([{"role": "user", "content": "Name a river."}], 40, temperature=0),
        capsys.readouterr().out,
    )
    assert out.startswith(f"{answer.text}\n") and not out.endswith("None")


def test_it_names_every_parameter_and_metric(start, tiny):
    metrics = re.findall(r"^# TYPE (glassgpt_\w+)(?<!_created) ", start({"tiny": tiny}).http.get("/metrics").text, re.M)
    names = {*CompletionBody.model_fields, *metrics} - {"user", "suffix"}
    names = {"prompt_cache_" if name.startswith("prompt_cache_") else name for name in names}
    assert metrics and [name for name in names if f"`{name}" not in PAGE] == []
