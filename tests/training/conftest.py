import json
import random

import numpy as np
import pytest

import glassgpt

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "to", "café"]
SMALL = {"tokenizer": "char", "layers": 1, "heads": 2, "width": 16, "context": 16, "batch_size": 4, "steps": 6}


@pytest.fixture(autouse=True)
def one_thread():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch, request):
    """Drawing and sampling take longer than a tiny run does."""
    from glassgpt.training.loop import Loop

    if "plots" not in request.fixturenames:
        monkeypatch.setattr(Loop, "show", lambda _: None)


@pytest.fixture
def plots():
    pass


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    words = random.Random(0)
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_text("".join(" ".join(words.choices(WORDS, k=6)) + ".\n" for _ in range(200)), encoding="utf-8")
    return path


@pytest.fixture
def train(text, tmp_path):
    """Trains a very small model for a few steps. `out` is a name in the test's folder."""

    def run(out="run", files=text, **options):
        base = {"batch_size": 4, "steps": 6} if options.keys() & {"from_", "model"} else SMALL
        return glassgpt.train(files, tmp_path / out, **base | {"device": "cpu", "precision": "float32"} | options)

    return run


@pytest.fixture
def trained_on(monkeypatch):
    """The ids of every row that has been drawn for a step."""
    from glassgpt.training.trainer import Trainer

    rows, prepare = [], Trainer.prepare

    def recording(self, data, step):
        batches, chosen = prepare(self, data, step)
        rows.extend(data.ids[start + np.arange(length)].tolist() for start, length, *_ in chosen)
        return batches, chosen

    monkeypatch.setattr(Trainer, "prepare", recording)
    return rows


@pytest.fixture
def small_flags():
    def flags(**changes):
        options = SMALL | {"precision": "float32"} | changes
        return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

    return flags


@pytest.fixture
def log():
    def rows(result, having):
        lines = map(json.loads, (result.out / "log.jsonl").read_text().splitlines())
        return [row for row in lines if having in row]

    return rows


@pytest.fixture
def state():
    """Every tensor that a run has saved: its latest weights and its optimisers' averages."""
    from safetensors.torch import load_file

    return lambda out: load_file(out / "training" / "state.safetensors")
