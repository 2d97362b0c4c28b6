import numpy as np
import pytest
from support import character_tokenizer, random_module, tiny_model

import glassgpt
from glassgpt import Edit, GlassGPTError
from glassgpt.cpu import CpuBackend
from glassgpt.loading import choose_device


def test_a_stock_module_is_copied():
    module = random_module()
    lm = glassgpt.load(module, device="torch-cpu")
    before = lm.logits([1, 2])
    module.out_head.weight.data.zero_()
    np.testing.assert_array_equal(lm.logits([1, 2]), before)
    with pytest.raises(GlassGPTError, match="without a tokenizer"):
        lm.generate("text")


def test_a_changed_module_runs_as_it_is(tmp_path):
    import torch

    module = random_module()
    module.trf_blocks[0].ff.layers[1] = torch.nn.Tanh()
    lm = glassgpt.load(module, tokenizer=character_tokenizer())
    np.testing.assert_allclose(lm.logits([1, 2, 3]), module(torch.tensor([[1, 2, 3]]))[0].detach(), atol=1e-5)
    assert "Tanh" in repr(lm)
    off = Edit("heads", 0, set=0)
    for refused in lambda: lm.save(tmp_path), lambda: lm.inspect("a"), lambda: lm.generate("a", edits=off):
        with pytest.raises(GlassGPTError, match="Tanh"):
            refused()


def test_auto_is_the_cpu_engine_even_beside_a_gpu(monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("pathlib.Path.exists", lambda _: True)  # as NVIDIA's driver would
    assert [choose_device("auto", precision) for precision in ("exact", "int8", "bfloat16")] == ["cpu", "cpu", "cuda"]
    monkeypatch.undo()
    assert isinstance(tiny_model().backend, CpuBackend)


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_context_caps_the_window(tiny, device):
    lm, text = tiny_model(load={"context": 8, "device": device}), "The cat sat on it"
    result = lm.predict(text)
    assert (lm.context, lm.config.context_length, result.dropped) == (8, 64, 9)
    np.testing.assert_allclose(result.probabilities, tiny.predict(text[-8:]).probabilities, atol=1e-5)
    assert len(lm.generate(text, 30, ignore_eos=True).ids) == 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "int4"}, "precision"),
        ({"device": "tpu"}, "device"),
        ({"threads": 0}, "threads"),
        ({"context": 0}, "context"),
        ({"context": 1025}, "context must be a whole number from 1 to 1,024"),
        ({"precision": "int8", "device": "cuda"}, "cpu only"),
        ({"precision": "bfloat16", "device": "cpu"}, "needs a GPU"),
        ({"source": 7}, "a model is"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(GlassGPTError, match=message):
        glassgpt.load(**arguments)
