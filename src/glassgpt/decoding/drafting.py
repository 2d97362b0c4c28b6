"""Guessing tokens cheaply, so that one pass over the weights can check several.

Drafts never change the text: a draft is kept only if it is the very token that the model then draws. So the choice of
how many to make can follow the clock, and is whatever has been giving the most tokens a second.
"""

import math
from collections import defaultdict
from itertools import islice
from time import perf_counter

import numpy as np

from glassgpt.backend import Backend, Segment
from glassgpt.decoding import recall
from glassgpt.decoding.recall import Acceptance, Guess, Recall
from glassgpt.decoding.request import Candidates
from glassgpt.decoding.running import Running, fetch_candidates

LENGTHS = (1, 2, 3, 5, 8, 11, 17)  # of a chain of drafts; one row more fills a whole number of CPU tiles
MAX_ROWS = 64  # a check this large is bound by arithmetic on any CPU, so drafts cannot pay
DRAFT_ROWS = 4  # rows that cost the draft model little more than one
LEAST_CHANCE = 0.12  # below this, a guess is not worth even a nearly free row
CLOSE = 0.04  # int8 logits are about this far out, so a smaller lead is little better than a coin toss


class Costs:
    """Recent seconds for a call, by its size."""

    TRUSTED, MEMORY = 2, 500

    def __init__(self) -> None:
        self.now = 0
        self._samples: dict[int, list[float]] = defaultdict(list)
        self._latest: dict[int, tuple[int, int]] = {}  # when, and at what size

    def record(self, size: int, seconds: float) -> None:
        bucket = self._bucket(size)
        self._samples[bucket] = [*self._samples[bucket][-3:], seconds]
        self._latest[bucket] = self.now, size

    def nearest(self, size: int) -> tuple[int, float]:
        """The largest size up to this one that has been timed lately, and its time. So untried sizes seem cheap."""
        for bucket in range(self._bucket(size), -1, -1):
            if len(self._samples[bucket]) >= self.TRUSTED and self.now - self._latest[bucket][0] < self.MEMORY:
                return self._latest[bucket][1], min(self._samples[bucket])  # noise only ever adds time
        return 0, 1e-6

    @staticmethod
    def _bucket(size: int) -> int:
        return round(3 * math.log2(size))


class Drafting:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.recall = backend, Recall()
        self.proposed = self.accepted = 0
        self._checks, self._drafts = Costs(), Costs()
        self._model = Acceptance(0.95)
        self._guesses: dict[Running, list[Guess]] = {}  # empty when the model drafted
        self._began = 0.0

    def propose(self, batch: list[Running]) -> None:
        """Set the drafts of sequences that have only their newest token left to read."""
        self._checks.now = self._drafts.now = self._checks.now + 1
        self._began, longest = perf_counter(), min(LENGTHS[-1], MAX_ROWS // len(batch) - 1)
        context = self.backend.config.context_length
        room = {one: min(longest, one.request.tokens_left - 1, context - one.length) for one in batch}
        floor = self._price_of_a_row(len(batch))
        self._guesses = {one: self.recall.guess(one.request, (), room[one], floor) for one in batch}
        drafter = self.backend.drafter() if max(room.values()) > 0 else None
        if drafter and (length := self._model_length(room)):
            self._guesses = {}
            self._run_model(drafter, {one: min(length, room[one]) for one in batch})
            self._began = perf_counter()
        for one, guesses in self._guesses.items():
            one.drafts = [guess.token for guess in guesses]

    def record_drafts(self, one: Running, accepted: int) -> None:
        self.proposed += len(one.drafts)
        self.accepted += accepted
        if self._guesses:
            recall.record(self._guesses[one], accepted)
        else:
            self._model.record(accepted, min(accepted + 1, len(one.drafts)))

    def record_check(self, rows: int) -> None:
        self._checks.record(rows, perf_counter() - self._began)

    def _price_of_a_row(self, sequences: int) -> float:
        """What one more row costs, as a fraction of what a token costs."""
        (few, base), (many, more) = self._checks.nearest(sequences), self._checks.nearest(2 * sequences + 2)
        if few == 0 or many < 1.2 * few:
            return max(LEAST_CHANCE, sequences / (sequences + 16))  # typical, until both have been timed
        return min(0.9, max(LEAST_CHANCE, (more - base) / (many - few) / (base / few)))

    def _model_length(self, room: dict[Running, int]) -> int:
        """How many tokens the draft model should write for each sequence: 0 if the free guesses are a better bet."""
        size, rate = len(room), min(self._model.rate, 0.999)
        each = self._drafts.nearest(size)[1]

        def speed(length: int) -> float:
            if length == 0:
                chances = [guess.chance for guesses in self._guesses.values() for guess in guesses]
                return (size + sum(chances)) / self._checks.nearest(size + len(chances))[1]
            counts = [min(length, limit) for limit in room.values()]
            tokens = sum((1 - rate ** (count + 1)) / (1 - rate) for count in counts)
            return tokens / (max(counts) * each + self._checks.nearest(size + sum(counts))[1])

        return max((0, *LENGTHS), key=speed)

    def _run_model(self, drafter: Backend, counts: dict[Running, int]) -> None:
        """The drafter writes into the real cache, past its valid end, where the check then overwrites it."""
        began, doubtful = perf_counter(), set[Running]()
        while (batch := [one for one, n in counts.items() if len(one.drafts) < n]) and not doubtful.issuperset(batch):
            # The draft model in its turn checks free guesses, and so often writes two tokens or more in a pass.
            spare = DRAFT_ROWS // len(batch) - 1
            guesses, segments, short = [], [], []
            for one in batch:
                limit = min(spare, counts[one] - len(one.drafts) - 1)
                guesses.append(self.recall.guess(one.request, one.drafts, limit, LEAST_CHANCE))
                tokens = [(one.drafts or one.request.tokens)[-1], *(guess.token for guess in guesses[-1])]
                segments.append(Segment(one.slot, one.length - 1 + len(one.drafts), tokens, len(tokens)))
                short += [one.request.sampling.fits_shortlist] * len(tokens)
            rows = iter(fetch_candidates(drafter.forward(segments), range(len(short)), short))
            for one, own in zip(batch, guesses, strict=True):
                if not self._extend(one, list(islice(rows, len(own) + 1)), own):
                    doubtful.add(one)
        self._drafts.record(len(counts), (perf_counter() - began) / max(len(one.drafts) for one in counts))

    def _extend(self, one: Running, rows: list[Candidates], guesses: list[Guess]) -> bool:
        """Add the draft model's tokens. Returns False after a near tie: further drafts would too often be wasted."""
        request, sure = one.request, True
        for right, candidates in enumerate(rows):
            ids, scores = request.with_noise(request.options(candidates, one.drafts), len(one.drafts))
            one.drafts.append(int(ids[scores.argmax()]))
            if request.sampling.greedy:
                sure &= leads_by(candidates[1], CLOSE)
            else:
                sure &= leads_by(scores, CLOSE / request.sampling.temperature)
            if right == len(guesses) or one.drafts[-1] != guesses[right].token:
                recall.record(guesses, right)
                break
        return sure


def leads_by(scores: np.ndarray, margin: float) -> bool:
    return bool(np.count_nonzero(scores >= scores.max() - margin) == 1)
