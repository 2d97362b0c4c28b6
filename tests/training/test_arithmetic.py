"""The loss, the optimiser, the stand-in layers and the first weights, each against a plain answer."""

import copy

import numpy as np
import pytest
import torch
from support import random_module
from torch import nn
from torch.nn import functional as F

from glassgpt.nn import GPTModel, ModelConfig
from glassgpt.training import cpu_layers, loss, muon
from glassgpt.training.batches import Examples, Windows, count_targets
from glassgpt.training.initialise import initialise
from glassgpt.training.plan import make_plan
from glassgpt.training.settings import TrainSettings
from glassgpt.training.trainer import Trainer
from glassgpt.training.world import World

CPU = World(torch.device("cpu"))


def trainer_for(model, data, **options):
    settings = TrainSettings(**{"steps": 10, "precision": "float32", "batch_size": 2} | options)
    return Trainer(model, make_plan(settings, model.cfg, model.cfg.context_length, data, CPU), CPU)


@pytest.mark.parametrize("bias", [False, True])
def test_chunked_loss_and_gradients_are_cross_entropy(monkeypatch, bias):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 7 * 128)
    torch.manual_seed(0)
    head, features, targets = nn.Linear(12, 70, bias), torch.randn(30, 12, requires_grad=True), torch.randint(70, (30,))
    inputs = [features, *head.parameters()]
    expected = F.cross_entropy(head(features), targets, reduction="sum")
    with torch.profiler.profile(record_shapes=True) as profile:
        found = loss.head_loss(features, head, targets, torch.float32)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found / 3, inputs), torch.autograd.grad(expected / 3, inputs))
    assert max(event.input_shapes[0] for event in profile.events() if event.name == "aten::softmax") == [7, 128]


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
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalise_is_close_to_the_svd(dtype, shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    matrices = u * torch.logspace(0, -1.5, 16) @ v * torch.tensor([1e-6, 1, 1e4])[:, None, None]
    assert torch.linalg.matrix_norm(muon.orthogonalise(matrices.to(dtype)).float() - u @ v, 2).max() < 0.15
    assert not muon.orthogonalise(torch.zeros(1, *shape, dtype=dtype)).any()


def test_muon_steps_as_pytorchs_does():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(8, 32), (32, 8), (8, 32)]]
    ours, theirs = ([nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    # These coefficients converge to the exact answer, where PyTorch's own leave it 30% off.
    exact = {"ns_coefficients": (15 / 8, -10 / 8, 3 / 8), "ns_steps": 12}
    optimizers = muon.Muon(ours, 0.1, 0.9, 0.5, torch.float32), torch.optim.Muon(theirs, 0.1, 0.5, 0.9, **exact)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, before in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.1 * (b - before * 0.95**3).norm()


@pytest.mark.parametrize("length", [9, cpu_layers.SHORT_CONTEXT + 1])
def test_cpu_layers_compute_the_same_model(length):
    plain = random_module(context_length=300, scale_by_layer=True, drop_rate=0.3)
    fast = copy.deepcopy(plain)
    cpu_layers.use_cpu_layers(fast)
    ids = torch.randint(60, (2, length))
    torch.testing.assert_close(fast(ids), plain(ids), atol=1e-4, rtol=0)
    assert not torch.allclose(fast.train()(ids), plain(ids), atol=0.1)
    assert fast.state_dict().keys() == plain.state_dict().keys()


def test_dropout_drops_its_share_in_every_lane_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = cpu_layers.Dropout(0.2)(torch.ones(40_001))
    assert dropped.unique().tolist() == [0, 1.25]
    assert (dropped[:-1].view(-1, 4) == 0).float().mean(0).tolist() == pytest.approx([0.2] * 4, abs=0.015)


def test_a_new_model_looks_at_the_last_few_tokens():
    torch.manual_seed(0)
    model = GPTModel(ModelConfig(50, 64, 128, 4, 1))
    initialise(model)
    block = model.trf_blocks[0]
    x = block.norm1(model.tok_emb(torch.randint(50, (64,))) + model.pos_emb.weight)
    queries, keys = (block.attn.split_heads(layer(x)) for layer in (block.attn.W_query, block.attn.W_key))
    assert (queries @ keys.mT)[:, 40, :41].argmax(-1).tolist() == [39, 38, 37, 40]


def test_examples_of_11_and_101_tokens_give_one_gradient_however_they_are_batched():
    ids = np.random.default_rng(0).integers(60, size=112)
    rows = np.array([[0, 4, 11], [11, 31, 112]])
    data, plain = Examples(ids, rows, 128), random_module(context_length=128)
    total = 0
    for start, answer, end in rows:  # alone, so with no padding; each answer's last token is its end-of-text
        logits = plain(torch.tensor(ids[None, start : end - 1]))[0, answer - start - 1 :]
        total += F.cross_entropy(logits, torch.tensor(ids[answer:end]), reduction="sum")
    (total / 88).backward()
    for micro_batch in (1, 2):
        trainer = trainer_for(random_module(context_length=128), data, micro_batch=micro_batch, dropout=0)
        batches, chosen = trainer.prepare(data, 0)
        assert (len(batches), count_targets(chosen)) == (3 - micro_batch, 88)
        torch.testing.assert_close(trainer.accumulate(batches, 88), total)
        torch.testing.assert_close([p.grad for p in trainer.parameters.values()], [p.grad for p in plain.parameters()])


def test_lora_trains_only_adapters_and_merges_to_the_same_function():
    data, model = Windows(np.arange(600) % 60, 64), random_module()
    before, ids = copy.deepcopy(model.state_dict()), torch.randint(60, (1, 20))
    trainer = trainer_for(model, data, from_=model, lora_rank=2, learning_rate=0.05)
    for step in range(3):
        trainer.step(step, trainer.prepare(data, step)[0], 128, 1)
    merged = random_module()
    with trainer.objective.adapters.merged():
        merged.load_state_dict(model.state_dict())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(merged(ids), model(ids), atol=1e-4, rtol=0)
    name = "trf_blocks.1.ff.layers.0.weight"
    assert torch.linalg.matrix_rank(merged.state_dict()[name] - before[name], atol=1e-4) == 2
