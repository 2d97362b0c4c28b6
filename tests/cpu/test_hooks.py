"""Hooks in the kernels against PyTorch's hooks on glassgpt.nn."""

import numpy as np
import pytest
import torch
from support import random_module

import glassgpt
from glassgpt.backend import ATTENTION, Hook, Segment, site_shapes

MODERN = {"norm": "rms", "positions": "rotary", "n_heads": 4, "n_kv_heads": 2, "gated": True, "qk_norm": True}
IDS = list(range(3, 23))


def hook_module(module, site, layer, function):
    block = module.trf_blocks[layer]
    last = block.ff.down if module.cfg.gated else block.ff.layers[2]
    inputs = {"residual": block, "heads": block.attn.out_proj, "neurons": last}
    if site in inputs:
        return inputs[site].register_forward_pre_hook(lambda _, given: (function(given[0]), *given[1:]))
    outputs = {"queries": block.attn.W_query, "keys": block.attn.W_key, "values": block.attn.W_value}
    outputs |= {"attention_output": block.attn, "feed_forward_output": block.ff}
    return outputs[site].register_forward_hook(lambda _, __, result: function(result))


@pytest.mark.parametrize("config", [{}, MODERN, {"parallel_residual": True}])
@pytest.mark.parametrize("layer", [0, 1])
def test_every_site_can_be_read_and_changed(config, layer):
    module = random_module(**config)
    backend = glassgpt.load(module).backend
    plain = backend.forward([Segment(0, 0, IDS, 3)]).array()
    for site, shape in site_shapes(module.cfg).items():
        change, theirs, ours = np.random.default_rng(0).normal(size=(len(IDS), *shape)).astype(np.float32), [], []

        def add(start, x, change=change, ours=ours):
            ours.append(x.copy())
            x += change[start : start + len(x)]

        def add_in_torch(x, change=change, theirs=theirs):
            theirs.append(x.numpy().reshape(change.shape))
            return x + torch.tensor(change).flatten(1)

        with hook_module(module, site, layer, add_in_torch), torch.no_grad():
            expected = module(torch.tensor([IDS]))[0, -3:]
        hooks = [Hook(site, layer, add)]
        backend.forward([Segment(1, 0, IDS[:8], 0, hooks)])
        both = backend.forward([Segment(0, 0, IDS, 3), Segment(1, 8, IDS[8:], 3, hooks)]).array()
        np.testing.assert_allclose(np.concatenate(ours), theirs[0], atol=5e-5, err_msg=site)
        np.testing.assert_allclose(both[3:], expected, atol=5e-5, err_msg=site)
        np.testing.assert_array_equal(both[:3], plain)


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_reading_everything_changes_no_bit_and_a_pass_can_start_midway(precision):
    module = random_module(**MODERN)
    backend, seen = glassgpt.load(module, precision).backend, {}
    places = [(site, layer) for site in [*site_shapes(module.cfg), ATTENTION] for layer in (0, 1)] + [("residual", 2)]
    hooks = [Hook(*place, lambda _, x, place=place: seen.update({place: x.copy()})) for place in places]
    plain = backend.forward([Segment(0, 0, IDS, 2)]).array()
    np.testing.assert_array_equal(backend.forward([Segment(0, 0, IDS, 2, hooks)]).array(), plain)
    np.testing.assert_array_equal(backend.read_out(seen["residual", 2][-2:]).array(), plain)
    mixed = np.einsum("thu,uhd->thd", seen[ATTENTION, 1], seen["values", 1].repeat(2, axis=1))
    np.testing.assert_allclose(mixed, seen["heads", 1], atol=2e-3)

    restore = Hook("residual", 1, lambda _, x: np.copyto(x, seen["residual", 1]))
    np.testing.assert_array_equal(backend.forward([Segment(0, 0, [0] * 20, 2, [restore])], 1).array(), plain)
    with pytest.raises(IndexError):
        backend.forward([Segment(0, 0, IDS, 2, hooks)], 1)
