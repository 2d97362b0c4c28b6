import io
import os
import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
from support import tiny_model

import glassgpt
import glassgpt.cli
from glassgpt import linux

pytest_plugins = ["skips"]

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # PyTorch's threads spin, which is ruinous on a busy machine
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpt2():
    return glassgpt.load("gpt2", device="cpu")


@pytest.fixture(scope="session")
def tiny():
    return tiny_model()


@pytest.fixture(scope="session")
def tiny_folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny.save(folder)
    return str(folder)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        return Outcome(glassgpt.cli.run([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def linux_files(tmp_path, monkeypatch):
    """linux_files({name: text}) makes those the only files in /proc and /sys."""
    monkeypatch.setattr(linux, "ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write
