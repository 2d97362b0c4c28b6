import json
import math

import pandas
import pytest
from support import tiny_model

from glassgpt import evaluation

pytestmark = pytest.mark.filterwarnings("ignore:the model does not see")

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


def test_rows_on_a_pipe_are_rows(cli, tiny_folder, path):
    for task in ("perplexity", "cloze"):
        arguments = ["eval", task, "-m", tiny_folder]
        assert cli(*arguments, "-", stdin=JSONL.encode()) == cli(*arguments, path)


@pytest.mark.parametrize("task", ["perplexity", "cloze", "choice"])
def test_out_has_a_row_for_each_item_and_model(cli, tiny, tiny_folder, path, tmp_path, task):
    models = ["-m", tiny_folder] * 2
    outcome = cli("eval", task, path, *models, "--json", "--keep", "bad", "--out", tmp_path / "items.csv")
    result, items = json.loads(outcome.out.splitlines()[0]), pandas.read_csv(tmp_path / "items.csv")
    assert items.item_number.tolist() == [*range(1, 7)] * 2 and items.bad.tolist() == [row["bad"] for row in ROWS] * 2
    if task == "choice":
        good, bad = (tiny.score(ROWS[0][name], bos=True).totals.logprob for name in ("good", "bad"))
        assert items.margin[0] == pytest.approx(good - bad, abs=1e-3)
    else:
        units = items.tokens.sum() if task == "perplexity" else len(items)
        assert math.exp(-items.logprob.sum() / units) == pytest.approx(result["perplexity"])
    if task != "perplexity":
        assert items.correct.mean() == pytest.approx(result["accuracy"])
    assert "also an input" in cli("eval", task, path, *models, "--out", path).err


def test_a_folder_is_its_files_and_none_of_them_is_replaced(cli, tiny_folder, path, tmp_path):
    arguments = ["eval", "cloze", "-m", tiny_folder]
    assert cli(*arguments, tmp_path) == cli(*arguments, path)
    assert "also an input" in cli(*arguments, tmp_path, "--out", path).err
    (tmp_path / "b.txt").write_text("One more")
    last = cli("score", "-m", tiny_folder, "--file", tmp_path, "--by", "text", "--json").out.splitlines()[-1]
    assert (json.loads(last)["text_number"], json.loads(last)["file"]) == (7, str(tmp_path / "b.txt"))
