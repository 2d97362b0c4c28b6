"""Every way of changing a model is seen and named, and nothing harmless is taken for one."""

import copy
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import TINY, random_module
from torch import nn
from torch.nn.utils import parametrize, prune

import glassgpt
from glassgpt.nn import GELU, FeedForward, GPTModel, LanguageModel, LayerNorm, RMSNorm, TransformerBlock, stock
from glassgpt.nn.stock import difference
from glassgpt.nn.weights import stock_checkpoint

ROTARY = {"positions": "rotary", "n_kv_heads": 1, "qk_norm": True, "gated": True, "norm": "rms"}


class PostNorm(TransformerBlock):
    def forward(self, x):
        x = self.norm1(x + self.attn(x))
        return self.norm2(x + self.ff(x))


class Scaled(torch.Tensor):
    pass


def put(name, value):
    def change(model):
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, value(model))

    return change


CHANGES = {
    "trf_blocks.1.ff.layers.1 is of class ReLU": put("trf_blocks.1.ff.layers.1", lambda _: nn.ReLU()),
    "layers.1 has approximate = 'none'": put("trf_blocks.1.ff.layers.1", lambda _: GELU("none")),
    "trf_blocks.0 is of class PostNorm, with its own forward": put("trf_blocks.0", lambda _: PostNorm(TINY)),
    "final_norm is of class RMSNorm": put("final_norm", lambda _: RMSNorm(TINY)),
    "final_norm has eps = 0.1": put("final_norm.eps", lambda _: 0.1),
    "final_norm has no shift": put("final_norm.shift", lambda _: None),
    "attn has scale = 1": put("trf_blocks.0.attn.scale", lambda _: 1),
    "attn has n_heads = 4": put("trf_blocks.0.attn.n_heads", lambda _: 4),
    "attn has its own attend": put("trf_blocks.0.attn.attend", lambda _: lambda q, k, v: v),
    "the model has its own forward": put("forward", lambda model: model.features),
    "trf_blocks.0 has parallel = True": put("trf_blocks.0.parallel", lambda _: True),
    "tok_emb has max_norm = 1": put("tok_emb.max_norm", lambda _: 1),
    "out_head has an added bias": put("out_head", lambda _: nn.Linear(32, TINY["vocab_size"])),
    "out_head has a weight of another shape": put("out_head", lambda _: nn.Linear(32, 2, bias=False)),
    "scale of another shape or kind": put("final_norm.scale", lambda _: nn.Parameter(Scaled(torch.ones(32)))),
    "the model has an added adapter": put("adapter", lambda _: nn.Linear(2, 2)),
    "cfg is not a ModelConfig": put("cfg", lambda _: TINY),
    "trf_blocks has a length of 1, not 2": lambda model: model.trf_blocks.pop(0),
    "trf_blocks has a length of 3, not 2": lambda model: model.trf_blocks.append(TransformerBlock(TINY, 2)),
    "0.attn was built for block 1": put("trf_blocks", lambda m: type(m.trf_blocks)(*reversed(m.trf_blocks))),
    "renamed or reordered": put("trf_blocks", lambda model: model.trf_blocks[::-1]),
    "is tied to trf_blocks.0.ff": put("trf_blocks.1.ff", lambda model: model.trf_blocks[0].ff),
    "trf_blocks.0.ff has a hook": lambda model: model.trf_blocks[0].ff.register_forward_hook(lambda *_: None),
    "the model has a hook": lambda model: model.register_forward_pre_hook(lambda *_: None, with_kwargs=True),
    "drop has a hook": lambda model: model.drop.register_full_backward_hook(lambda *_: None),
    "out_head has a hook": lambda model: prune.l1_unstructured(model.out_head, "weight", 0.5),
    "ParametrizedLinear": lambda model: parametrize.register_parametrization(model.out_head, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_is_named(named):
    model = random_module()
    CHANGES[named](model)
    assert named in difference(model)
    with pytest.raises(glassgpt.GlassGPTError, match=named):
        stock_checkpoint(model)
    noted = model.state_dict()._metadata["glassgpt"]
    if "hook" in named:
        assert noted.get("difference", noted.get("hooked")).startswith(named.removesuffix(" has a hook"))
    elif "tied" not in named:  # a state dict does not carry that, and does not claim to
        assert named in noted["difference"]


def test_changed_rotary_frequencies_are_seen():
    model = random_module(**ROTARY)
    model.trf_blocks[1].attn.rotary = type(model.trf_blocks[1].attn.rotary)(TINY | ROTARY | {"rotary_base": 50})
    assert difference(model).startswith("trf_blocks.1.attn.rotary")


@pytest.mark.parametrize("when", ["forward", "forward_pre"])
def test_a_global_hook_is_seen(when):
    with getattr(nn.modules.module, f"register_module_{when}_hook")(lambda *_: None):
        assert "global hook" in difference(random_module())


@pytest.mark.parametrize("kind", [FeedForward, nn.Linear, GPTModel])
def test_a_patched_class_is_seen(kind, monkeypatch):
    model, original = random_module(), kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(original)(lambda self, x: original(self, x)))
    assert f"replaced {kind.__name__}.forward" in difference(model)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (nn.functional, "gelu", lambda x, approximate: x * torch.sigmoid(1.702 * x)),
        (nn.functional, "rms_norm", lambda x, *_: x),
        (nn.functional, "layer_norm", lambda x, *_: x @ torch.eye(32)),
        (LayerNorm, "forward", RMSNorm.forward),
    ],
)
def test_edited_code_is_seen(owner, name, value, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    assert "has been changed" in difference(random_module())


@pytest.mark.parametrize("config", stock.KNOWN_ANSWERS)
def test_the_known_answers_are_the_cpu_engines(config):
    logits = glassgpt.load(stock.known_model(config), device="cpu").logits(stock.KNOWN_IDS)[-1]
    np.testing.assert_allclose(logits, stock.KNOWN_ANSWERS[config], atol=1e-5)


@pytest.mark.parametrize("options", [{}, ROTARY, {"tie_weights": True, "drop_rate": 0.1}, {"labels": ("a", "b")}])
def test_harmless_things_are_not_changes(options):
    class Helpful(GPTModel):
        def __init__(self):
            super().__init__(TINY | options)
            self.history = []

        def describe(self):
            return "mine"

    model = Helpful().train()
    model.drop.p = 0.5
    model.drop.register_forward_hook(lambda *_: None).remove()
    state = torch.get_rng_state()
    assert difference(model) is None and torch.equal(state, torch.get_rng_state())
    assert difference(copy.deepcopy(model).bfloat16().requires_grad_(False)) is None
    assert "difference" not in model.state_dict()._metadata["glassgpt"]


def test_wrappers_are_seen_through_unless_they_are_changed():
    for wrapper in (torch.compile(random_module(), backend="eager"), LanguageModel(9, 9, 4, 2, 2, 4, 1)):
        assert difference(wrapper) is None
        wrapper.register_forward_hook(lambda *_: None)
        assert difference(wrapper)


def test_opening_and_checking_a_model_does_not_import_the_compiler(tiny_folder):
    code = (
        "import sys; from glassgpt.nn import GPTModel; from glassgpt.nn.stock import difference;"
        f"sys.exit(difference(GPTModel.from_pretrained({tiny_folder!r})) or 'torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
