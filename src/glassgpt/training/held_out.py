"""Choosing the held-out data, and keeping it out of the training data.

A run holds out the same data for life, whatever becomes of its files. So any two of its losses can be compared, and
none is measured on text that an earlier launch trained on.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassgpt.backend import Ids
from glassgpt.training.tokens import Tokens

MOST_HELD_OUT_TOKENS = 2**20
MOST_HELD_OUT_EXAMPLES = 5000
STRETCH = 64  # tokens. Any passage twice this long that is also held out is found, wherever it lies
CHUNK = 2**16  # stretches that are hashed at a time


@dataclass(frozen=True)
class Split:
    held_out: Tokens
    learned: Ids  # what is trained on: [N, 2] spans of a text's ids, or the numbers of examples
    copies: int = 0  # tokens or examples that were left out, as they are also held out
    repeats: bool = False  # whether the data repeats itself so much that none could be held out in earnest


class Spliced:
    """Spans of an array, read as if they had been joined."""

    def __init__(self, ids: np.ndarray, spans: Ids) -> None:
        self.ids, self.ends = ids, (spans[:, 1] - spans[:, 0]).cumsum()
        self.shifts = spans[:, 1] - self.ends

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def __getitem__(self, places: Ids) -> np.ndarray:
        return self.ids[places + self.shifts[np.searchsorted(self.ends, places, "right")]]


def split(tokens: Tokens, given: Tokens | None = None, earlier: Tokens | None = None) -> Split:
    """Hold out the data that was `given` for it, or what the run held out `earlier`, or else a tenth of `tokens`."""
    held_out = given or earlier
    if given is None:
        tenth, rest = hold_out_tenth(tokens)
        if earlier is None or earlier.same_as(tenth):
            kept = _without_copies(tokens, rest, tenth)
            if _amount(kept) < _amount(rest) / 2:
                return Split(tenth, rest, repeats=True)
            return Split(tenth, kept, _amount(rest) - _amount(kept))
    assert held_out is not None
    everything = np.array([[0, len(tokens.ids)]]) if tokens.kind == "text" else np.arange(len(tokens.rows))
    kept = _without_copies(tokens, everything, held_out)
    return Split(held_out, kept, _amount(everything) - _amount(kept))


def hold_out_tenth(tokens: Tokens) -> tuple[Tokens, Ids]:
    if tokens.kind == "text":
        cut = _cut(len(tokens.ids), MOST_HELD_OUT_TOKENS)
        return tokens.tail(cut), np.array([[0, cut]])
    count = len(tokens.rows)
    held = np.arange(count) >= _cut(count, MOST_HELD_OUT_EXAMPLES)
    if tokens.kind == "labels":  # each label keeps its share, and at least one text to learn from
        labels, share, held = tokens.rows[:, 2], held.mean(), np.zeros(count, bool)
        order = np.lexsort((np.arange(count), labels))
        for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            wanted = min(len(own) - 1, max(1, round(share * len(own))))
            held[own[(np.arange(wanted) + 1) * len(own) // max(1, wanted) - 1]] = True
    return tokens.part(np.flatnonzero(held)), np.flatnonzero(~held)


def _without_copies(tokens: Tokens, learned: Ids, held_out: Tokens) -> Ids:
    """`learned`, less the examples, documents and long passages that are also in `held_out`."""
    known = {held_out.ids[start:end].tobytes() for start, end, _ in held_out.rows.tolist()}
    copied = np.isin(tokens.rows[:, 1] - tokens.rows[:, 0], held_out.rows[:, 1] - held_out.rows[:, 0])
    for number in np.flatnonzero(copied):
        copied[number] = tokens.ids[slice(*tokens.rows[number, :2])].tobytes() in known
    if tokens.kind != "text":
        return learned[~copied[learned]]
    end = learned[0, 1]
    documents = tokens.rows[copied, :2] - [1, 0]  # with the end-of-text before each
    gaps = np.concatenate([[[0, 0], [end, end]], documents, _shared_passages(tokens.ids[:end], held_out.ids)])
    gaps = gaps[np.argsort(gaps[:, 0], kind="stable")].clip(0, end)
    spans = np.stack([np.maximum.accumulate(gaps[:-1, 1]), gaps[1:, 0]], axis=1)
    return spans[spans[:, 0] < spans[:, 1]]


def _shared_passages(ids: np.ndarray, held_out: np.ndarray) -> Ids:
    """Cut `ids` into stretches, and give the spans around those that occur anywhere in `held_out`."""
    size = min(STRETCH, max(8, len(held_out) // 2))
    if len(held_out) < size:
        return np.zeros((0, 2), np.int64)
    weights = np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64)

    def hashes(stretches: np.ndarray) -> np.ndarray:
        return np.concatenate([part @ weights for part in np.split(stretches, range(CHUNK, len(stretches), CHUNK))])

    found = np.isin(
        hashes(ids[: len(ids) // size * size].reshape(-1, size)), hashes(sliding_window_view(held_out, size))
    )
    starts = np.flatnonzero(found) * size
    return np.stack([starts - size + 1, starts + 2 * size - 1], axis=1)  # the passage may reach into its neighbours


def _amount(learned: Ids) -> int:
    return int(np.diff(learned).sum()) if learned.ndim == 2 else len(learned)


def _cut(count: int, most_held_out: int) -> int:
    return max(count * 9 // 10, count - most_held_out)
