"""The scripts that check the back end on real models and on a GPU, at a tiny size. No timing is looked at."""

import sys
from pathlib import Path

import pytest

from glassgpt.torch_backend import attention

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import gpu
import parity

TINY_GPU = ["--device", "torch-cpu", "--tiny", "--rounds", "1"]


@pytest.fixture
def break_attention(monkeypatch):
    mix = attention._mix
    return lambda: monkeypatch.setattr(attention, "_mix", lambda *arguments: mix(*arguments[:-1], 2 * arguments[-1]))


def test_parity_passes_keeps_its_reference_and_can_fail(tiny_folder, tmp_path, monkeypatch, break_attention, capsys):
    (tmp_path / "text").write_text("The owl slept all day, and woke at dusk. " * 3)
    arguments = [tiny_folder, "--text", str(tmp_path / "text"), "--references", str(tmp_path)]
    monkeypatch.setattr(parity, "CHUNK", 25)
    assert parity.main(arguments) == 0
    monkeypatch.setattr(parity.Reference, "_run_float64", None)
    break_attention()
    assert parity.main(arguments) == 1
    assert [line.split()[-2] for line in capsys.readouterr().out.splitlines()[-2:]] == ["passed", "**failed**"]


def test_the_gpu_script_checks_and_times(capsys):
    assert gpu.main([*TINY_GPU, "--models", "SmolLM2-135M", "--parts", "check", "threads", "decode", "devices"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| SmolLM2-135M")]
    assert len(lines) == 13 + 3 + 8 + 1


def test_the_gpu_script_can_fail(break_attention, capsys):
    break_attention()
    assert gpu.main([*TINY_GPU, "--models", "gpt_neox", "--parts", "check"]) == 1
    assert "**failed**" in capsys.readouterr().out
