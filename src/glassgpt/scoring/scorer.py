"""Scoring texts of any length: cut them into windows, send those through the scheduler, and join what comes back."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise, tee
from typing import Any

import numpy as np

from glassgpt.backend import Logits, Mask, TargetScores
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import READ_ONLY
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.edits import Edit, Edits
from glassgpt.errors import GlassGPTError, check_choice, warn_if_cut
from glassgpt.offsets import Located
from glassgpt.scoring.scores import BITS, Rating, Score
from glassgpt.scoring.windows import Window, Windowing
from glassgpt.scoring.words import WordBreaks, between_words
from glassgpt.text.chunks import PIECE, encode_pieces, locate_pieces
from glassgpt.text.inputs import Text
from glassgpt.tokenizer import TextOrIds, Tokenizer, check_ids

PART = 1 << 12  # characters in a part of a text: about a second's work
UNSCORED = TargetScores(np.array([np.nan]), np.array([0]), np.array([np.nan]), np.array([np.nan]))
NO_SCORES = TargetScores._make(column[:0] for column in UNSCORED)


@dataclass(frozen=True, eq=False)
class TargetReader:
    """Takes the rows of logits of all the windows in a step, so that the head's weights are read once for all."""

    mask: Mask | None = None

    def __call__(self, logits: Logits, targets: list[list[int]]) -> list[TargetScores]:
        scores = logits.score(list(chain.from_iterable(targets)), self.mask)
        return [_rows(scores, *edges) for edges in pairwise(np.cumsum([0, *map(len, targets)]))]


@dataclass
class Passage:
    """A sequence on its way through the model. Its pieces wait here until their rows of scores have come back."""

    lead: list[int]  # what is read and not scored: a beginning token, a prompt
    edits: Edits
    dropped: int  # tokens that were cut from the lead
    prompted: bool = False
    pieces: deque[Located] = field(default_factory=deque)


class Scorer:
    """Every method is lazy and keeps the order, so memory does not grow with the input."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self.scheduler, self.tokenizer = scheduler, tokenizer
        self.config, self.context = scheduler.backend.config, scheduler.backend.context
        self._rating_reader = TargetReader()

    @cached_property
    def breaks(self) -> WordBreaks:
        return WordBreaks(self.tokenizer, self.config.vocab_size)

    @cached_property
    def _scoring_reader(self) -> TargetReader:
        return TargetReader(self.breaks.mask)

    def score(
        self,
        texts: Iterable[TextOrIds | Text],
        bos: bool = False,
        stride: int | None = None,
        window: int | None = None,
        prompt: TextOrIds | None = None,
        edits: Sequence[Edit] = (),
        parts: str | None = None,
    ) -> Iterator[Score]:
        """One score for each text or, with `parts`, several, cut between "tokens" or between "words"."""
        if parts is not None:
            check_choice("parts", parts, ("tokens", "words"))
        if not (prompt is None or isinstance(prompt, str)):
            prompt = self._ids(prompt)
        windowing = Windowing.choose(self.context, window, stride)
        jobs = (job for text in texts for job in self._text_jobs(text, bos, prompt, edits, parts, windowing))
        return self._scores(self._read(jobs, self._scoring_reader), windowing)

    def rate(self, pairs: Iterable[tuple[TextOrIds, TextOrIds]], edits: Sequence[Edit] = ()) -> Iterator[Rating]:
        """Rate what follows each context. An empty context is the start token, and a long one loses its front."""
        jobs = (job for context, after in pairs for job in self._pair_jobs(context, after, edits))
        logprob, greedy, ids = 0.0, True, list[int]()
        for passage, window, scores in self._read(jobs, self._rating_reader):
            logprob += float(scores.logprobs.sum())
            greedy &= bool((scores.ranks == 1).all())
            ids += window.targets
            if window.last:
                yield Rating(logprob, greedy, ids, passage.dropped)
                logprob, greedy, ids = 0.0, True, []

    def _text_jobs(
        self,
        text: TextOrIds | Text,
        bos: bool,
        prompt: TextOrIds | None,
        edits: Sequence[Edit],
        parts: str | None,
        windowing: Windowing,
    ) -> Iterator[tuple[Passage, Window]]:
        before, pieces = self._locate(text, prompt, PIECE if parts is None else PART)
        if parts is None or edits:  # an edit's positions may count from the end
            pieces = iter([Located.join(list(pieces))])
        first = next(pieces)
        opening = [*before, *first.ids[: len(self.tokenizer.bos_ids)]]
        typed = isinstance(text, str | Text) if prompt is None else isinstance(prompt, str)
        lead = self._start(opening, typed, wanted=bos or (prompt is not None and not before)) + before
        kept = min(self.tokenizer.kept([*lead, *opening]), windowing.window - 1)
        dropped = windowing.unread(len(lead), kept)
        del lead[kept : kept + dropped]
        warn_if_cut(dropped)
        if prompt is None:
            checked = Edits.check(edits, self.config, len(lead) + len(first.ids), dropped=dropped)
        else:  # the text stands where generated tokens would, and its last token is read too
            checked = Edits.check(edits, self.config, len(lead), len(first.ids) + 1, dropped)
        passage = Passage(self._ids(lead), checked, dropped, prompted=bool(before))

        def sequence() -> Iterator[list[int]]:
            yield passage.lead
            for piece in between_words(chain([first], pieces)) if parts == "words" else chain([first], pieces):
                passage.pieces.append(piece)
                yield self._ids(piece.ids)
            yield [self.breaks.stand_in]  # its row holds the chance that the last word ends there

        return ((passage, window) for window in windowing.cut(sequence(), max(1, len(lead)), kept))

    def _pair_jobs(
        self, context: TextOrIds, after: TextOrIds, edits: Sequence[Edit]
    ) -> Iterator[tuple[Passage, Window]]:
        if isinstance(context, str) and isinstance(after, str):
            before, located = self.tokenizer.split_pair(context, after)
            ids = located.ids
        else:
            before = self._ids(context)
            ids = self.tokenizer.encode(after, follows=bool(before)) if isinstance(after, str) else self._ids(after)
        if not (ids := self._ids(ids)):
            raise GlassGPTError("a choice is empty, and so has no probability")
        before = self._ids(self._start(before, isinstance(context, str), wanted=not before) + before)
        # As in lm-evaluation-harness, the context keeps as much as leaves room for the continuation.
        kept = min(self.tokenizer.kept(before), self.context - 1)
        lead = self.tokenizer.fit(before, max(1 + kept, self.context + 1 - len(ids)))
        dropped = len(before) - len(lead)
        passage = Passage(lead, Edits.check(edits, self.config, len(lead), len(ids), dropped), dropped)
        windows = Windowing.choose(self.context, self.context).cut([lead, ids], len(lead), kept)
        return ((passage, window) for window in windows)

    def _locate(
        self, text: TextOrIds | Text, prompt: TextOrIds | None, size: int
    ) -> tuple[list[int], Iterator[Located]]:
        """The prompt's ids, and the text's tokens in one piece or more."""
        if not isinstance(text, str | Text):
            before = [] if prompt is None else self._ids(prompt)
            return before, iter([self.tokenizer.locate_ids(self._ids(text), follows=bool(before))])
        pieces = locate_pieces(text.chunks if isinstance(text, Text) else [text], self.tokenizer, size, bool(prompt))
        first = next(pieces, None) or self.tokenizer.locate("")
        if isinstance(prompt, str):
            prompt, first = self.tokenizer.split_pair(prompt, first.text)
        return list(prompt or ()), chain([first], pieces)

    def _start(self, opening: list[int], typed: bool, wanted: bool) -> list[int]:
        """What goes first. Typed text always gets a model's beginning token, but never twice; ids get it if wanted."""
        if self.tokenizer.bos_ids:
            return list(self.tokenizer.bos_ids) if (typed or wanted) and not self.tokenizer.kept(opening) else []
        return [self.tokenizer.start_id] if wanted else []

    def _read(
        self, jobs: Iterable[tuple[Passage, Window]], reader: TargetReader
    ) -> Iterator[tuple[Passage, Window, TargetScores]]:
        """Score each window's targets. Neighbours share a step, and read a common prefix once."""

        def request(passage: Passage, window: Window) -> Request:
            dropped = passage.dropped + window.skipped
            options: dict[str, Any] = {"reader": reader, "edits": passage.edits, "dropped": dropped}
            return Request(window.tokens, READ_ONLY, self.tokenizer, score_from=window.score_from, **options)

        ahead, behind = tee(jobs)
        for done, job in zip(self.scheduler.run(request(*job) for job in ahead), behind, strict=True):
            yield *job, _join(done.results)

    def _scores(self, read: Iterable[tuple[Passage, Window, TargetScores]], windowing: Windowing) -> Iterator[Score]:
        """Hand each piece its rows, and the row after them, as soon as they are all there."""
        waiting: list[TargetScores] = []
        count = start = 0
        current, opens = None, True
        for passage, window, scores in read:
            if passage is not current:
                current, start, opens = passage, 0, not passage.prompted
                waiting, count = ([], 0) if passage.lead else ([UNSCORED], 1)
            waiting.append(scores._replace(marked=self.breaks.logprobs(window.targets, scores)))
            count += len(window.targets)
            while passage.pieces and (size := len(passage.pieces[0].ids)) < count:
                piece, rows = passage.pieces.popleft(), _join(waiting)
                values = rows.logprobs[:size], rows.ranks[:size], rows.entropies[:size] * BITS, rows.marked[: size + 1]
                last = window.last and not passage.pieces
                yield Score(piece, *values, *windowing, self.breaks, start, opens, last)
                waiting, count = [_rows(rows, size, count)], count - size
                start, opens = start + len(piece.text), False

    def _ids(self, given: TextOrIds) -> list[int]:
        if isinstance(given, str):
            given = list(chain.from_iterable(encode_pieces([given], self.tokenizer)))
        return check_ids(given, self.config.vocab_size)


def _rows(scores: TargetScores, start: int, stop: int) -> TargetScores:
    return TargetScores._make(column[start:stop] for column in scores)


def _join(rows: list[TargetScores]) -> TargetScores:
    return rows[0] if len(rows) == 1 else TargetScores._make(map(np.concatenate, zip(NO_SCORES, *rows, strict=True)))
