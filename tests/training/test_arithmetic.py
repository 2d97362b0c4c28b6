"""The loss, the optimiser, the stand-in layers and the first weights, each against a plain answer."""

import copy

import numpy as np
import pytest
import torch
from support import random_module
from torch import nn
from torch.nn import functional as F

from glassgpt.checkpoint import Checkpoint
from glassgpt.nn import GPTModel, ModelConfig
from glassgpt.training import cpu_layers, loss, optimisers
from glassgpt.training.batches import Examples, Windows, count_targets
from glassgpt.training.initialise import initialise
from glassgpt.training.learner import Learner
from glassgpt.training.plan import make_plan
from glassgpt.training.settings import TrainSettings
from glassgpt.training.tokens import Tokens
from glassgpt.training.trainer import Trainer
from glassgpt.training.world import World

CPU = World(torch.device("cpu"))
LLAMA = {"norm": "rms", "positions": "rotary", "gated": True, "activation": "silu", "n_kv_heads": 1, "qk_norm": True}


def trainer_for(model, data, **options):
    settings = TrainSettings(**{"steps": 10, "precision": "float32", "batch_size": 2} | options)
    plan = make_plan(settings, model.cfg, model.cfg.context_length, data, CPU, tuning=True)
    return Trainer.of(Learner(model, Checkpoint(model.cfg, {})), plan, CPU)


@pytest.mark.parametrize("bias", [False, True])
def test_chunked_loss_and_gradients_are_cross_entropy(monkeypatch, bias):
    monkeypatch.setattr(loss, "CPU_CHUNK", 7 * 70)
    torch.manual_seed(0)
    head, features, targets = nn.Linear(12, 70, bias), torch.randn(30, 12, requires_grad=True), torch.randint(70, (30,))
    inputs = [features, *head.parameters()]
    expected = F.cross_entropy(head(features), targets, reduction="sum")
    with torch.profiler.profile(record_shapes=True) as profile:
        found = loss.head_loss(features, head, targets, torch.float32)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found / 3, inputs), torch.autograd.grad(expected / 3, inputs))
    assert max(event.input_shapes[0] for event in profile.events() if event.name == "aten::softmax") == [7, 70]


def test_bfloat16_loss_survives_logits_far_from_zero():
    """GPT-2's lie near -100."""
    torch.manual_seed(0)
    head, features = nn.Linear(16, 500, bias=False), torch.randn(64, 16)
    features[:, 0] = 200
    head.weight.data[:, 0] = -0.5 + 0.005 * torch.randn(500)
    targets = head(features).argmax(1)
    expected = F.cross_entropy(head(features), targets).item()
    naive = F.cross_entropy(head(features).bfloat16().float(), targets, reduction="none")
    assert (naive - F.cross_entropy(head(features), targets, reduction="none")).abs().max() > 0.1
    for row in range(8):
        found = loss.head_loss(features[row, None], head, targets[row, None], torch.bfloat16)
        assert found.item() == pytest.approx(F.cross_entropy(head(features[row]), targets[row]).item(), abs=0.03)
    assert loss.head_loss(features, head, targets, torch.bfloat16).item() / 64 == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (16, 20)])
def test_orthogonalise_is_close_to_the_svd(dtype, shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    matrices = u * torch.logspace(0, -1.5, 16) @ v * torch.tensor([1e-6, 1, 1e4])[:, None, None]
    assert torch.linalg.matrix_norm(optimisers.orthogonalise(matrices.to(dtype)).float() - u @ v, 2).max() < 0.15
    assert not optimisers.orthogonalise(torch.zeros(1, *shape, dtype=dtype)).any()


def step_both(own, library):
    for _ in range(3):
        for a, b in zip(own.parameters.values(), library.param_groups[0]["params"], strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        own.step(torch.tensor(1.0))
        library.step()


def test_adamw_steps_as_pytorchs_does_and_saves_all_its_state():
    ours, theirs = nn.Parameter(torch.ones(3, 5)), nn.Parameter(torch.ones(3, 5))
    own, library = (
        optimisers.AdamW({"a": ours}, 0.1, 0.8, 0.5),
        torch.optim.AdamW([theirs], 0.1, (0.8, 0.95), 1e-8, 0.5),
    )
    step_both(own, library)
    torch.testing.assert_close(ours, theirs)
    expected = {f"a/{key}": value for key, value in library.state_dict()["state"][0].items()}
    torch.testing.assert_close(own.state_dict(), expected)


def test_muon_steps_as_pytorchs_does():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(8, 32), (32, 8), (8, 32)]]
    ours, theirs = ([nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    # These coefficients converge to the exact answer, where PyTorch's own leave it 30% off.
    exact = {"ns_coefficients": (15 / 8, -10 / 8, 3 / 8), "ns_steps": 12}
    own = optimisers.Muon(dict(zip("abc", ours, strict=True)), 0.1, 0.9, 0.5, torch.float32)
    step_both(own, torch.optim.Muon(theirs, 0.1, 0.5, 0.9, **exact))
    for a, b, before in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.1 * (b - before * 0.95**3).norm()


@pytest.mark.parametrize("length", [9, cpu_layers.SHORT_CONTEXT + 1])
def test_cpu_layers_compute_the_same_model(length):
    plain = random_module(context_length=300, scale_by_layer=True, drop_rate=0.3)
    ids, layers = torch.randint(60, (2, length)), list(plain.modules())
    expected = plain(ids)
    with cpu_layers.stand_ins(plain):
        found = plain(ids, None, cpu_layers.attend)
        assert not torch.allclose(plain.train()(ids, None, cpu_layers.attend), expected, atol=0.1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(logits.square().mean(), plain.parameters()) for logits in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert list(plain.modules()) == layers


def test_the_gelu_stand_in_holds_far_from_zero():
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, 1e4])]).requires_grad_()
    found, expected = cpu_layers.SigmoidGELU()(x), F.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_dropout_drops_its_share_in_every_lane_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = cpu_layers.Dropout(0.2)(torch.ones(40_001))
    assert dropped.unique().tolist() == [0, 1.25]
    assert (dropped[:-1].view(-1, 4) == 0).float().mean(0).tolist() == pytest.approx([0.2] * 4, abs=0.015)


@pytest.mark.parametrize("options", [{}, {"norm": "rms", "positions": "rotary", "gated": True}], ids=str)
def test_a_new_model_looks_at_the_last_few_tokens(options):
    torch.manual_seed(0)
    model, scores = GPTModel(ModelConfig(50, 64, 128, 4, 1, **options)), []
    initialise(model)
    model(
        torch.randint(50, (32, 64)), None, lambda _, queries, keys, values: scores.append(queries @ keys.mT) or values
    )
    assert scores[0].mean(0)[:, 40, :41].argmax(-1).tolist() == [40, 39, 38, 37]


@pytest.mark.parametrize("options", [{}, LLAMA], ids=["gpt2", "llama"])
@pytest.mark.parametrize("shared", [0, 5])
def test_a_packed_batch_gives_the_gradients_of_its_examples_alone(options, shared):
    random = np.random.default_rng(0)
    examples = [np.concatenate([np.arange(shared), [n], random.integers(60, size=n)]) for n in (3, 58, 20, 9)]
    masks = [np.append(random.random(len(ids) - 1) < 0.5, True) for ids in examples]  # some in the shared opening
    ends = np.cumsum([len(ids) for ids in examples])
    rows = np.stack([[0, *ends[:-1]], ends, 0 * ends], axis=1)
    data = Examples(Tokens("answers", np.concatenate(examples), rows, np.concatenate(masks)), 64)
    plain, total, count = random_module(**options), 0, sum(mask[1:].sum() for mask in masks)
    for ids, mask in zip(map(torch.tensor, examples), masks, strict=True):
        total += F.cross_entropy(plain(ids[None, :-1])[0, mask[1:]], ids[1:][mask[1:]], reduction="sum")
    (total / count).backward()
    for micro_batch, passes in (None, 1), (1, 4), (3, 2):
        with trainer_for(random_module(**options), data, batch_size=4, micro_batch=micro_batch, dropout=0) as trainer:
            batches, chosen = trainer.prepare(data, 0)
            assert (len(batches), count_targets(chosen)) == (passes, count)
            assert sum(batch.inputs.numel() for batch in batches) == 90 + passes * shared  # no padding, one opening
            torch.testing.assert_close(trainer.accumulate(batches, count), total)
            gradients = [p.grad for p in trainer.parameters.values()]
            torch.testing.assert_close(gradients, [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("options", [{}, LLAMA], ids=["gpt2", "llama"])
def test_lora_trains_only_adapters_and_merges_to_the_same_function(options):
    data, model, merged = Windows(np.arange(600) % 60, 64), random_module(**options), random_module(**options)
    before, ids = copy.deepcopy(model.state_dict()), torch.randint(60, (1, 20))
    with trainer_for(model, data, lora_rank=2, learning_rate=0.05) as trainer:
        for step in range(3):
            trainer.step(step, trainer.prepare(data, step)[0], 128, 1)
        merged.load_state_dict({name: trainer.adapters.merged(name, value) for name, value in before.items()})
        torch.testing.assert_close(merged(ids), model(ids), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    for name, value in merged.state_dict().items():
        if value.ndim == 2:
            assert torch.linalg.matrix_rank(value - before[name], atol=1e-4) == 2 * name.startswith("trf_blocks")
