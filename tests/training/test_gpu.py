import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import character_tokenizer, random_module

from glassgpt.nn import GPTModel
from glassgpt.training import start

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

ANSWERS = [{"prompt": f"Say {n}:", "completion": "ab" * (1 + n % 4)} for n in range(40)]
LABELLED = [{"text": "ab"[n % 2] * (3 + n % 5) + str(n), "kind": n % 2} for n in range(40)]
KINDS = {
    "gpt2": {},
    "llama": {"family": "llama"},
    "adamw": {"optimizer": "adamw"},
    "two passes": {"micro_batch": 2},
    "packed": {"files": ANSWERS},
    "classifier": {"files": LABELLED, "label": "kind"},
}


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_float32_on_a_gpu_follows_the_cpu(train, kind):
    on_gpu, on_cpu = (train(device, device=device, **KINDS[kind]) for device in ("cuda", "cpu"))
    assert on_gpu.loss == pytest.approx(on_cpu.loss, abs=1e-3)


@needs_gpu
@pytest.mark.parametrize("lora", [False, True])
def test_replayed_steps_equal_launched_ones_with_dropout_and_samples_between(train, state, monkeypatch, plots, lora):
    options = {"device": "cuda", "dropout": 0.2, "eval_every": 3}
    if lora:
        options |= {"from_": train("base").out, "lora": True}
    replays, replay, make_plan = [], torch.cuda.CUDAGraph.replay, start.make_plan
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    replayed, with_steps = train("replayed", **options), len(replays)
    monkeypatch.setattr(start, "make_plan", lambda *arguments: replace(make_plan(*arguments), replay=False))
    launched, samples_alone = train("launched", **options), len(replays) - with_steps
    assert with_steps - samples_alone == 5
    torch.testing.assert_close(state(replayed.out), state(launched.out), atol=1e-4, rtol=0)


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_on_a_gpu_resumes_and_saves_no_padding(train, compile):
    options = {"device": "cuda", "precision": "bfloat16", "dropout": 0.1, "compile": compile, "steps": 20}
    train(pause_at=10, **options)
    result, on_cpu = train(resume=True, **options), train("cpu", steps=20, dropout=0.1)
    assert result.loss == pytest.approx(train("whole", **options).loss, abs=0.02)
    assert result.loss == pytest.approx(on_cpu.loss, abs=0.2)
    assert GPTModel.from_pretrained(result.out).cfg == GPTModel.from_pretrained(on_cpu.out).cfg


@needs_gpu
def test_bfloat16_on_a_gpu_follows_the_cpu_on_packed_examples(train):
    on_gpu = train("cuda", ANSWERS, device="cuda", precision="bfloat16")
    assert on_gpu.loss == pytest.approx(train("cpu", ANSWERS).loss, abs=0.05)


@needs_gpu
def test_a_users_module_is_trained_on_a_gpu_and_handed_back_on_the_cpu(train):
    modules = {device: random_module() for device in ("cuda", "cpu")}
    for device, module in modules.items():
        module.trf_blocks[0].ff.layers[1] = torch.nn.SiLU()
        train(device, model=module, device=device, tokenizer=character_tokenizer(), context=16, optimizer="adamw")
    ids = torch.tensor([[3, 1, 4]])
    torch.testing.assert_close(modules["cuda"](ids), modules["cpu"](ids), atol=0.01, rtol=0)


def test_the_gpu_benchmark_runs_on_a_cpu(text, monkeypatch, capsys):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(benchmarks)
    monkeypatch.setattr(sys, "argv", ["", "--device=cpu", "--tiny", f"--text={text}"])
    runpy.run_path(str(benchmarks / "training_gpu.py"), run_name="__main__")
    assert capsys.readouterr().out.count("target") == 3
