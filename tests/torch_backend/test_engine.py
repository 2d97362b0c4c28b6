"""The back end against the plain forward pass of glassgpt.nn, which keeps no cache."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from glassgpt.backend import SHORTLIST, Segment
from glassgpt.errors import GlassGPTError
from glassgpt.nn import GPTModel
from glassgpt.nn.weights import to_checkpoint
from glassgpt.torch_backend import TorchBackend
from glassgpt.torch_backend import logits as logits_module

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

SIZES = {"vocab_size": 211, "context_length": 150, "emb_dim": 24, "n_heads": 3, "n_layers": 2}
VARIANTS = [
    {"qkv_bias": True, "out_bias": True, "tie_weights": True, "drop_rate": 0.5},
    {"emb_dim": 19, "head_dim": 7, "hidden_dim": 33, "head_bias": True, "activation": "relu", "ff_bias": False},
    {"scale_attention": False, "scale_by_layer": True, "norm_bias": False, "activation": "gelu_erf"},
]
TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()


def make(device="cpu", precision="exact", threads=None, edit=lambda model: None, **config):
    torch.manual_seed(0)
    model = GPTModel(SIZES | config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    edit(model)
    return model, TorchBackend(to_checkpoint(model), device, precision, threads)


def plain(model, tokens):
    return model(torch.tensor([tokens]))[0].numpy()


def read(backend, tokens, slot=0, start=0):
    return backend.forward([Segment(slot, start, tokens, len(tokens))])


@devices
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_way_of_cutting_a_text_gives_the_plain_logits(device, variant):
    model, backend = make(device, **variant)
    cuts = [0, 1, 2, 40, 41, 45, 127, 128, 129, 149, 150]
    pieces = [read(backend, TOKENS[a:b], 3, a).array() for a, b in pairwise(cuts)]
    np.testing.assert_allclose(np.concatenate(pieces), plain(model, TOKENS), atol=1e-4)


@devices
@pytest.mark.parametrize("padded_width", [0, 1, 16])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32))
def test_batches_with_undoing_and_copying_match_each_sequence_alone(device, padded_width, seed):
    model, backend = make(device, context_length=24)
    backend.padded_width = padded_width
    random = np.random.default_rng(seed)
    held = {slot: [] for slot in [0, 1, 2, 5, 9, backend.slots - 1]}
    for _ in range(10):
        source, target = random.choice(list(held), 2).tolist()
        held[target] = held[source][: random.integers(1, 25)]
        backend.copy(source, target, len(held[target]))

        segments, expected, longest = [], [], random.choice([1, 1, 6, 20])
        for slot in random.permutation(list(held))[: random.integers(1, 7)].tolist():
            start = int(np.clip(len(held[slot]) - random.choice([0, 0, 3]), 0, 23))
            tokens = random.integers(211, size=random.integers(1, longest + 1)).tolist()[: 24 - start]
            rows = int(random.integers(len(tokens) + 1))
            held[slot] = held[slot][:start] + tokens
            segments.append(Segment(slot, start, tokens, rows))
            expected.append(plain(model, held[slot])[len(held[slot]) - rows :])
        np.testing.assert_allclose(backend.forward(segments).array(), np.concatenate(expected), atol=1e-4)


@devices
def test_logits_outlive_later_steps(device):
    model, backend = make(device)
    handles = [read(backend, [token], start=start) for start, token in enumerate(TOKENS[:4])]
    np.testing.assert_allclose([handle.array()[0] for handle in handles], plain(model, TOKENS[:4]), atol=1e-4)


def test_a_padded_step_can_be_recorded_as_a_graph():
    """On the meta device there are no values, so a step that looked at one, or at the host's memory, would raise."""
    _, backend = make()
    backend.device = torch.device("meta")
    backend.model.to("meta")
    backend.cache.tensor = backend.cache.tensor.to("meta")
    places = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            places.update(arg.device.type for arg in args if isinstance(arg, torch.Tensor))
            return function(*args, **kwargs or {})

    with Watch():
        hidden = backend._step(128, torch.zeros((3, 8, 4), dtype=torch.int64, device="meta"))
    assert (hidden.shape, places) == ((32, 24), {"meta"})


@needs_gpu
def test_steps_of_one_shape_share_a_graph():
    _, backend = make("cuda")
    for start in range(140):
        read(backend, TOKENS[start : start + 1], slot=40, start=start)
    assert list(backend.graphs.recordings) == [(1, 1, 128), (1, 1, 150)]


@devices
def test_reductions_agree_with_the_full_array(device, monkeypatch):
    monkeypatch.setattr(logits_module, "CHUNK_LOGITS", 211 * 7)
    model, backend = make(device)
    logits, expected = read(backend, TOKENS[:30]), torch.tensor(plain(model, TOKENS[:30])).double()
    targets = TOKENS[1:31]
    scores = logits.score(targets, np.arange(211) < 50)
    np.testing.assert_allclose(scores.marked, expected.log_softmax(1)[:, :50].logsumexp(1), atol=1e-4)
    np.testing.assert_allclose(scores.logprobs, expected.log_softmax(1)[range(30), targets], atol=1e-4)
    np.testing.assert_allclose(scores.entropies, torch.distributions.Categorical(logits=expected).entropy(), atol=1e-4)
    order = expected.argsort(1, descending=True).tolist()
    assert scores.ranks.tolist() == [row.index(target) + 1 for row, target in zip(order, targets, strict=True)]
    for (ids, values), row, best in zip(logits.shortlists(), expected, order, strict=True):
        assert set(best[:SHORTLIST]) <= set(ids) and (np.diff(ids) > 0).all()
        np.testing.assert_allclose(values, row[ids], atol=1e-4)
    np.testing.assert_allclose(logits.select([9, 2, 9]).array(), expected[[9, 2, 9]], atol=1e-4)
    assert logits.select([]).shortlists() == [] and logits.select([]).score([]).ranks.shape == (0,)


@devices
@pytest.mark.parametrize("size", [5, 211])
def test_a_shortlist_keeps_every_tie(device, size):
    _, backend = make(device, vocab_size=size, edit=lambda model: model.out_head.weight.zero_())
    logits = read(backend, [1])
    assert logits.shortlists()[0][0].tolist() == list(range(size))
    assert logits.score([3]).logprobs[0] == pytest.approx(-np.log(size))


@devices
def test_a_trace_shows_the_plain_pass_and_fills_the_cache(device):
    model, backend = make(device)
    tokens = TOKENS[:12]
    trace = backend.trace(1, tokens, [(1, 2), (0, 0)], [])
    np.testing.assert_allclose(backend.read_out(trace.hidden_states[-1]).array(), plain(model, tokens), atol=1e-4)
    np.testing.assert_allclose(read(backend, [7], 1, 12).array(), plain(model, [*tokens, 7])[-1:], atol=1e-4)

    block = model.trf_blocks[1]
    x = block.norm1(torch.tensor(trace.hidden_states[1]))
    queries, keys = (block.attn.split_heads(linear(x))[2] for linear in (block.attn.W_query, block.attn.W_key))
    np.testing.assert_allclose(trace.attention[0], block.attn.attend(queries, keys, torch.eye(12)), atol=1e-5)
    assert trace.hidden_states.shape == (3, 12, 24) and trace.attention.shape == (2, 12, 12)


@devices
def test_a_head_that_is_off_adds_nothing(device):
    model, backend = make(device)
    trace = backend.trace(0, TOKENS[:12], [], [(0, 1)])
    model.trf_blocks[0].attn.out_proj.weight[:, 8:16] = 0
    np.testing.assert_allclose(backend.read_out(trace.hidden_states[-1]).array(), plain(model, TOKENS[:12]), atol=1e-4)


@devices
def test_bfloat16_is_close_even_where_logits_are_large(device):
    model, backend = make(device, "bfloat16", head_bias=True, edit=lambda model: model.out_head.bias.sub_(100))
    logits = np.concatenate([read(backend, TOKENS[:20]).array(), read(backend, TOKENS[20:21], start=20).array()])
    assert 1e-3 < np.abs(logits - plain(model, TOKENS[:21])).max() < 0.1


@devices
def test_exact_ignores_and_keeps_the_callers_settings(device):
    model, backend = make(device, threads=torch.get_num_threads() + 1, emb_dim=96)
    expected, threads, seen = plain(model, TOKENS[:64]), torch.get_num_threads(), set()
    for module in (backend.model.trf_blocks[0], backend.model.out_head):
        module.register_forward_hook(
            lambda *_: seen.add((torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads()))
        )
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            logits = read(backend, TOKENS[:64]).array()
        assert (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32) == ("medium", True)
    finally:
        torch.set_float32_matmul_precision("highest")
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert (seen, torch.get_num_threads()) == ({("ieee", threads + 1)}, threads)


@devices
def test_inference_mode_may_come_and_go(device):
    model, _ = make()
    with torch.inference_mode():
        backend = TorchBackend(to_checkpoint(model), device)
        first = read(backend, TOKENS[:1]).select([0, 0]).array()[:1]
    second = read(backend, TOKENS[1:2], start=1).array()
    np.testing.assert_allclose(np.concatenate([first, second]), plain(model, TOKENS[:2]), atol=1e-4)


@pytest.mark.parametrize(
    ("device", "precision", "message"),
    [
        ("cuda:99", "exact", "there is no device cuda:99"),
        ("cuda:x", "exact", "unknown device 'cuda:x'"),
        ("meta", "exact", "there is no device meta"),
        ("cpu", "int8", "exact, bfloat16, not 'int8'"),
    ],
)
def test_a_wrong_device_or_precision_is_named(device, precision, message):
    with pytest.raises(GlassGPTError, match=message):
        make(device, precision)
