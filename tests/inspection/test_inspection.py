import copy
import io
import subprocess
import sys

import numpy as np
import pytest
from support import random_module, tiny_model

from glassgpt import Edit, GlassGPTError
from glassgpt.inspection import plots
from glassgpt.inspection.labels import labels

PROMPT = "The cat sat on the mat."
ODD = {"n_layers": 3, "head_dim": 5, "hidden_dim": 21, "head_bias": True, "scale_by_layer": True}


@pytest.fixture(scope="module")
def module():
    return random_module(**ODD).requires_grad_(False)


@pytest.fixture(scope="module", params=["cpu", "torch-cpu"])
def lm(request):
    return tiny_model(load={"device": request.param}, **ODD)


def test_inspecting_changes_no_logits(lm):
    before = lm.logits(PROMPT)
    text = lm.generate(PROMPT, 8, temperature=0).text
    tolerance = 0 if lm.backend.batch_invariant else 1e-5
    np.testing.assert_allclose(lm.inspect(PROMPT).logits, before, atol=tolerance, rtol=0)
    assert lm.inspect(PROMPT, off=[(0, 0)]).attention.any()
    assert lm.generate(PROMPT, 8, temperature=0).text == text  # nothing altered was left in the cache


def test_inspecting_in_the_middle_of_a_stream(lm):
    pieces = []
    for piece in lm.stream(PROMPT, 6, seed=1, ignore_eos=True):
        pieces.append(piece)
        assert lm.inspect(PROMPT, off=[(1, 1)]).logits.any()  # nothing runs until an array is read
    assert "".join(pieces) == lm.generate(PROMPT, 6, seed=1, ignore_eos=True).text


def test_embeddings_states_and_lens_equal_the_pytorch_models(lm, module, monkeypatch):
    import torch

    monkeypatch.setattr("glassgpt.inspection.inspection.LENS_LOGITS", 7 * lm.config.vocab_size)
    seen = lm.inspect(PROMPT)
    assert seen.tokens == list(PROMPT)
    np.testing.assert_array_equal(seen.token_embeddings, module.tok_emb(torch.tensor(seen.ids)))
    states = [torch.tensor(seen.token_embeddings + seen.position_embeddings)]
    for block in module.trf_blocks:
        states.append(block(states[-1]))
    np.testing.assert_allclose(seen.hidden_states, torch.stack(states), atol=1e-4)
    best = module.out_head(module.final_norm(torch.stack(states))).softmax(-1).topk(5)
    np.testing.assert_array_equal(seen.lens.ids, best.indices)
    np.testing.assert_allclose(seen.lens.probabilities, best.values, atol=1e-5)


def test_attention_is_causal_and_one_head_can_be_had_alone(lm):
    seen = lm.inspect(PROMPT)
    assert seen.attention.shape == (3, 2, len(PROMPT), len(PROMPT))
    np.testing.assert_allclose(seen.attention.sum(-1), 1, atol=1e-5)
    assert not np.triu(seen.attention, 1).any()
    np.testing.assert_array_equal(seen.attention_of([(2, 1), (0, 0), (2, 1)]), seen.attention[[2, 0, 2], [1, 0, 1]])


def test_a_head_switched_off_equals_its_columns_zeroed(lm, module):
    import torch

    cut = copy.deepcopy(module)
    cut.trf_blocks[1].attn.out_proj.weight[:, 5:] = 0
    seen = lm.inspect(PROMPT, off=[(1, 1)])
    np.testing.assert_allclose(seen.logits, cut(torch.tensor([seen.ids]))[0], atol=1e-4)
    assert np.abs(seen.logits - lm.logits(PROMPT)).max() > 0.01
    assert np.abs(seen.attention[2] - lm.inspect(PROMPT).attention[2]).max() > 0.001


@pytest.mark.parametrize("kept", [0, 1 << 24])
def test_activations_are_the_same_however_they_are_asked_for(lm, monkeypatch, kept):
    edits, prompts = [Edit("neurons", 0, positions=-1, set=1)], [PROMPT, "a", PROMPT[:9]]
    whole = [lm.inspect(prompt, edits=edits, bos=True).activation("values") for prompt in prompts]
    assert whole[1].shape == (3, 2, 2, 5)
    monkeypatch.setattr("glassgpt.inspection.inspection.KEPT_ACTIVATIONS", kept)
    monkeypatch.setattr(lm.backend, "step_tokens", 5)
    batch = lm.activations(iter(prompts), "values", 2, head=1, edits=iter(edits), bos=True)
    for prompt, expected, found in zip(prompts, whole, batch, strict=True):
        np.testing.assert_allclose(found, expected[2, :, 1], atol=1e-5)
        seen = lm.inspect(prompt, edits=edits, bos=True)
        np.testing.assert_allclose(seen.activation("values", head=0), expected[:, :, 0], atol=1e-5)
        np.testing.assert_allclose(seen.activation("values", position=-2), expected[:, -2], atol=1e-5)
    last = lm.activations(prompts, "values", 1, position=-1, edits=edits, bos=True)
    np.testing.assert_allclose(last, [expected[1, -1] for expected in whole], atol=1e-5)


def test_attention_read_in_chunks(lm, monkeypatch):
    whole = lm.inspect(PROMPT).attention
    monkeypatch.setattr(lm.backend, "step_tokens", 5)
    np.testing.assert_allclose(lm.inspect(PROMPT).attention, whole, atol=1e-5)


def test_an_array_larger_than_the_memory_is_refused_before_it_is_filled(tiny, monkeypatch):
    monkeypatch.setattr("glassgpt.inspection.tracer.memory_limit", lambda: 60_000)
    seen = tiny.inspect("a" * 64)
    with pytest.raises(GlassGPTError, match="fewer layers or heads"):
        seen.attention.any()
    assert seen.attention_of([(0, 0), (1, 1)]).nbytes == 2 * 64 * 64 * 4


def test_results_are_read_only(tiny):
    seen = tiny.inspect("a cat")
    arrays = [seen.hidden_states, seen.attention, seen.logits, seen.token_embeddings, seen.position_embeddings]
    arrays += [seen.lens.ids, seen.activation("heads", 0, 1), seen.attribution("a").heads]
    arrays += [*tiny.activations(["a"], "neurons", 0), tiny.patch("a", "b", "c").effects]
    assert not any(array.flags.writeable for array in arrays)


def test_inspecting_erases_no_prefix_and_reads_a_short_prompt_once():
    lm = tiny_model()
    lm.predict(PROMPT)
    before = lm.scheduler.tokens_read
    seen = lm.inspect("Another text")
    assert seen.activation("neurons", 0).any() and seen.activation("keys", 1).any() and seen.hidden_states.any()
    lm.patch("A dog", "A cat", "a")
    lm.predict(PROMPT)
    assert lm.scheduler.tokens_read - before == len("Another text") + 1


def test_an_edit_stays_on_its_token_in_a_cut_prompt(tiny):
    edit, prompt = Edit("residual", 1, positions=-3, add=np.arange(32)), PROMPT * 4
    expected = tiny.inspect(prompt[-64:], edits=[edit]).logits[-1]
    np.testing.assert_array_equal(tiny.inspect(prompt, edits=[edit]).logits[-1], expected)
    assert (
        tiny.predict(prompt, edits=[edit]).top
        == tiny.predict(prompt[-64:], edits=[edit]).top
        != tiny.predict(prompt).top
    )
    with pytest.warns(UserWarning, match=r"lost their first tokens: those at \[1\]"):
        tiny.activations(["a", prompt], "residual", 0)


def test_steering_goes_on_when_the_window_slides():
    lm, vector = tiny_model(context_length=8), np.arange(32, dtype=np.float32) % 5
    every = lm.generate("a cat", 12, temperature=0, ignore_eos=True, edits=[Edit("residual", 2, set=vector)]).ids
    assert every == [lm.inspect("a").read_out(vector).argmax()] * 12
    late = lm.generate(
        "a cat", 12, temperature=0, ignore_eos=True, edits=[Edit("residual", 2, positions=13, set=vector)]
    )
    plain = lm.generate("a cat", 12, temperature=0, ignore_eos=True).ids
    assert late.ids[:10] == [*plain[:9], every[0]] != plain[:10]


def test_attribution_with_biases_everywhere_and_its_displays(lm):
    seen = lm.inspect(PROMPT, off=[(2, 1)])
    parts = seen.attribution("a", "b")
    assert sum(parts.parts.values()) == pytest.approx(seen.logits[-1, 0] - seen.logits[-1, 1], abs=1e-4)
    assert parts.heads[2, 1] == 0 and parts.parts["head 1.0"] == parts.heads[1, 0]
    np.testing.assert_array_equal(parts.plot().axes[0].images[0].get_array()[:, :2], parts.heads)
    assert f">{parts.feed_forward[1]:z.2f}<" in parts._repr_html_() and "layer 2" in seen._repr_html_()


def test_a_classifiers_logits_are_its_labels():
    seen = tiny_model(labels=["ham", "spam"]).inspect("a cat")
    assert seen.attribution("spam", "ham").total == pytest.approx(seen.logits[-1] @ [-1, 1])
    assert abs(seen.attribution("spam").rounding) < 1e-4
    assert {label.get_text() for label in seen.plot_next().axes[0].get_yticklabels()} == {"ham", "spam"}


@pytest.mark.parametrize(
    "place", [("logits", 0), ("heads", 2), ("heads", -1), ("neurons", 0, 0), ("keys", 0, 2), ("keys", 0, 0, 1)]
)
def test_bad_places(tiny, place):
    with pytest.raises(GlassGPTError, match=r"site|layer|head|position"):
        tiny.inspect("a").activation(*place)


def test_empty_and_long_prompts(tiny):
    assert tiny.inspect("").tokens == ["<|endoftext|>"]
    seen = tiny.inspect("ab" * 40)
    assert (seen.dropped, seen.hidden_states.shape) == (16, (3, 64, 32))


@pytest.mark.parametrize("off", [[(2, 0)], [(0, 2)], [(-1, 0)], [(0, 1.5)], (0, 1), [(0, 0, 0)], 3, "ab"])
def test_bad_heads(tiny, off):
    with pytest.raises(GlassGPTError, match=r"layer|head"):
        tiny.inspect("a", off=off)


@pytest.mark.parametrize("hidden", [np.zeros(31), np.zeros((0, 32)), 1.0, np.full(32, np.nan)])
def test_bad_hidden_states(tiny, hidden):
    with pytest.raises(GlassGPTError, match="hidden states"):
        tiny.inspect("a").lens_of(hidden)


def test_plots_show_the_numbers(tiny):
    seen, top = tiny.inspect("a cat"), tiny.predict("a cat", 3).top
    one = seen.plot_attention(1, 0).axes[0]
    np.testing.assert_array_equal(one.images[0].get_array().filled(0), seen.attention[1, 0])
    assert [label.get_text() for label in one.get_yticklabels()] == list("a·cat")
    assert [axes.get_title() for axes in seen.plot_attention(1).axes[:2]] == ["layer 1, head 0", "layer 1, head 1"]
    lens = seen.plot_lens(2).axes[0]
    np.testing.assert_allclose(lens.images[0].get_array(), seen.lens.probabilities[:, -2:, 0], atol=1e-6)
    assert lens.texts[-1].get_text() == labels([top[0].text])[0]
    bars = seen.plot_next(3)
    assert [bar.get_width() for bar in bars.axes[0].patches] == pytest.approx([t.probability for t in top], abs=1e-6)
    assert bars._repr_png_().startswith(b"\x89PNG")


def test_tokens_in_plots_are_not_formulas():
    tokens, weights = ["$^$", "\n\0"], np.eye(2, dtype=np.float32)
    figures = plots.attention(tokens, [(0, 0)], weights[None]), plots.lens(tokens, [tokens] * 2, weights)
    for figure in (*figures, plots.bars(tokens, weights[0])):
        figure.savefig(io.BytesIO(), dpi=20)  # an invalid formula raises here
    plots.signed_map(weights, [0, 1], tokens, "position", "$^$").savefig(io.BytesIO(), dpi=20)
    assert labels([*tokens, "\ufe0f", "e\u0301"]) == ["$^$", "\\n\\x00", "\\ufe0f", "e\u0301"]


def test_inspection_needs_neither_torch_nor_matplotlib(tiny_folder):
    code = """
import sys, glassgpt
sys.modules["torch"] = sys.modules["matplotlib"] = None
seen = glassgpt.load(sys.argv[1], device="cpu").inspect("cat")
print(seen.attention.shape, seen.lens.ids.shape, seen.token_embeddings.shape)
seen.plot_next()
"""
    result = subprocess.run([sys.executable, "-c", code, tiny_folder], capture_output=True, text=True)
    assert result.stdout == "(2, 2, 3, 3) (3, 3, 5) (3, 32)\n"
    assert "pip install '.[plot]'" in result.stderr


def test_int8_states_what_its_parts_fall_short_by():
    lm = tiny_model(load={"precision": "int8"})
    parts, row = lm.inspect(PROMPT).attribution("a", "b"), lm.logits(PROMPT)[-1]
    assert parts.total == pytest.approx(row[0] - row[1], abs=1e-5) and 0 < abs(parts.rounding) < 0.1
    assert lm.patch("a dog", "a cat", "a", layers=[2]).effects[0, -1] == pytest.approx(lm.logits("a dog")[-1, 0])


def test_hidden_states_may_be_any_tensor(tiny):
    import torch

    seen, hidden = tiny.inspect("a"), np.arange(64, dtype=np.float32).reshape(2, 32)
    for tensor in torch.tensor(hidden, requires_grad=True), torch.tensor(hidden, dtype=torch.bfloat16):
        np.testing.assert_array_equal(seen.read_out(tensor), seen.read_out(hidden))
        np.testing.assert_array_equal(seen.lens_of(tensor).ids, seen.lens_of(hidden).ids)
    with pytest.raises(GlassGPTError, match="array of numbers"):
        seen.read_out("a cat")
