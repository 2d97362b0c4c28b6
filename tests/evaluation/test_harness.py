"""The real lm-evaluation-harness, on local tasks of its four kinds, through this back end and through its own."""

import json
from functools import partial

import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager
from support import random_module

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.evaluation import harness

CONTEXTS = ["The cat sat on the", "Trailing space ", "", "A context far longer than the model's. " * 12, "naïve 日本"]
DOCUMENTS = [{"context": text, "choices": ["mat", "dog house", "é"], "label": i % 3} for i, text in enumerate(CONTEXTS)]
TASKS = {
    "choose": "output_type: multiple_choice\ndoc_to_text: context\ndoc_to_choice: choices\ndoc_to_target: label",
    "finish": "output_type: loglikelihood\ndoc_to_text: context\ndoc_to_target: ' it is'\nmetric_list: [metric: acc]",
    "roll": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: '{{context}}.'",
    "write": "output_type: generate_until\ndoc_to_text: 'Q: {{context}}'\ndoc_to_target: mat\n"
    "generation_kwargs: {until: [e, ing], max_gen_toks: 8}",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    module = random_module(vocab_size=50257)
    glassgpt.load(module, tokenizer=read_tokenizer("gpt2")).save(folder / "model")
    (folder / "documents.py").write_text(
        f"import datasets\ndef load(**_): return {{'test': datasets.Dataset.from_list({DOCUMENTS!a})}}"
    )
    for name, body in TASKS.items():
        head = f"task: {name}\ncustom_dataset: !function documents.load\ntest_split: test\n"
        (folder / f"{name}.yaml").write_text(head + body)
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return glassgpt.load(folder / "model")


def run(folder, model, **options):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, **options)


@pytest.fixture(scope="module")
def expected(folder):
    return run(folder, "hf", model_args={"pretrained": str(folder / "model"), "dtype": "float32"}, device="cpu")


def flatten(value):
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, list | tuple) else [value]


def test_every_response_is_that_of_the_hf_back_end(folder, lm, expected):
    found = run(folder, harness.HarnessModel(lm))
    for task in TASKS:
        ours, theirs = (flatten([one["resps"] for one in report["samples"][task]]) for report in (found, expected))
        assert any(theirs) and ours == (theirs if task == "write" else pytest.approx(theirs, rel=1e-5))


def test_the_command(cli, folder, expected, monkeypatch):
    monkeypatch.setattr(harness, "TaskManager", partial(TaskManager, include_defaults=False))  # indexing them is slow
    arguments = ["eval", "harness", "--model", folder / "model", "--include-path", folder]
    found, results = json.loads(cli(*arguments, "choose", folder / "roll.yaml", "--json").out), expected["results"]
    assert found["choose/items"] == len(DOCUMENTS)
    assert found["choose/acc_norm"] == results["choose"]["acc_norm,none"]
    assert found["choose/acc_stderr"] == results["choose"]["acc_stderr,none"]
    assert found["roll/bits_per_byte"] == pytest.approx(results["roll"]["bits_per_byte,none"], rel=1e-5)
    assert found["roll/bits_per_byte_stderr"] is None
    assert cli(*arguments, "choose", "--out", folder / "items.jsonl").status == 0
    items = [json.loads(line) for line in (folder / "items.jsonl").read_text().splitlines()]
    assert [item["metrics"]["acc"] for item in items] == [one["acc"] for one in expected["samples"]["choose"]]
    assert "'chose' is neither a task" in cli(*arguments, "chose").err


def test_a_continuation_that_merges_into_its_context_is_not_free(gpt2):
    requests = [Instance("loglikelihood", {}, ("She opened the", text), 0) for text in ("ory", " door")]
    (merged, _), (door, _) = harness.HarnessModel(gpt2).loglikelihood(requests)
    assert door == pytest.approx(-1.0008, abs=1e-3) and merged < door


def test_generation_settings(lm):
    def generate(**settings):
        return harness.HarnessModel(lm).generate_until([Instance("generate_until", {}, ("Hi", settings), 0)] * 2)

    assert generate(max_length=4, num_beams=1) == [lm.generate("Hi", 3, temperature=0).text] * 2
    assert len(set(generate(max_gen_toks=8, do_sample=True, temperature=1.0))) == 2
    for settings, message in [({"num_beams": 4}, "beam search"), ({"typical_p": 0.5}, "sets typical_p")]:
        with pytest.raises(GlassGPTError, match=message):
            generate(**settings)
