"""Guessing tokens cheaply, so that one pass over the weights can check several.

Drafts never change the text: a draft is kept only if it is the very token that the model then draws. So the choice of
how many to make can follow the clock, and is whatever has been giving the most tokens a second.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from time import perf_counter

from glassgpt.backend import Backend, Segment
from glassgpt.decoding.lookup import continuation
from glassgpt.decoding.running import Running, fetch_candidates

LENGTHS = (1, 2, 3, 5, 8, 11, 17)
MAX_ROWS = 64  # a check this large is bound by arithmetic on any CPU, so drafts cannot pay


class Costs:
    """Recent seconds for a call, by its size. A size not timed lately is assumed cheap, so that it gets tried."""

    TRUSTED, MEMORY = 2, 500

    def __init__(self) -> None:
        self._samples: dict[int, list[float]] = defaultdict(list)
        self._updated: dict[int, int] = {}

    def record(self, size: int, seconds: float, now: int) -> None:
        bucket = self._bucket(size)
        self._samples[bucket] = [*self._samples[bucket][-3:], seconds]
        self._updated[bucket] = now

    def estimate(self, size: int, now: int) -> float:
        for bucket in range(self._bucket(size), -1, -1):
            if len(self._samples[bucket]) >= self.TRUSTED and now - self._updated[bucket] < self.MEMORY:
                return min(self._samples[bucket])  # noise only ever adds time
        return 0.0

    @staticmethod
    def _bucket(size: int) -> int:
        return round(3 * math.log2(size))


class Acceptance:
    """How often one kind of draft has lately been right."""

    def __init__(self) -> None:
        self.right, self.checked = 3.8, 4.0

    def record(self, right: int, checked: int) -> None:
        decay = 0.997**checked
        self.right, self.checked = self.right * decay + right, self.checked * decay + checked

    def expected(self, drafts: int) -> float:
        """How many of a chain of drafts will be kept."""
        rate = min(self.right / self.checked, 0.999)
        return rate * (1 - rate**drafts) / (1 - rate)


class Drafting:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.proposed = self.accepted = 0
        self._step = 0
        self._check_costs, self._draft_costs = Costs(), Costs()
        self._acceptance: dict[Hashable, Acceptance] = defaultdict(Acceptance)
        self._sources: dict[Running, Acceptance] = {}

    def propose(self, batch: list[Running]) -> None:
        """Set the drafts of sequences that have only their newest token left to read."""
        self._step += 1
        self._sources = {}
        room = {one: min(one.request.tokens_left - 1, self.backend.config.context_length - one.length) for one in batch}
        lengths = [k for k in LENGTHS if len(batch) * (k + 1) <= MAX_ROWS]
        if not lengths or not any(room.values()):
            return
        ends, looked_up = {}, {}
        for one in batch:
            ends[one], matched = one.lookup.match(one.request.tokens)
            if matched:
                looked_up[one] = self._acceptance[matched // 3, one.request.sampling.greedy]
        drafter = self.backend.drafter()
        modelled = {one: self._acceptance["model", one.request.sampling.greedy] for one in batch if drafter}

        def speed(plan: tuple[dict[Running, Acceptance], int]) -> float:
            sources, length = plan
            counts = [min(length, room[one]) for one in sources]
            tokens = len(batch) + sum(map(Acceptance.expected, sources.values(), counts))
            seconds = self._check_costs.estimate(len(batch) + sum(counts), self._step)
            if sources is modelled:
                seconds += max(counts) * self._draft_costs.estimate(len(batch), self._step)
            return tokens / (seconds + 1e-6)

        plans = [(sources, length) for sources in (looked_up, modelled) if sources for length in lengths]
        if not plans:
            return
        self._sources, length = max([({}, 0), *plans], key=speed)
        counts = {one: min(length, room[one]) for one in self._sources}
        if drafter and self._sources is modelled:
            self._run_model(drafter, counts)
        else:
            for one, count in counts.items():
                one.drafts = continuation(one.request.tokens, ends[one], count)

    def record_drafts(self, one: Running, accepted: int) -> None:
        self.proposed += len(one.drafts)
        self.accepted += accepted
        self._sources[one].record(accepted, min(accepted + 1, len(one.drafts)))

    def record_check(self, rows: int, seconds: float) -> None:
        self._check_costs.record(rows, seconds, self._step)

    def _run_model(self, drafter: Backend, counts: dict[Running, int]) -> None:
        """The drafter writes into the real cache, past its valid end, where the check then overwrites it."""
        while batch := [one for one, count in counts.items() if len(one.drafts) < count]:
            began = perf_counter()
            segments = [
                Segment(one.slot, one.length - 1 + len(one.drafts), (one.drafts or one.request.tokens)[-1:], 1)
                for one in batch
            ]
            short = [one.request.sampling.fits_shortlist for one in batch]
            rows = fetch_candidates(drafter.forward(segments), range(len(batch)), short)
            for one, candidates in zip(batch, rows, strict=True):
                one.drafts.append(one.request.choose(candidates, one.drafts))
            self._draft_costs.record(len(batch), perf_counter() - began, self._step)
