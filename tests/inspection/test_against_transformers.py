"""Every site, edit, attribution and sweep, beside PyTorch hooks on transformers."""

from functools import partial

import numpy as np
import pytest
import torch

from glassgpt import Edit
from glassgpt.backend import site_shapes
from glassgpt.edits import layers_of

close = partial(np.testing.assert_allclose, atol=0.002, rtol=0)

TARGET, SOURCE = "a cat sat", "a dog sat"
MARY = "When Mary and John went to the store, John gave a drink to"
JOHN = "When Mary and John went to the store, Mary gave a drink to"


def every_place(lm):
    return [(site, layer) for site in site_shapes(lm.config) for layer in layers_of(site, lm.config)]


def setting(index, value):
    return lambda x: x.__setitem__(index, torch.as_tensor(value))


def adding(index, value):
    return lambda x: x.__setitem__(index, x[index] + torch.as_tensor(value))


def patched(peer, source, target, answer, minus, site, cells):
    """The effect of each (layer, column), one whole forward pass at a time."""
    theirs = peer.read(source, {(site, layer) for layer, _ in cells})
    for layer, column in cells:
        index = (slice(None), column) if theirs[site, layer].ndim == 3 else column
        logits = peer.logits(target, [(site, layer, setting(index, theirs[site, layer][index]))])[-1]
        yield logits[answer] - logits[minus]


def test_every_site(pair):
    lm, peer = pair
    seen = lm.inspect(TARGET)
    for (site, layer), expected in peer.read(seen.ids, every_place(lm)).items():
        close(seen.activation(site, layer), expected, err_msg=f"{site} {layer}")
    close(seen.attention, torch.cat(peer.run(seen.ids, output_attentions=True).attentions))
    close(seen.token_embeddings + seen.position_embeddings, seen.hidden_states[0])


def edits_everywhere(lm, length, layer):
    """For each site, an edit that sets and one that adds, each with the hook that does the same."""
    random = np.random.default_rng(0)
    for site, shape in site_shapes(lm.config).items():
        rows = random.normal(size=(2, *shape)).astype(np.float32)
        yield Edit(site, layer, positions=[-1, 2], set=rows), (site, layer, setting([length - 1, 2], rows))
        head = shape[0] - 1 if len(shape) == 2 else None
        vector = random.normal(size=shape[-1]).astype(np.float32)
        index = slice(1, None) if head is None else (slice(1, None), head)
        yield Edit(site, layer, head=head, positions=slice(1, None), add=vector), (site, layer, adding(index, vector))


@pytest.mark.parametrize("layer", [0, 2])
def test_every_edit_in_every_call(pair, layer):
    lm, peer = pair
    ids = lm.encode(TARGET)
    plain = lm.inspect(ids).logits
    for edit, hook in edits_everywhere(lm, len(ids), layer):
        expected = peer.logits(ids, [hook])
        assert np.abs(expected - plain).max() > 0.01, edit
        close(lm.inspect(ids, edits=[edit]).logits, expected, err_msg=repr(edit))
        logprobs = torch.tensor(expected).log_softmax(-1).numpy()
        close(np.log(lm.predict(ids, edits=[edit]).probabilities), logprobs[-1], err_msg=repr(edit))
        close(lm.score(ids, edits=[edit]).logprobs[1:], logprobs[range(len(ids) - 1), ids[1:]], err_msg=repr(edit))


def test_steering_reaches_generated_tokens(pair):
    lm, peer = pair
    ids, vector = lm.encode(TARGET), 3 * np.random.default_rng(1).normal(size=32).astype(np.float32)
    edits = [Edit("residual", 1, positions=slice(-2, None), add=vector), Edit("keys", 2, head=0, positions=1, set=0)]
    hooks = [("residual", 1, adding(slice(len(ids) - 2, None), vector)), ("keys", 2, setting((1, 0), 0))]
    expected = list(ids)
    for _ in range(8):
        expected.append(int(peer.logits(expected, hooks)[-1].argmax()))
    plain = lm.generate(ids, 8, temperature=0, ignore_eos=True).ids
    assert lm.generate(ids, 8, temperature=0, ignore_eos=True, edits=edits).ids == expected[len(ids) :] != plain
    assert lm.generate(ids, 8, temperature=0, ignore_eos=True).ids == plain  # nothing edited was left in the cache


def test_every_sweep(pair):
    lm, peer = pair
    source, target, (answer, minus) = lm.encode(SOURCE), lm.encode(TARGET), lm.encode("ab")
    for site, shape in site_shapes(lm.config).items():
        sweep = lm.patch(SOURCE, TARGET, answer="a", minus="b", site=site)
        assert sweep.effects.shape == (3, shape[0] if len(shape) == 2 else len(target))
        cells = list(np.ndindex(sweep.effects.shape))
        close(sweep.effects.ravel(), list(patched(peer, source, target, answer, minus, site, cells)), err_msg=site)
        assert np.ptp(sweep.effects) > 0.01
    for number, ids in ((sweep.source, source), (sweep.target, target)):
        close(number, peer.logits(ids)[-1, [answer, minus]] @ [1, -1])


def parts_sum(parts):
    return parts.embeddings + parts.heads.sum() + parts.feed_forward.sum() + parts.biases + parts.edits


@pytest.mark.parametrize("position", [-1, 3])
def test_attribution_sums_to_the_true_logits(pair, position):
    lm, peer = pair
    ids, (answer, minus) = lm.encode(TARGET), lm.encode("ab")
    logits = peer.logits(ids)[position]
    close(parts_sum(lm.inspect(ids).attribution("a", position=position)), logits[answer], atol=0.001)
    edits, hooks = zip(*edits_everywhere(lm, len(ids), 1), strict=True)
    logits = peer.logits(ids, hooks)[position]
    parts = lm.inspect(ids, edits=edits).attribution("a", minus=minus, position=position)
    close([parts_sum(parts), parts.total], logits[answer] - logits[minus], atol=0.001)
    assert abs(parts.edits) > 0.01 and abs(parts.rounding) < 0.001


def test_a_heads_part_is_what_it_writes(pair):
    """Its write is what the attention output loses without it. The final norm's divisor stays that of the real run."""
    lm, peer = pair
    ids, [answer] = lm.encode(TARGET), lm.encode("a")
    whole = peer.read(ids, [("attention_output", 1), ("feed_forward_output", 2), ("residual", 3)])
    without = peer.read(ids, [("attention_output", 1)], [("heads", 1, setting((slice(None), 2), 0))])
    last = whole["residual", 3][-1]

    def divisor(x):
        return (x.var(correction=0) if lm.config.norm == "layer" else x.square().mean()).add(lm.config.norm_eps).sqrt()

    def scaled_logit(x):  # linear in x, once the constant is taken off
        logit, constant = (peer.logits(ids, [("residual", 3, setting(-1, value))])[-1, answer] for value in (x, 0 * x))
        return (logit - constant) * float(divisor(x) / divisor(last))

    parts = lm.inspect(ids).attribution("a")
    close(parts.heads[1, 2], scaled_logit((whole["attention_output", 1] - without["attention_output", 1])[-1]))
    close(parts.feed_forward[2], scaled_logit(whole["feed_forward_output", 2][-1]))


def test_gpt2_sites_edits_and_attribution(gpt2_pair):
    lm, peer = gpt2_pair
    seen, (mary, john) = lm.inspect(MARY), lm.encode(" Mary John")
    for (site, layer), expected in peer.read(seen.ids, every_place(lm)).items():
        # The first token's residual stream reaches 3,000, where float32's own steps are 0.0002.
        close(seen.activation(site, layer), expected, rtol=1e-6, err_msg=f"{site} {layer}")
    close(seen.attention, torch.cat(peer.run(seen.ids, output_attentions=True).attentions))
    logits = peer.logits(seen.ids)[-1]
    close(parts_sum(seen.attribution(" Mary", minus=" John")), logits[mary] - logits[john], atol=0.001)
    close(parts_sum(seen.attribution(" Mary")), logits[mary], atol=0.001)
    spread = [list(edits_everywhere(lm, len(seen.ids), layer))[2 * layer : 2 * layer + 2] for layer in range(8)]
    edits, hooks = zip(*(one for two in spread for one in two), strict=True)
    close(lm.inspect(MARY, edits=edits).logits, peer.logits(seen.ids, hooks))


@pytest.mark.parametrize(("site", "cells"), [("residual", [(8, 9), (8, 13), (10, 13)]), ("heads", [(8, 6), (10, 7)])])
def test_gpt2_sweeps(gpt2_pair, site, cells):
    lm, peer = gpt2_pair
    effects = lm.patch(MARY, JOHN, answer=" Mary", minus=" John", site=site, layers=[8, 10]).effects
    expected = patched(peer, lm.encode(MARY), lm.encode(JOHN), *lm.encode(" Mary John"), site, cells)
    close([effects[[8, 10].index(layer), column] for layer, column in cells], list(expected))


@torch.no_grad()
def test_gpt2s_lens(gpt2, gpt2_peer):
    seen, model = gpt2.inspect(MARY), gpt2_peer.model
    states = gpt2_peer.read(seen.ids, [("residual", layer) for layer in range(13)]).values()
    theirs = model.lm_head(model.transformer.ln_f(torch.stack([state[-1] for state in states]))).softmax(-1).topk(5)
    ours = seen.lens_of(seen.hidden_states[:, -1])
    close(ours.probabilities, theirs.values, atol=0.001)
    assert ours.ids[:, 0].tolist() == theirs.indices[:, 0].tolist()
