"""The back end against the plain forward pass of glassgpt.nn, which keeps no cache."""

import sys
from itertools import count, pairwise
from linecache import getline

import numpy as np
import pytest
import torch
from backends import FAMILIES, SIZES, TOKENS, VARIANTS, devices, make, needs_gpu, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import glassgpt
from glassgpt.backend import ATTENTION, SHORTLIST, Hook, Segment, Wish, site_shapes
from glassgpt.errors import GlassGPTError
from glassgpt.nn import GPTModel
from glassgpt.nn.weights import stock_checkpoint
from glassgpt.torch_backend import TorchBackend, runtime
from glassgpt.torch_backend import logits as logits_module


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
    model, backend = make(device, context_length=24, **VARIANTS[seed % len(VARIANTS)])
    backend.padded.widest = padded_width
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
def test_a_large_part_that_all_keys_share_costs_no_accuracy(device):
    def mixed(shared):
        def set_keys(_, keys):
            keys[:] = shared + np.random.default_rng(0).integers(-2, 3, keys.shape)  # whole numbers, so exact

        return backend.forward([Segment(0, 0, TOKENS, 150, [Hook("keys", 0, set_keys)])]).array()

    _, backend = make(device)
    np.testing.assert_allclose(mixed(1e6), mixed(0), atol=1e-4)


@devices
def test_a_wish_for_lucky_tokens_gets_the_whole_row(device):
    model, backend = make(device)
    [shortlist] = read(backend, [5]).shortlists([Wish(temperature=1.0)])
    assert shortlist.ids.tolist() == list(range(211))
    np.testing.assert_allclose(shortlist.logits, plain(model, [5])[0], atol=1e-4)


@devices
def test_named_tokens_are_listed_and_take_no_others_places(device, monkeypatch):
    monkeypatch.setattr(logits_module, "CHUNK_LOGITS", 211 * 3)
    model, backend = make(device)
    expected = plain(model, TOKENS[:4])
    orders = np.argsort(-expected).tolist()
    named = [orders[0][:40], [], orders[2][20:], [orders[3][-1]]]
    shortlists = read(backend, TOKENS[:4]).shortlists([Wish(ids) for ids in named])
    for (ids, values, _), own, order, row in zip(shortlists, named, orders, expected, strict=True):
        assert {*own, *[token for token in order if token not in own][:SHORTLIST]} <= set(ids)
        assert (np.diff(ids) > 0).all()
        np.testing.assert_allclose(values, row[ids], atol=1e-4)


@devices
def test_logits_outlive_later_steps(device):
    model, backend = make(device)
    handles = [read(backend, [token], start=start) for start, token in enumerate(TOKENS[:4])]
    np.testing.assert_allclose([handle.array()[0] for handle in handles], plain(model, TOKENS[:4]), atol=1e-4)


@pytest.mark.parametrize("variant", [{}, *FAMILIES.values()])
@pytest.mark.parametrize("width", [1, 4])
def test_a_padded_step_can_be_recorded_as_a_graph(variant, width):
    """On the meta device there are no values, so a step that looked at one, or at the host's memory, would raise."""
    _, backend = make(**variant)
    backend.model.to("meta")
    backend.cache.layers = [layer.to("meta") for layer in backend.cache.layers]
    places = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            places.update(arg.device.type for arg in args if isinstance(arg, torch.Tensor))
            return function(*args, **kwargs or {})

    with Watch():
        hidden = backend.padded.step(
            width, *torch.zeros((8, 2 * width + 2), dtype=torch.int64, device="meta").split([width, width + 2], 1)
        )
    assert (hidden.shape, places) == ((8 * width, 24), {"meta"})


@needs_gpu
def test_steps_of_one_shape_share_a_graph():
    _, backend = make("cuda")
    read(backend, TOKENS, slot=40)  # so that the cache need not grow
    for start in range(140):
        read(backend, TOKENS[start : start + 1], slot=40, start=start)
    assert list(backend.padded.graphs.recordings) == [(1, 1, 1024)]


@needs_gpu
@pytest.mark.parametrize("precision", ["exact", "bfloat16"])
def test_graphs_outlive_the_programs_own_compiled_ones(precision):
    _, backend = make("cuda", precision, emb_dim=768)
    read(backend, TOKENS, slot=40)
    steps = [[Segment(slot, 0, TOKENS[slot : slot + width], 1) for slot in range(32)] for width in (1, 4)]
    before = [backend.forward(segments).array() for segments in steps]
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
    torch.cuda.empty_cache()
    bystander = torch.ones(2**23, device="cuda")
    np.testing.assert_array_equal([backend.forward(segments).array() for segments in steps], before)
    assert bystander.eq(1).all()


@needs_gpu
def test_auto_is_the_gpu_for_a_large_model_and_the_cpu_engine_for_a_small_one():
    large, small = (glassgpt.load(GPTModel(SIZES | {"emb_dim": width}).eval()) for width in (2304, 24))
    assert large.backend.device.type == "cuda" and not isinstance(small.backend, TorchBackend)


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
    for (ids, values, _), row, best in zip(logits.shortlists([Wish()] * 30), expected, order, strict=True):
        assert set(best[:SHORTLIST]) <= set(ids) and (np.diff(ids) > 0).all()
        np.testing.assert_allclose(values, row[ids], atol=1e-4)
    np.testing.assert_allclose(logits.select([9, 2, 9]).array(), expected[[9, 2, 9]], atol=1e-4)
    assert logits.select([]).shortlists([]) == [] and logits.select([]).score([]).ranks.shape == (0,)


@devices
@pytest.mark.parametrize("size", [5, 211])
def test_a_shortlist_keeps_every_tie(device, size):
    _, backend = make(device, vocab_size=size, edit=lambda model: model.out_head.weight.zero_())
    logits = read(backend, [1])
    assert logits.shortlists([Wish()])[0].ids.tolist() == list(range(size))
    assert logits.score([3]).logprobs[0] == pytest.approx(-np.log(size))


def modules_at(model, layer):
    """For each site, a module and whether the site is its input, spelled out apart from the back end's own table."""
    block = model.trf_blocks[layer]
    narrow = block.ff.down if model.cfg.gated else block.ff.layers[2]
    outputs = [block.attn.W_query, block.attn.W_key, block.attn.W_value, block.attn, block.ff]
    sites = ["queries", "keys", "values", "attention_output", "feed_forward_output"]
    inputs = {"residual": (block, True), "heads": (block.attn.out_proj, True), "neurons": (narrow, True)}
    return inputs | {site: (module, False) for site, module in zip(sites, outputs, strict=True)}


@devices
@pytest.mark.parametrize("variant", [VARIANTS[0], *FAMILIES.values()])
def test_hooks_read_and_change_every_site_of_their_own_segment(device, variant):
    model, backend = make(device, **variant)
    tokens, unchanged = TOKENS[:9], plain(model, TOKENS[:9])
    for site, shape in site_shapes(model.cfg).items():
        seen, expected = {}, []

        def ours(start, x, seen=seen):
            seen[start] = x.copy()
            x *= 0.5

        def theirs(_, inputs, output=None, expected=expected):
            expected.append((inputs[0] if output is None else output)[0])
            return expected[0][None] * 0.5

        rows = []
        for start, stop in pairwise([0, 5, 8, 9]):
            one = Segment(1, start, tokens[start:stop], stop - start, [Hook(site, 1, ours)])
            both = backend.forward([one._replace(slot=0, hooks=()), one]).array()
            np.testing.assert_allclose(both[: stop - start], unchanged[start:stop], atol=1e-4)
            rows.append(both[stop - start :])
        module, is_input = modules_at(model, 1)[site]
        with (module.register_forward_pre_hook if is_input else module.register_forward_hook)(theirs):
            np.testing.assert_allclose(np.concatenate(rows), plain(model, tokens), atol=1e-4)
        assert list(seen) == [0, 5, 8]
        np.testing.assert_allclose(np.concatenate(list(seen.values())), expected[0].reshape(9, *shape), atol=1e-4)
    np.testing.assert_allclose(read(backend, tokens).array(), unchanged, atol=1e-4)


@devices
@pytest.mark.parametrize("variant", [VARIANTS[2], *FAMILIES.values()])
def test_attention_weights_are_those_of_the_fused_call(device, variant):
    def attend(attention, queries, keys, values):
        expected[attention.layer] = attention.attend(queries, keys, torch.eye(9).expand(*keys.shape[:2], 9, 9))[0]
        return attention.attend(queries, keys, values)

    (model, backend), expected, seen = make(device, **variant), {}, []
    model(torch.tensor([TOKENS[:9]]), attend=attend)
    read(backend, TOKENS[:4])
    backend.forward([Segment(0, 4, TOKENS[4:9], 0, [Hook(ATTENTION, 1, lambda _, x: seen.append(x.copy()))])])
    np.testing.assert_allclose(seen, [expected[1].transpose(0, 1)[4:]], atol=1e-5)


@devices
@pytest.mark.parametrize("layer", [1, 2])
def test_a_pass_can_start_at_any_layer(device, layer):
    (model, backend), kept = make(device, **FAMILIES["llama"]), []
    backend.forward([Segment(0, 0, TOKENS[:9], 0, [Hook("residual", layer, lambda _, x: kept.append(x.copy()))])])
    backend.copy(0, 1, 4)
    restore = Hook("residual", layer, lambda start, x: np.copyto(x, kept[0][start:]))
    logits = backend.forward([Segment(1, 4, [0] * 5, 5, [restore])], first_layer=layer).array()
    np.testing.assert_allclose(logits, plain(model, TOKENS[:9])[4:], atol=1e-4)
    if layer == 2:
        np.testing.assert_allclose(backend.read_out(kept[0]).array(), plain(model, TOKENS[:9]), atol=1e-4)


@devices
def test_what_a_sequence_left_in_the_cache_cannot_reach_the_next(device):
    model, backend = make(device)
    backend.forward([Segment(0, 0, TOKENS, 0, [Hook("residual", 0, lambda _, x: x.fill(np.nan))])])
    rows = [read(backend, [token], start=start).array()[0] for start, token in enumerate(TOKENS[:3])]
    np.testing.assert_allclose(rows, plain(model, TOKENS[:3]), atol=1e-4)


def test_memory_follows_the_tokens_in_use():
    def held():
        return sum(layer.nbytes for layer in backend.cache.layers)

    model, backend = make(**FAMILIES["llama"], context_length=2**20)
    assert backend.cache_bytes(128) == 128 * 2 * 2 * model.cfg.kv_dim * 4
    for slot in range(16):
        read(backend, TOKENS[:128], slot)
    assert backend.cache_bytes(128) * 16 <= held() <= backend.cache_bytes(128) * 33
    for slot in range(1, 16):
        backend.release(slot)
    assert held() <= backend.cache_bytes(128) * 4
    np.testing.assert_allclose(read(backend, TOKENS[128:], 0, 128).array(), plain(model, TOKENS)[128:], atol=1e-4)


def test_an_interrupt_at_any_line_keeps_what_the_slots_held():
    model, _ = make(**FAMILIES["llama"], n_layers=2)
    checkpoint, expected = stock_checkpoint(model), plain(model, TOKENS[:70])
    edit = Hook("residual", 1, lambda _, x: x.fill(0))

    def trace(frame, event, _):
        if "torch_backend" not in frame.f_code.co_filename:
            return None
        # A tracer could also raise as `try` begins or just before `with` calls __exit__, where signals cannot land.
        line = getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and not line.startswith(("with ", "try:")) and not next(left):
            raise KeyboardInterrupt
        return trace

    for lines in count(0, 7):
        backend, left, tracer = TorchBackend(checkpoint, "cpu"), count(lines, -1), sys.gettrace()
        read(backend, TOKENS[:64])
        try:
            sys.settrace(trace)
            read(backend, [1], 0, 64)
            backend.copy(0, 1, 64)
            backend.forward([Segment(2, 0, TOKENS, 1, [edit])])
            backend.release(2)
            backend.release(1)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        read(backend, TOKENS[70:], 3)
        np.testing.assert_allclose(read(backend, TOKENS[64:70], 0, 64).array(), expected[64:], atol=1e-4)
    assert lines > 200
    assert not runtime._lock._is_owned()  # or every other thread would wait for ever


def test_a_live_model_is_run_as_it_is():
    model = GPTModel(SIZES).eval()
    backend = TorchBackend(stock_checkpoint(model), "cpu", context=20, model=model)
    with torch.no_grad():
        model.final_norm.scale *= 2
        expected = plain(model, TOKENS[:20])
    np.testing.assert_allclose(read(backend, TOKENS[:20]).array(), expected, atol=1e-4)
    assert backend.context == 20 and all(parameter.requires_grad for parameter in model.parameters())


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
        backend = TorchBackend(stock_checkpoint(model), device)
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
