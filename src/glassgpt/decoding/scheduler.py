"""The one loop: continuous batching. Each step schedules, runs the model once, and post-processes."""

import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from glassgpt.backend import Backend, Floats, Hook, Logits
from glassgpt.decoding.batch import Batch
from glassgpt.decoding.drafting import Drafting
from glassgpt.decoding.multistep import steps_ahead, write_ahead
from glassgpt.decoding.outcomes import hand_out
from glassgpt.decoding.request import NO_EDITS, Request, read_arrays
from glassgpt.decoding.running import Caller, Work
from glassgpt.decoding.sampling import READ_ONLY
from glassgpt.decoding.turns import Turns
from glassgpt.edits import Edits
from glassgpt.tokenizer import NoTokenizer

T = TypeVar("T")

PATIENCE = 8  # steps for which a caller's requests go on in others' steps while it is away
IDS_ONLY = NoTokenizer(0)  # for requests that write no text

_alive: list["weakref.ref[Scheduler]"] = []


class Scheduler:
    """Requests join and leave the batch between steps. Any thread may call anything, and steps for everyone."""

    def __init__(self, backend: Backend, drafts: bool = True) -> None:
        self.backend = backend
        self.batch = Batch(backend)
        self.capacity, self.cache = self.batch.capacity, self.batch.slots
        # Where the batch's shape changes the rounding, drafts would make a seed's text depend on timing.
        self.drafting = Drafting(backend) if drafts and backend.batch_invariant else None
        self.tokens_read = self.drafts_proposed = self.drafts_kept = 0
        self._torn = False  # true during a change, and so afterwards if it was interrupted
        self._make_locks()
        for other in _schedulers():  # their shares of the cache budget have just shrunk
            other.between_steps(other.batch.trim)
        _alive.append(weakref.ref(self, _alive.remove))

    @property
    def running(self) -> list[Request]:
        return [one.request for one in self.batch.running]

    @property
    def waiting(self) -> int:
        return sum(len(caller.waiting) for caller in self.batch.waiting_callers)

    @property
    def waiting_callers(self) -> int:
        return len(self.batch.waiting_callers)

    @property
    def busy(self) -> bool:
        return bool(self.batch.waiting_callers or self.batch.running)

    def step(self) -> None:
        if self.drafting and self.drafting.wants_calibration(self.batch.running):
            self.calibrate()
        if not self.between_steps(self._step) and self.batch.lent:
            time.sleep(0.001)  # only the borrower can make room

    def _step(self) -> bool:
        plan = self._schedule()
        if not plan:
            return False
        if (steps := steps_ahead(self.backend, plan)) > 1:
            self.tokens_read += write_ahead(self.backend, plan, steps)
        else:
            self._post_process(plan, self._run(plan))
        if any(work.sequence.request.finish_reason for work in plan):
            self.batch.sweep()
        return True

    def _schedule(self) -> list[Work]:
        chunks, decoding = self.batch.plan()
        if self.drafting and decoding and not chunks:
            self.drafting.propose(decoding)
        return chunks + [one.work(one.unread) for one in decoding]

    def _run(self, plan: list[Work]) -> Logits:
        return self.backend.forward([work.segment for work in plan])

    def _post_process(self, plan: list[Work], logits: Logits) -> None:
        kept = hand_out(plan, logits)
        if self.drafting:
            self.drafting.learn(plan, kept)
        self.drafts_kept += sum(kept)
        for one, segment, _, _ in plan:
            self.tokens_read += len(segment.tokens)
            self.drafts_proposed += len(one.drafts)

    # Ways to have requests run.

    def submit(self, requests: Iterable[Request]) -> None:
        """Queue one caller's requests without waiting. They advance in whichever steps are taken."""
        self._join(Caller(deque(requests)))

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yield the requests in order as they finish, reading only a bounded way ahead."""
        source, pending, caller = iter(requests), deque[Request](), Caller(deque(), open=True)
        try:
            self._join(caller)
            while True:
                for request in islice(source, 8 * self.backend.slots - len(pending)):
                    pending.append(request)
                    caller.waiting.append(request)
                if not pending:
                    return
                self._step_for(caller, pending[0], math.inf, PATIENCE)
                yield pending.popleft()
        finally:
            caller.open = False
            for request in pending:
                request.cancel()

    def stream(self, request: Request) -> Iterator[int]:
        """Yield the index of each generated token as soon as it is known. A stream that is not read pauses."""
        caller, sent = Caller(deque([request])), 0
        try:
            self._join(caller)
            while True:
                self._step_for(caller, request, sent + 1, min(sent, PATIENCE))
                if sent == len(request.pieces):
                    return
                yield sent
                sent += 1
        finally:
            request.cancel()

    def logits(self, tokens: list[int], rows: int, edits: Edits = NO_EDITS, hooks: Sequence[Hook] = ()) -> Floats:
        """The logits after each of the last `rows` tokens."""
        (request,) = self.run([_logits_request(tokens, rows, edits, hooks)])
        return np.concatenate(request.results)

    def last_logits(self, prompts: Iterable[list[int]]) -> Iterator[Floats]:
        """The logits after each prompt, lazily and in order."""
        return (request.results[0][0] for request in self.run(_logits_request(tokens, 1) for tokens in prompts))

    def _join(self, caller: Caller) -> None:
        caller.served = self.batch.steps
        self.batch.callers.append(caller)

    def _step_for(self, caller: Caller, request: Request, pieces: float, patience: int) -> None:
        """Step until a request has finished or has this many pieces. The caller is then away again."""
        try:
            caller.last_step = math.inf
            while not request.finish_reason and len(request.pieces) < pieces:
                self.step()
        finally:
            caller.last_step = self.batch.steps + patience
        if request.error and len(request.pieces) < pieces:
            raise request.error

    # Other uses of the back end.

    def between_steps(self, function: Callable[[], T]) -> T:
        """Call a function with the back end to oneself. It must not call the scheduler."""

        def whole() -> T:
            if self._torn:
                self.batch.repair()
            self._torn = True
            result = function()
            self._torn = False
            return result

        return self._turns.take(whole)

    def borrow(self, work: Callable[[list[int]], T], length: int, least: int = 1, most: int = 1) -> T:
        """Lend `work` slots for `length` positions. Others go on stepping, so it must use `between_steps`."""
        with self._lending:
            before = self.batch.lent
            try:
                slots = self.between_steps(lambda: self.batch.lend(length, least, max(least, most)))
                return work([slot.index for slot in slots])
            finally:
                self.batch.lent = before

    def calibrate(self) -> None:
        """Make the draft model, if the back end wants one. That is slow, so other threads step on without it."""
        if self.drafting and not self._calibrating.locked():
            with self._calibrating:
                self.drafting.calibrate()

    def forget(self) -> None:
        """Drop the prefixes that finished requests left, as a timing from cold must."""
        self.between_steps(lambda: self.cache.forget(self.batch.busy_slots))

    def _make_locks(self) -> None:
        self._turns, self._lending, self._calibrating = Turns(), threading.RLock(), threading.Lock()

    def _after_fork(self) -> None:
        """To the child, a fork is an interrupt of every other thread. Their requests pause, as nobody asks for them."""
        self._make_locks()
        self._torn, self.batch.lent = True, []
        for caller in self.batch.callers:
            caller.last_step = -1


def _logits_request(tokens: list[int], rows: int, edits: Edits = NO_EDITS, hooks: Sequence[Hook] = ()) -> Request:
    prompt = [*tokens, 0]  # a stand-in for the last row to predict
    return Request(
        prompt,
        READ_ONLY,
        IDS_ONLY,
        score_from=len(prompt) - rows,
        reader=read_arrays,
        edits=edits,
        hooks=hooks,
        dropped=edits.dropped,
    )


def _schedulers() -> list[Scheduler]:
    return [scheduler for reference in _alive.copy() if (scheduler := reference())]


def _after_fork() -> None:
    for scheduler in _schedulers():
        scheduler._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
