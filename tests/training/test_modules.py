"""`train(model=module)` trains that very module."""

import copy

import pytest
import torch
from support import ALPHABET, character_tokenizer, random_module
from torch import nn
from torch.nn import functional as F

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.nn import TransformerBlock

OPTIONS = {"tokenizer": character_tokenizer(), "context": 16, "steps": 12, "eval_every": 6}


class PostNorm(TransformerBlock):
    def forward(self, x):
        x = self.norm1(x + self.attn(x))
        return self.norm2(x + self.ff(x))


class Recurrent(nn.Module):
    """Nothing like a GPT, with a buffer that counts its steps and a layer that it never uses."""

    def __init__(self):
        super().__init__()
        self.table, self.gru = nn.Embedding(len(ALPHABET), 16), nn.GRU(16, 16, batch_first=True)
        self.idle, self.head = nn.Linear(4, 4), nn.Linear(16, len(ALPHABET))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += self.training
        return self.head(self.gru(self.table(ids))[0])


def changed(change):
    module = random_module()
    block = module.trf_blocks[0]
    match change:
        case "activation":
            block.ff.layers[1] = nn.ReLU()
        case "post-norm":
            module.trf_blocks[0] = PostNorm(module.cfg)
        case "RMSNorm":
            block.norm1 = nn.RMSNorm(32)
        case "hook":
            block.ff.register_forward_hook(lambda _, __, output: -2 * output)
        case "removed block":
            del module.trf_blocks[1]
        case "recurrent":
            return Recurrent()
    return module


def own_loss(module, text):
    ids = torch.tensor(character_tokenizer().encode(text.read_text(encoding="utf-8")))
    ids = ids[len(ids) * 9 // 10 :]
    windows = [ids[i : i + 17] for i in range(0, len(ids) - 1, 16)]
    losses = (F.cross_entropy(module.eval()(w[None, :-1])[0], w[1:], reduction="sum").item() for w in windows)
    return sum(losses) / (len(ids) - 1)


CHANGES = ["activation", "post-norm", "RMSNorm", "hook", "removed block", "recurrent"]


@pytest.mark.parametrize("change", [*CHANGES, "none"])
def test_a_module_is_trained_in_place_as_it_really_is(train, text, log, change):
    module = changed(change)
    before, parts = own_loss(module, text), list(module.modules())
    result = train(model=module, **OPTIONS)
    assert list(module.modules()) == parts and not any(part.training for part in parts)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert log(result, "held_out_loss")[0]["held_out_loss"] == pytest.approx(before, abs=1e-5)
    assert own_loss(module, text) == pytest.approx(result.loss, abs=1e-5)
    assert result.loss < before - 0.25
    torch.testing.assert_close(torch.load(result.out / "model.pth"), module.state_dict(), atol=0, rtol=0)
    assert (result.out / "config.json").exists() == (change == "none")


@pytest.mark.parametrize("change", ["activation", "hook"])
def test_a_changed_module_never_becomes_the_stock_one(train, change, plots, log):
    with pytest.raises(GlassGPTError, match=r"trf_blocks\.0\.ff.*; pass it as `model`"):
        train(from_=changed(change), **OPTIONS)
    train(steps=1)  # whose model must not stay behind
    module = changed(change)
    result = train(model=module, overwrite=True, **OPTIONS | {"steps": 1})
    assert log(result, "sample")
    with pytest.raises(GlassGPTError, match=r"trf_blocks\.0\.ff"):
        glassgpt.load(result.out / "model.pth", tokenizer=result.out, heads=2)
    with pytest.raises(GlassGPTError):
        glassgpt.load(result.out)
    assert glassgpt.load(module, tokenizer=result.out).encode("the") == character_tokenizer().encode("the")


@pytest.mark.parametrize(("change", "lora"), [("recurrent", False), ("activation", True)])
def test_a_modules_run_resumes_exactly_but_only_with_that_module(train, change, lora):
    whole = changed(change)
    paused, fresh = copy.deepcopy(whole), copy.deepcopy(whole)
    train("whole", model=whole, lora=lora, **OPTIONS)
    out = train(model=paused, lora=lora, pause_at=3, **OPTIONS).out
    with pytest.raises(GlassGPTError, match="resume it in Python, with `model`"):
        glassgpt.train(out=out, resume=True)
    with pytest.raises(GlassGPTError, match="`model"):
        train(model=random_module(), resume=True, **OPTIONS)
    train(model=fresh, resume=True, **OPTIONS)
    torch.testing.assert_close(fresh.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_frozen_parameters_stay_and_lora_leaves_nothing_behind(train, text):
    module = random_module(drop_rate=0.1)
    frozen = module.tok_emb.weight.requires_grad_(False).clone()
    train("plain", model=module, **OPTIONS)
    result = train(model=module, lora=True, dropout=0.3, **OPTIONS)
    assert torch.equal(module.tok_emb.weight, frozen)
    assert [name for name, p in module.named_parameters() if not p.requires_grad] == ["tok_emb.weight"]
    assert (module.drop.p, own_loss(module, text)) == (0.1, pytest.approx(result.loss, abs=1e-5))


def test_a_module_that_has_learned_is_fine_tuned_gently(train, capsys):
    module = random_module()
    train("new", model=module, **OPTIONS)
    train("again", model=module, **OPTIONS | {"steps": 1})
    plans = [line for line in capsys.readouterr().err.splitlines() if line.startswith("plan")]
    assert "muon" in plans[0] and "adamw" in plans[1]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (random_module, {"tokenizer": None}, "`model` needs a `tokenizer`"),
        (lambda: random_module(vocab_size=9), {"tokenizer": "char"}, "tokens, and `model` only 9"),
        (lambda: random_module().requires_grad_(False), {}, "no parameter that requires a gradient"),
        (lambda: random_module().bfloat16(), {}, "must be float32"),
        (Recurrent, {"context": None}, "give `context`"),
        (random_module, {"width": 8}, "`model` sets the model's shape"),
    ],
)
def test_what_cannot_be_trained_is_refused(train, module, options, message):
    with pytest.raises(GlassGPTError, match=message):
        train(model=module(), **OPTIONS | options)


def test_a_run_that_diverges_leaves_the_best_weights_in_the_module(train, tmp_path):
    module = random_module()
    with pytest.raises(GlassGPTError, match="training stopped"):
        train(model=module, learning_rate=1e6, **OPTIONS)
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), torch.load(tmp_path / "run" / "model.pth"), atol=0, rtol=0)


def test_overwrite_removes_only_a_state_dict_that_the_run_wrote(train):
    path = train(model=random_module(), **OPTIONS).out / "model.pth"
    train(model=random_module(), overwrite=True, **OPTIONS)
    train(overwrite=True)
    assert not path.exists()
    path.write_text("an export")
    train(overwrite=True)
    with pytest.raises(GlassGPTError, match=r"model\.pth is not from a run"):
        train(model=random_module(), overwrite=True, **OPTIONS)
    assert path.read_text() == "an export"
