"""Which numbers an edit changes. What that does to a model is tested in inspection/."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassgpt.config import ModelConfig
from glassgpt.edits import Edit, Edits
from glassgpt.errors import GlassGPTError

CONFIG = ModelConfig(vocab_size=9, context_length=16, emb_dim=8, n_heads=4, n_layers=2, n_kv_heads=2)


def edited(edit, length, new_tokens=0, dropped=0, shape=(8,), tokens=None, chunk=3, **window):
    """Ones for each token that is read, after the edit has met them a chunk at a time."""
    [hook] = Edits.check([edit], CONFIG, length, new_tokens, dropped).hooks(**window)
    activations = np.ones((tokens or length + max(0, new_tokens - 1), *shape), np.float32)
    for start in range(0, len(activations), chunk):
        hook.function(start, activations[start : start + chunk])
    return activations


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (None, range(8)),
        (-1, [4]),
        (np.int64(6), [6]),
        ([7, 0, -2], [0, 3, 7]),
        (np.array([1, 2]), [1, 2]),
        (range(2), [0, 1]),
        (slice(-1, None), [4, 5, 6, 7]),
        (slice(None, -1), [0, 1, 2, 3]),
        (slice(1, None, 3), [1, 4, 7]),
    ],
)
def test_positions_run_through_the_prompt_and_then_the_new_tokens(positions, expected):
    result = edited(Edit("residual", 0, positions=positions, add=2), length=5, new_tokens=4)
    assert result[:, 0].tolist() == [3 if i in expected else 1 for i in range(8)]


@given(st.lists(st.integers(0, 11), min_size=1, unique=True), st.integers(1, 12))
def test_rows_go_to_their_positions_in_the_order_given(positions, chunk):
    rows = np.arange(len(positions) * 2).reshape(-1, 2)
    expected = np.ones((12, 4, 2))
    expected[positions, 3] = rows
    result = edited(Edit("heads", 1, head=3, positions=positions, set=rows), 12, shape=(4, 2), chunk=chunk)
    np.testing.assert_array_equal(result, expected)


def test_an_edit_stays_with_its_token_when_the_window_slides():
    edit = Edit("residual", 0, positions=[0, 2, 13], set=0)
    assert edited(edit, 20, tokens=6, offset=10)[:, 0].tolist() == [1, 1, 1, 0, 1, 1]
    assert edited(edit, 20, tokens=6, offset=10, kept=1)[:, 0].tolist() == [0, 1, 1, 0, 1, 1]


def test_a_cut_prompt_is_counted_from_its_end():
    assert edited(Edit("residual", 0, positions=-2, set=0), 3, dropped=5, offset=5)[:, 0].tolist() == [1, 0, 1]
    for positions in (0, slice(1, None), [-1, 1]):
        with pytest.raises(GlassGPTError, match="ambiguous"):
            edited(Edit("residual", 0, positions=positions, set=0), 3, dropped=5)


def test_an_edit_keeps_its_own_copy():
    vector = np.ones(8, np.float32)
    edit = Edit("residual", 2, add=vector)
    vector[:] = 7
    assert edited(edit, 1).tolist() == [[2] * 8]


def test_an_edit_takes_tensors():
    import torch

    assert edited(Edit("residual", 0, positions=torch.tensor([1, 2]), add=2), 4)[:, 0].tolist() == [1, 3, 3, 1]
    assert edited(Edit("residual", 2, add=torch.ones(8, requires_grad=True).bfloat16()), 1).tolist() == [[2] * 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"set": None}, "either set or add"),
        ({"add": 1}, "either set or add"),
        ({"site": "attention"}, "site must be one of"),
        ({"site": ["heads"]}, "site must be one of"),
        ({"layer": 3}, "layer must be"),
        ({"layer": -1}, "layer must be"),
        ({"site": "neurons", "layer": 2}, "layer must be"),
        ({"head": 0}, "has no heads"),
        ({"site": "keys", "head": 2}, "of the 2 that keys has"),
        ({"positions": 5}, "from -5 to 4"),
        ({"positions": -6}, "from -5 to 4"),
        ({"positions": slice(0, 6)}, "from -5 to 5"),
        ({"positions": slice(None, None, -1)}, "step"),
        ({"positions": [4, -1]}, "twice"),
        ({"positions": []}, "none of"),
        ({"positions": slice(3, 2)}, "none of"),
        ({"positions": [True, False]}, "a position must be"),
        ({"positions": 1.0}, "positions must be"),
        ({"positions": "all"}, "positions must be"),
        ({"set": np.zeros(7)}, r"\[8\] or.*\[5, 8\]; not \[7\]"),
        ({"set": np.zeros((4, 8))}, r"not \[4, 8\]"),
        ({"site": "heads", "set": np.zeros(8)}, r"\[4, 2\]"),
        ({"set": np.nan}, "no NaN"),
        ({"set": [1e30] * 8}, "no NaN"),
        ({"set": "0"}, "array of numbers"),
        ({"set": 1j}, "array of numbers"),
        ({"set": [[0], [0, 0]]}, "differ in length"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(GlassGPTError, match=message):
        Edits.check([Edit(**{"site": "residual", "layer": 0, "set": 0} | arguments)], CONFIG, 5)


def test_only_edits_are_edits():
    assert not Edits.check(None, CONFIG, 5) and not Edits.check([], CONFIG, 5)
    assert len(Edits.check(Edit("heads", 0, set=0), CONFIG, 5).hooks()) == 1
    for edits in ([(0, 1)], "heads", 3):
        with pytest.raises(GlassGPTError, match="must be a list of"):
            Edits.check(edits, CONFIG, 5)
    with pytest.raises(GlassGPTError, match="10,000 edits"):
        Edits.check([Edit("heads", 0, set=0)] * 10_001, CONFIG, 5)
