import runpy
import sys
from pathlib import Path

import pytest
import torch

from glassgpt.nn import GPTModel

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@needs_gpu
def test_float32_on_a_gpu_follows_the_cpu(train):
    assert train("gpu", device="cuda").loss == pytest.approx(train("cpu").loss, abs=1e-3)


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_on_a_gpu_resumes_and_saves_no_padding(train, compile):
    options = {"device": "cuda", "precision": "bfloat16", "dropout": 0.1, "compile": compile, "steps": 20}
    train(pause_at=10, **options)
    result, on_cpu = train(resume=True, **options), train("cpu", steps=20, dropout=0.1)
    assert result.loss == pytest.approx(train("whole", **options).loss, abs=0.02)
    assert result.loss == pytest.approx(on_cpu.loss, abs=0.2)
    assert GPTModel.from_pretrained(result.out).cfg == GPTModel.from_pretrained(on_cpu.out).cfg


def test_the_gpu_benchmark_runs_on_a_cpu(text, monkeypatch, capsys):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(benchmarks)
    monkeypatch.setattr(sys, "argv", ["", "--device=cpu", "--tiny", f"--text={text}"])
    runpy.run_path(str(benchmarks / "training_gpu.py"), run_name="__main__")
    assert capsys.readouterr().out.count("target") == 3
