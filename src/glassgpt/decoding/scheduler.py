"""The one loop. Each step reads some of every running request, then scores or samples what came back."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np

from glassgpt.backend import Backend, Floats, Logits, Mask, Segment, TargetScores
from glassgpt.decoding.drafting import Drafting
from glassgpt.decoding.request import Candidates, Request
from glassgpt.decoding.running import Running, fetch_candidates
from glassgpt.decoding.slots import Slots, shared_length

Plan = list[tuple[Running, Segment]]


class Scheduler:
    """Requests join and leave the batch between steps. Any thread may submit, cancel or step."""

    def __init__(self, backend: Backend, drafts: bool = True) -> None:
        self.backend = backend
        self.capacity = backend.slots - 1  # one slot stays free for `exclusive`
        self.waiting: deque[Request] = deque()
        self.running: list[Running] = []
        self.slots = Slots(backend)
        # Where the batch's shape changes the rounding, drafts would make a seed's text depend on timing.
        self.drafting = Drafting(backend) if drafts and backend.batch_invariant else None
        self.mask: Mask | None = None  # the tokens that `TargetScores.marked` sums; set once, by the first to need it
        self.tokens_read = 0
        self._lock, self._queue = threading.Lock(), threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yield the requests in order as they finish, reading only a bounded way ahead."""
        source, pending = iter(requests), deque[Request]()
        try:
            while True:
                for request in islice(source, 8 * self.backend.slots - len(pending)):
                    pending.append(request)
                    self.submit(request)
                if not pending:
                    return
                while not pending[0].finish_reason:
                    self.step()
                yield pending.popleft()
        finally:
            for request in pending:
                request.cancel()

    def stream(self, request: Request) -> Iterator[int]:
        """Yield the index of each generated token as soon as it is known."""
        self.submit(request)
        sent = 0
        try:
            while not request.finish_reason or sent < len(request.pieces):
                if sent < len(request.pieces):
                    yield sent
                    sent += 1
                else:
                    self.step()
        finally:
            request.cancel()

    def logits(self, tokens: list[int], rows: int) -> Floats:
        """The logits after each of the last `rows` tokens."""
        first, parts = len(tokens) - rows, []
        with self.exclusive(tokens[:first]) as slot:
            held = self.slots.held[slot]
            while chunk := tokens[len(held) : len(held) + self.backend.step_tokens]:
                wanted = min(len(chunk), max(0, len(held) + len(chunk) - first))
                parts.append(self.backend.forward([Segment(slot, len(held), chunk, wanted)]).array())
                held += chunk
        return np.concatenate(parts)

    @contextmanager
    def exclusive(self, prefix: list[int] | None = None) -> Iterator[int]:
        """Have the back end to oneself between two steps, with a free slot that holds what it can of `prefix`."""
        with self._turn():
            self._sweep()
            yield self.slots.take(prefix or [], {one.slot for one in self.running})

    def step(self) -> None:
        with self._turn():
            self._sweep()
            plan, generating = self._plan_prompts()
            drafted = self.drafting and generating and not plan
            if self.drafting and drafted:
                self.drafting.propose(generating)
            plan += [(one, self._segment(one, 1)) for one in generating]
            if plan:
                self._finish(plan, self.backend.forward([segment for _, segment in plan]))
                if self.drafting and drafted:
                    self.drafting.record_check(sum(len(segment.tokens) for _, segment in plan))
            self._sweep()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # A waiting thread holds the first lock, so a thread that steps in a loop cannot keep overtaking it.
        with self._queue:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _sweep(self) -> None:
        """Let followers copy their prefixes while those are still there, then drop finished requests."""
        for one in self.running:
            if (leader := one.leader) and (leader.request.finish_reason or self._position(leader) >= one.shared):
                one.leader = None
                if not one.request.finish_reason:
                    self.slots.catch_up(one.slot, one.request.tokens[: one.request.score_from - 1])
        self.running = [one for one in self.running if not one.request.finish_reason]

    def _position(self, one: Running) -> int:
        return len(self.slots.held[one.slot])

    def _plan_prompts(self) -> tuple[Plan, list[Running]]:
        """Chunks of prompts up to the step's budget, and the sequences that have only their newest token to read."""
        context = self.backend.config.context_length
        generating, reading = [], deque[Running]()
        for one in self.running:
            one.drafts = []
            if one.length > context:  # positions are absolute, so a full window starts again from its last part
                self.slots.held[one.slot] = []
                one.offset = len(one.request.tokens) - max(1, context * 3 // 4)
            if one.request.pieces and self._position(one) == one.length - 1:
                generating.append(one)
            elif not one.leader:
                reading.append(one)

        # Smaller chunks while anyone is generating, so that a long prompt does not stall their streams.
        budget = self.backend.step_tokens // (2 if generating else 1)
        plan = []
        while budget > 0 and (reader := reading.popleft() if reading else self._admit()):
            if not reader.leader:
                plan.append((reader, self._segment(reader, budget)))
                budget -= len(plan[-1][1].tokens)
        return plan, generating

    def _admit(self) -> Running | None:
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self.capacity:
            return None
        request = self.waiting[0]
        reusable = request.tokens[: request.score_from - 1]  # logits are needed from there on
        new = Running(request, self.slots.take(reusable, {one.slot for one in self.running}))
        for other in self.running:
            if not (other.leader or other.request.pieces):
                shared = min(shared_length(reusable, other.request.tokens), other.length)
                if shared > max(new.shared, self._position(new)):
                    new.leader, new.shared = other, shared
        if self.drafting and request.sampling.max_tokens > 2:
            self.drafting.recall.add_prompt(request.tokens)
        self.running.append(new)
        self.waiting.popleft()
        return new

    def _segment(self, one: Running, budget: int) -> Segment:
        request, start = one.request, self._position(one)
        stop = min(one.length, start + budget)
        first_row = one.length - 1 if request.pieces else request.score_from - 1
        tokens = request.tokens[one.offset + start : one.offset + stop]
        return Segment(one.slot, start, tokens + one.drafts, max(0, stop - max(start, first_row)) + len(one.drafts))

    def _finish(self, plan: Plan, logits: Logits) -> None:
        """Hand each request its rows: first those that score prompt tokens, then those that choose new ones."""
        scored: list[tuple[Request, range, list[int]]] = []
        sampled: list[tuple[Running, range]] = []
        row = 0
        for one, segment in plan:
            end = one.offset + segment.start + len(segment.tokens) + 1
            targets = one.request.tokens[end - segment.rows : end]
            if targets:
                scored.append((one.request, range(row, row + len(targets)), targets))
            sampled.append((one, range(row + len(targets), row + segment.rows)))
            row += segment.rows
        self._score(scored, logits)
        rows = [row for _, rows in sampled for row in rows]
        short = [one.request.fits_shortlist for one, rows in sampled for _ in rows]
        candidates = iter(fetch_candidates(logits, rows, short))
        for (one, segment), (_, own_rows) in zip(plan, sampled, strict=True):
            accepted = self._sample(one, list(islice(candidates, len(own_rows))))
            self.slots.held[one.slot] += segment.tokens[: len(segment.tokens) - len(one.drafts) + accepted]
            self.tokens_read += len(segment.tokens)
            if one.request.sampling.max_tokens == 0 and self._position(one) == one.length:
                one.request.finish_reason = "length"

    def _score(self, scored: list[tuple[Request, range, list[int]]], logits: Logits) -> None:
        fused = [job for job in scored if job[0].alternatives is None]
        if fused:  # in one call, so that the head's weights are read once for all
            wanted = logits.select([row for _, rows, _ in fused for row in rows])
            scores, at = wanted.score([target for _, _, targets in fused for target in targets], self.mask), 0
            for request, rows, _ in fused:
                request.scores.append(TargetScores._make(column[at : at + len(rows)] for column in scores))
                at += len(rows)
        for request, rows, targets in scored:
            if request.alternatives is not None:
                for target, values in zip(targets, logits.select(rows).array(), strict=True):
                    request.record_logprob(target, values)

    def _sample(self, one: Running, rows: list[Candidates]) -> int:
        """Draw a token from each row for as long as the drafts were right. Returns how many were."""
        request, accepted = one.request, 0
        for candidates, draft in zip(rows, [*one.drafts, None], strict=False):
            options = request.options(candidates)
            token = request.draw(options)
            if self.drafting:
                self.drafting.recall.add(request.tokens, options, token)
            if request.alternatives is not None:
                request.record_logprob(token, candidates[1])
            request.append(token)
            accepted += token == draft
            if token != draft or request.finish_reason:
                break
        if self.drafting and one.drafts:
            self.drafting.record_drafts(one, accepted)
        return accepted
