"""Speculative decoding: guessing tokens cheaply, so that one pass over the weights can check several.

Drafts never change the text: a draft is kept only if it is the very token that the model then draws.
"""

from itertools import islice

import numpy as np

from glassgpt.backend import Backend, Segment, Shortlist
from glassgpt.decoding import recall
from glassgpt.decoding.controller import LEAST_CHANCE, TILE_ROWS, Controller
from glassgpt.decoding.recall import Guess, Guesswork, Recall
from glassgpt.decoding.running import Running, Work
from glassgpt.decoding.sampler import fetch_rows
from glassgpt.errors import GlassGPTError, warn

DRAFT_ROWS = 4  # rows that cost the draft model little more than one
SMALL_BATCH = 8  # sequences. A draft model gains too little on more to be worth making for them
CLOSE = 0.04  # int8 logits are about this far out, so a smaller lead is little better than a coin toss


class Drafting:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.controller, self.guesswork = backend, Controller(), Guesswork()
        self._calibration_failed = False
        self._steps_without = 0  # that a draft model would have served, had there been one
        self._batch: list[Running] = []  # of the step that is being timed
        self._guesses: dict[Running, list[Guess]] = {}  # each sequence's last drafts; the model wrote any others

    @property
    def calibration_is_due(self) -> bool:
        patience = self.backend.patience
        return patience is not None and self._steps_without >= patience and not self._calibration_failed

    def wants_calibration(self, running: list[Running]) -> bool:
        """Whether a draft model that has yet to be made would serve the next step. Ask once before each."""
        if self.backend.patience is None or len(running) > SMALL_BATCH:
            return False
        for one in running:
            if one.decoding and one.request.tokens_left > 1 and not (one.hooks or one.request.finish_reason):
                self._steps_without += 1
                return self.calibration_is_due
        return False

    def calibrate(self) -> None:
        if not self.calibration_is_due:
            return
        try:
            self.backend.calibrate()
        except Exception as error:  # such as a full disk; only speed is at stake
            self._calibration_failed = True
            warn(f"generation will be slower, as the draft model could not be made: {error}")

    def propose(self, batch: list[Running]) -> None:
        """Set the drafts of sequences that are decoding."""
        controller = self.controller
        controller.begin()
        self._batch, self._guesses = batch, {}
        longest, floor = controller.longest(len(batch)), controller.price_of_a_row(len(batch))
        drafter, limits = self.backend.drafter(), {}
        self.guesswork.use_samples_of(drafter or self.backend)
        for one in batch:
            limit = min(longest, one.request.tokens_left - 1, one.slot.room - one.window.length)
            if limit > 0:
                self._guesses[one] = self._recall(one).guess((), limit, floor)
            limits[one] = 0 if one.hooks else limit  # hooks belong to the real model
        if drafter and max(limits.values()) > 0:
            chances = [guess.chance for guesses in self._guesses.values() for guess in guesses]
            if length := controller.model_length(list(limits.values()), chances):
                self._run_model(drafter, {one: min(length, limit) for one, limit in limits.items()})
                controller.drafted(len(batch), max(1, *(len(one.drafts) for one in batch)))
                # The rows that fill the check's last tile are nearly free.
                spare = -sum(1 + len(one.drafts) for one in batch) % TILE_ROWS // len(batch)
                self._guesses = {
                    one: self._recall(one).guess(one.drafts, min(spare, limit - len(one.drafts)), LEAST_CHANCE)
                    for one, limit in limits.items()
                    if one.drafts and one.sampler.may_go_on(one.drafts)
                }
        for one, guesses in self._guesses.items():
            one.drafts += [guess.token for guess in guesses]

    def learn(self, plan: list[Work], kept: list[int]) -> None:
        """Note what a step cost, and how many of each sequence's drafts it kept."""
        if self._batch == [work.sequence for work in plan]:
            self.controller.checked(sum(len(work.segment.tokens) for work in plan))
            for one, right in zip(self._batch, kept, strict=True):
                guesses = self._guesses.get(one, [])
                if written := len(one.drafts) - len(guesses):
                    self.controller.model.record(min(right, written), min(right + 1, written))
                if right >= written:
                    recall.record(guesses, right - written)
        self._batch, self._guesses = [], {}

    def _recall(self, one: Running) -> Recall:
        if one.recall is None:
            one.recall = Recall(self.guesswork, one.sampler, one.window.tokens(0, one.window.length))
        return one.recall

    def _run_model(self, drafter: Backend, counts: dict[Running, int]) -> None:
        """The drafter writes past the valid end of its cache, which the back end repairs after the check."""
        unread = {one: one.window.tokens(len(one.slot.tokens), one.window.length) for one in counts}
        batch, doubtful = [one for one, count in counts.items() if count], set[Running]()
        while batch and not doubtful.issuperset(batch):
            # The draft model in its turn checks free guesses, and so often writes two tokens or more in a pass.
            spare = DRAFT_ROWS // len(batch) - 1
            guesses, segments, wishes = [], [], []
            for one in batch:
                own = self._recall(one).guess(one.drafts, min(spare, counts[one] - len(one.drafts) - 1), LEAST_CHANCE)
                start = one.window.length + len(one.drafts) - len(unread[one])
                guessed = [guess.token for guess in own]
                guesses.append(own)
                segments.append(Segment(one.slot.index, start, unread[one] + guessed, len(own) + 1))
                wishes += one.sampler.wishes(one.drafts + guessed, len(own) + 1)
            rows = iter(fetch_rows(drafter.forward(segments), range(len(wishes)), wishes))
            for one, own in zip(batch, guesses, strict=True):
                try:
                    if not _extend(one, list(islice(rows, len(own) + 1)), own):
                        doubtful.add(one)
                except GlassGPTError:  # if it is real, the check will meet it too
                    counts[one] = 0
                    continue
                forced = one.sampler.forced(one.drafts)[: counts[one] - len(one.drafts)]
                unread[one] = [one.drafts[-1], *forced]
                one.drafts += forced
            batch = [one for one in batch if len(one.drafts) < counts[one] and one.sampler.may_go_on(one.drafts)]


def _extend(one: Running, rows: list[Shortlist], guesses: list[Guess]) -> bool:
    """Add the draft model's tokens. Returns False after a near tie: further drafts would too often be wasted."""
    sampler, sure = one.sampler, True
    for right, row in enumerate(rows):
        ids, scores = sampler.noise.add_to(sampler.options(row, one.drafts), one.drafts)
        one.drafts.append(int(ids[scores.argmax()]))
        if not sampler.sampling.greedy:
            sure &= _leads_by(scores, CLOSE / sampler.sampling.temperature)
        elif not sampler.constraint:
            sure &= _leads_by(row.logits, CLOSE)
        if right == len(guesses) or one.drafts[-1] != guesses[right].token:
            recall.record(guesses, right)
            break
        if not sampler.may_go_on(one.drafts):
            break
    return sure


def _leads_by(scores: np.ndarray, margin: float) -> bool:
    return bool(np.count_nonzero(scores >= scores.max() - margin) == 1)
