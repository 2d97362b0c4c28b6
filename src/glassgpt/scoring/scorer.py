"""Scoring texts of any length: cut them into windows, send those through the scheduler, and join what comes back."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, tee
from typing import NamedTuple

import numpy as np

from glassgpt.backend import TargetScores
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import Sampling
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.errors import check_int
from glassgpt.scoring.scores import BITS, Score
from glassgpt.scoring.words import WordBreaks
from glassgpt.tokenizer import Tokenizer

Pieces = Iterable[list[int]]  # one text's ids, which need not all exist at once

READ_ONLY = Sampling(max_tokens=0)
UNSCORED = TargetScores(np.array([np.nan]), np.array([0]), np.array([np.nan]), np.array([np.nan]))
NO_SCORES = TargetScores._make(column[:0] for column in UNSCORED)


class Window(NamedTuple):
    tokens: list[int]  # the model reads all but the last
    score_from: int
    last: bool  # of its text

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.score_from :]


class Continuation(NamedTuple):
    logprob: float
    greedy: bool  # whether each of its tokens was the likeliest


def cut_windows(pieces: Pieces, context: int, stride: int, score_from: int = 1) -> Iterator[Window]:
    """Windows start `stride` tokens apart and feed up to `context`. Each scores what the one before did not reach."""
    held: list[int] = []
    for piece in pieces:
        held += piece
        start = 0
        while len(held) - start > context + 1:
            yield Window(held[start : start + context + 1], score_from, False)
            start, score_from = start + stride, context + 1 - stride
        del held[:start]
    yield Window(held, score_from, True)


class Scorer:
    """Takes valid ids. Every method is lazy and keeps the order, so memory does not grow with the input."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self.scheduler, self.tokenizer = scheduler, tokenizer
        self.config = scheduler.backend.config

    @cached_property
    def breaks(self) -> WordBreaks:
        return WordBreaks(self.tokenizer, self.config.vocab_size)

    def check_stride(self, stride: int | None) -> int:
        context = self.config.context_length
        return max(1, context // 2) if stride is None else check_int("stride", stride, 1, context)

    def windows(self, text: Pieces, bos: bool = False, stride: int | None = None) -> Iterator[Window]:
        start = [self.tokenizer.start_id] if bos else []
        return cut_windows(chain([start], text), self.config.context_length, self.check_stride(stride))

    def read(self, windows: Iterable[Window]) -> Iterator[tuple[Window, TargetScores]]:
        """Score each window's targets. Neighbours share a step, and read a common prefix once."""
        ahead, behind = tee(windows)
        requests = (Request(one.tokens, READ_ONLY, self.tokenizer, score_from=one.score_from) for one in ahead)
        for request, window in zip(self.scheduler.run(requests), behind, strict=True):
            yield window, _join(request.scores)

    def score(
        self, texts: Iterable[Pieces], bos: bool = False, stride: int | None = None, in_parts: bool = False
    ) -> Iterator[Score]:
        """One score for each text or, `in_parts`, one for about each window, cut between words."""
        self.scheduler.mask = self.breaks.mask
        # A stand-in target follows each text, because its row holds the chance that the last word ends there.
        windows = (window for text in texts for window in self.windows(chain(text, [[0]]), bos, stride))
        ids: list[int] = []
        rows: list[TargetScores] = []
        start = 0
        for window, scores in self.read(windows):
            if not (ids or bos):
                ids, rows = window.tokens[:1], [UNSCORED]
            searched = max(0, len(ids) - 1)
            ids += window.targets
            rows.append(scores)
            if window.last:
                yield self._part(ids, _join(rows), len(ids) - 1, start, last=True)
                ids, rows, start = [], [], 0
            elif in_parts and (found := self.breaks.find(ids[searched:])):
                cut, joined = searched + found[-1], _join(rows)
                yield (part := self._part(ids, joined, cut, start, last=False))
                ids, rows = ids[cut:], [TargetScores._make(column[cut:] for column in joined)]
                start = int(part.offsets[-1, 1])

    def continuations(self, pairs: Iterable[tuple[list[int], list[int]]]) -> Iterator[Continuation]:
        """Rate what follows each context. An empty context is end-of-text, and a long one loses its front."""
        return self.rate(window for pair in pairs for window in self._pair_windows(*pair))

    def rate(self, windows: Iterable[Window]) -> Iterator[Continuation]:
        """One sum for each text's windows."""
        logprob, greedy = 0.0, True
        for window, scores in self.read(windows):
            logprob += float(scores.logprobs.sum())
            greedy &= bool((scores.ranks == 1).all())
            if window.last:
                yield Continuation(logprob, greedy)
                logprob, greedy = 0.0, True

    def _pair_windows(self, before: list[int], after: list[int]) -> Iterator[Window]:
        context = self.config.context_length
        before = before[-max(1, context + 1 - len(after)) :] or [self.tokenizer.start_id]
        return cut_windows([before, after], context, self.check_stride(None), len(before))

    def _part(self, ids: list[int], rows: TargetScores, count: int, start: int, last: bool) -> Score:
        values = rows.logprobs[:count], rows.ranks[:count], rows.entropies[:count] * BITS
        at_break = self.breaks.logprobs(ids[:count] if last else ids, rows)[: count + 1]
        return Score(ids[:count], *values, at_break, self.tokenizer, self.breaks, start, last)


def _join(rows: list[TargetScores]) -> TargetScores:
    return rows[0] if len(rows) == 1 else TargetScores._make(map(np.concatenate, zip(NO_SCORES, *rows, strict=True)))
