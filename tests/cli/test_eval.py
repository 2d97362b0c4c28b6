import json

import pytest
from support import tiny_model

from glassgpt import evaluation

ROWS = [{"text": f"Row {i} ends here", "good": f"{i} cats", "bad": "dogs " * (i % 2) + "x"} for i in range(6)]
JSONL = "\n".join(map(json.dumps, ROWS))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL)
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize(
    ("task", "arguments", "options"),
    [
        ("perplexity", ["--bos", "--limit", 40, "--field", "good"], {"bos": True, "limit": 40, "field": "good"}),
        ("cloze", ["--limit", 4], {"limit": 4}),
        ("choice", [], {}),
    ],
)
def test_json_holds_what_python_gives(cli, tiny, tiny_folder, path, task, arguments, options):
    result = getattr(evaluation, task)(tiny, path, **options)
    expected = result.counts | result.settings
    for name, (value, stderr) in result.metrics.items():
        expected |= {name: value, f"{name}_stderr": stderr}
    found = json.loads(cli("eval", task, path, "-m", tiny_folder, "--json", *arguments).out)
    assert found.pop("model") == tiny_folder and found == pytest.approx(expected, rel=1e-4)


def test_models_stand_side_by_side(cli, tiny, tiny_folder, path, tmp_path):
    other = tiny_model(seed=1)
    other.save(tmp_path / "other")
    out = cli("eval", "perplexity", path, "-m", tiny_folder, "-m", tmp_path / "other").out
    heading, perplexities = (line.split() for line in out.splitlines()[:2])
    expected = [evaluation.perplexity(lm, path).metrics["perplexity"].value for lm in (tiny, other)]
    assert heading == ["model", tiny_folder, str(tmp_path / "other")]
    assert [float(perplexities[i].replace(",", "")) for i in (1, 4)] == pytest.approx(expected, abs=0.01)


def test_a_model_that_fails_keeps_the_results_before_it(cli, tiny_folder, path, tmp_path):
    status, out, err = cli("eval", "choice", path, "-m", tiny_folder, "-m", tmp_path / "absent")
    assert status == 1 and "absent" in err and "normalized_accuracy" in out


def test_standard_input(cli, tiny_folder, path):
    arguments, stdin = ["eval", "choice", "-m", tiny_folder], JSONL.encode()
    assert cli(*arguments, "-", stdin=stdin) == cli(*arguments, path)
    assert "save it to a file" in cli(*arguments, "-", "-m", tiny_folder, stdin=stdin).err
