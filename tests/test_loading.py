import sys
from unittest.mock import Mock

import numpy as np
import pytest
from support import TINY, character_tokenizer, random_module, tiny_model

import glassgpt
from glassgpt import Edit, GlassGPTError, loading
from glassgpt.config import GPT_CONFIG_124M, ModelConfig
from glassgpt.cpu import CpuBackend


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


def test_auto_takes_a_gpu_only_where_it_is_faster(monkeypatch):
    import torch

    from glassgpt.torch_backend import runtime

    def beside(free=80e9, capability=(9, 0), available=True, config=GPT_CONFIG_124M):
        answers = {"is_available": available, "mem_get_info": (free, 0), "get_device_capability": capability}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))
        return loading.gpu_is_faster(ModelConfig.of(config))

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(runtime, "find_spec", lambda _: True)
    assert beside()
    assert not (beside(free=2e9) or beside(capability=(6, 1)) or beside(available=False) or beside(config=TINY))
    monkeypatch.delitem(sys.modules, "torch")
    assert not beside()


def test_naming_threads_or_int8_keeps_auto_on_the_cpu(monkeypatch):
    monkeypatch.setattr(loading, "gpu_is_faster", lambda _: True)
    for options in {"threads": 1}, {"precision": "int8"}:
        assert isinstance(tiny_model(load=options).backend, CpuBackend)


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
