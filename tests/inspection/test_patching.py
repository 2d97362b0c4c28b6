import numpy as np
import pytest
from support import tiny_model

from glassgpt import Edit, GlassGPTError

SOURCE, TARGET = "The dog sat on a rug", "The cat sat on a mat"


def difference(lm, prompt, edits, bos=False):
    return lm.inspect(prompt, edits=edits, bos=bos).logits[-1, lm.encode("ab")] @ [1, -1]


@pytest.mark.parametrize("step_tokens", [7, 30, 512])
@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_a_sweep_is_one_edit_at_a_time_however_it_is_batched(device, step_tokens):
    lm = tiny_model(load={"device": device})
    lm.backend.step_tokens = step_tokens
    standing = [Edit("heads", 0, head=1, set=0), Edit("residual", 1, positions=[2, 9], add=np.arange(32) / 9)]
    theirs = lm.inspect(SOURCE, edits=standing, bos=True)
    sweep = lm.patch(SOURCE, TARGET, "a", "b", layers=[2, 1], edits=standing, bos=True)
    assert (sweep.layers, sweep.tokens) == ([2, 1], ["<|endoftext|>", *TARGET])
    for (row, position), effect in np.ndenumerate(sweep.effects):
        layer = sweep.layers[row]
        patch = Edit("residual", layer, positions=position, set=theirs.activation("residual", layer)[position])
        assert effect == pytest.approx(difference(lm, TARGET, [*standing, patch], bos=True), abs=1e-4)
    for (layer, head), effect in np.ndenumerate(lm.patch(SOURCE, TARGET, "a", "b", "values").effects):
        patch = Edit("values", layer, head=head, set=lm.inspect(SOURCE).activation("values", layer, head))
        assert effect == pytest.approx(difference(lm, TARGET, [patch]), abs=1e-4)


def test_a_run_starts_at_its_layer_and_its_position(monkeypatch):
    lm, work = tiny_model(), []
    forward = lm.backend.forward

    def counted(segments, first_layer=0):
        work.append(sum(len(segment.tokens) for segment in segments) * (2 - first_layer))
        return forward(segments, first_layer)

    monkeypatch.setattr(lm.backend, "forward", counted)
    lm.patch("a" * 17 + "bcd", "a" * 17 + "ecd", "a")
    # The target; the source's end; at layer 0 only the changed token differs; at layer 1, it and the two after it.
    assert work == [20 * 2, 3 * 2, 3 * 2, 3 + 2 + 1]


def test_equal_prompts_have_no_effects(tiny):
    sweep = tiny.patch("a cat", "a cat", "a")
    np.testing.assert_allclose([sweep.source, *sweep.effects.flat], tiny.logits("a cat")[-1, 0], atol=1e-5)


def test_many_pairs_give_their_mean(tiny):
    pairs = [("a dog", "a cat", "a", "b"), ("the rug is", "the mat is", "c", "d")]
    sweeps = [tiny.patch(*pair, site="heads") for pair in pairs]
    mean = tiny.patch(*zip(*pairs, strict=True), site="heads")
    np.testing.assert_allclose(mean.effects, (sweeps[0].effects + sweeps[1].effects) / 2)
    assert (mean.target, mean.answer) == (pytest.approx((sweeps[0].target + sweeps[1].target) / 2), None)
    ids = np.array([tiny.encode("a dog"), tiny.encode("a cat")])
    assert tiny.patch(ids, ids[::-1], 0).effects.shape == tiny.patch(ids[0], ids[1], 0).effects.shape == (2, 5)


def test_answers_and_layers_may_be_tensors_or_single_numbers_of_numpys(tiny):
    import torch

    sources, targets = ["a dog", "a rug"], ["a cat", "a mat"]
    found = tiny.patch(sources, targets, torch.tensor([3, 4]), np.array(5), layers=torch.tensor([1]))
    np.testing.assert_array_equal(found.effects, tiny.patch(sources, targets, [3, 4], 5, layers=[1]).effects)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "a dogs"}, "source has 6 tokens and the target 5"),
        ({"source": ["a dog", "a b"], "target": ["a cat", "a"]}, "source of pair 1 has 3"),
        ({"source": ["a dog", "ab"], "target": ["a cat", "ac"]}, "pairs of one length"),
        ({"source": ["a dog", "a rug"]}, "`source` has 2 entries and `target` 1"),
        ({"source": "a" * 70, "target": "b" * 66}, "longer than the context"),
        ({"source": [], "target": []}, "no prompts"),
        ({"answer": "ab"}, r"must be one token, and 'ab' is 2: \['a', 'b'\]"),
        ({"answer": ""}, "must be one token"),
        ({"answer": ["a", "b"]}, "`answer` has 2 entries"),
        ({"answer": None}, "answer"),
        ({"minus": 1000}, "minus"),
        ({"site": "attention"}, "site must be one of"),
        ({"layers": [3]}, "a layer must be"),
        ({"layers": []}, "`layers` is empty"),
    ],
)
def test_refusals(tiny, changes, message):
    with pytest.raises(GlassGPTError, match=message):
        tiny.patch(**{"source": "a dog", "target": "a cat", "answer": "a"} | changes)


def test_a_sweep_in_the_middle_of_a_stream(tiny):
    pieces = []
    for piece in tiny.stream(TARGET, 4, seed=1, ignore_eos=True):
        pieces.append(piece)
        tiny.patch(SOURCE, TARGET, "a", layers=[1])
    assert "".join(pieces) == tiny.generate(TARGET, 4, seed=1, ignore_eos=True).text


def test_the_plot_and_the_notebook_show_the_numbers(tiny):
    sweep = tiny.patch("a dog", "a cat", "a", "b")
    axes = sweep.plot().axes[0]
    np.testing.assert_array_equal(axes.images[0].get_array(), sweep.effects - sweep.target)
    assert [label.get_text() for label in axes.get_xticklabels()] == list("a·cat")
    assert all(f">{value:z.2f}<" in sweep._repr_html_() for value in sweep.effects.flat)
