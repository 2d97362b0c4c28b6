"""The CPU engine's rows of logits: the head runs when a result is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from glassgpt.backend import Floats, Logits, Mask, Shortlist, TargetScores, Wish, token_numbers
from glassgpt.cpu import head
from glassgpt.cpu.compiling import Kernel
from glassgpt.cpu.engine import Workspace
from glassgpt.cpu.head import ABOVE, CHUNK, MARKED, PEAK, SUM, WEIGHTED, ReadOut
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.shortlist import WISH, Shortlists
from glassgpt.cpu.target import padded

NO_IDS = np.empty(0, np.int64)


class OutputLayer:
    """Calls the head's kernels."""

    def __init__(self, workspace: Workspace, weights: ReadOut) -> None:
        self.workspace, self.weights, self.size = workspace, weights, weights.size
        self._numbers = token_numbers(padded(self.size))
        self._room = self._allocate(0)

    def logits(self, hidden: Floats) -> Floats:
        out = allocate((len(hidden), padded(self.size)))
        self._run(head.project, hidden, out, self._lists([], 0))
        return out[:, : self.size]

    def shortlists(self, hidden: Floats, wishes: Sequence[Wish]) -> list[Shortlist]:
        if len(hidden) > len(self._room[0]):
            self._room = self._allocate(len(hidden))
        logits, lists = self._room[0], self._lists(wishes, len(hidden))
        self._run(head.project, hidden, logits, lists)
        results = []
        for r, (count, wish) in enumerate(zip(lists.counts.tolist(), wishes, strict=True)):
            unlisted = lists.unlisted[r, : count + 1].astype(np.float64) if wish.weigh else None
            results.append(Shortlist(lists.ids[r, :count].astype(np.int64), logits[r, :count].copy(), unlisted))
        return results

    def score(self, hidden: Floats, targets: Sequence[int], mask: Mask | None) -> TargetScores:
        size, ids = self.size, np.array(targets, np.int64)
        if len(ids) != len(hidden) or not ((ids >= 0) & (ids < size)).all():
            raise IndexError("scoring needs one target in the vocabulary for each row")
        marks, chosen = allocate(padded(size)), np.empty(len(ids), np.float32)
        marks[:size] = np.nan if mask is None else mask
        parts = np.empty((-(-size // CHUNK), len(ids), 5), np.float32)
        self._run(head.score, hidden, ids, marks, chosen, parts)

        peak = parts[..., PEAK].max(axis=0)
        drop = (parts[..., PEAK] - peak).astype(np.float64)  # each chunk's sums are relative to its own peak
        share = np.exp(drop)

        def merged(values: np.ndarray) -> np.ndarray:
            return values.cumsum(axis=0)[-1]  # `sum` picks its order by the array's shape, and so by the batch

        total = merged(share * parts[..., SUM])
        entropies = np.log(total) - merged(share * (parts[..., WEIGHTED] + drop * parts[..., SUM])) / total
        with np.errstate(divide="ignore"):
            marked = np.log(merged(share * parts[..., MARKED]) / total)
        ranks = 1 + parts[..., ABOVE].sum(axis=0, dtype=np.int64)
        return TargetScores(chosen.astype(np.float64) - peak - np.log(total), ranks, entropies, marked)

    def _lists(self, wishes: Sequence[Wish], rows: int) -> Shortlists:
        spans = list(pairwise(accumulate((len(wish.named) for wish in wishes), initial=0)))
        named = np.concatenate([NO_IDS, *(wish.named for wish in wishes if len(wish.named))], dtype=np.int64)
        too_many = any(stop - start > self.size for start, stop in spans)
        if len(wishes) != rows or too_many or (len(named) and not 0 <= named.min() <= named.max() < self.size):
            raise IndexError("a shortlist needs one wish for each row, naming distinct tokens of the vocabulary")
        table = [
            (wish.temperature and 1 / wish.temperature, wish.weigh, wish.key, *span)
            for wish, span in zip(wishes, spans, strict=True)
        ]
        return Shortlists(np.array(table, WISH), named, self._numbers, np.empty(rows, np.int64), *self._room[1:])

    def _allocate(self, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (
            allocate((rows, padded(self.size))),
            allocate((rows, self.size), np.int32),
            allocate((rows, self.size + 1)),
        )

    def _run(self, kernel: Kernel, hidden: Floats, *rest: object) -> None:
        if len(hidden):
            a = self.workspace.activations(len(hidden))
            size = self.weights.matrix.blocks.size
            self.workspace.team.run(kernel, size, len(hidden), self.weights, hidden, a.normed1, a.quantised, *rest)


@dataclass(frozen=True)
class CpuLogits(Logits):
    layer: OutputLayer
    hidden: Floats  # [rows, at least the padded width], before the final norm

    def select(self, rows: Sequence[int]) -> Logits:
        return CpuLogits(self.layer, self.hidden.take(rows, axis=0))

    def array(self) -> Floats:
        return self.layer.logits(self.hidden)

    def shortlists(self, wishes: Sequence[Wish]) -> list[Shortlist]:
        return self.layer.shortlists(self.hidden, wishes)

    def score(self, targets: Sequence[int], mask: Mask | None = None) -> TargetScores:
        return self.layer.score(self.hidden, targets, mask)
