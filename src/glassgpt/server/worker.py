"""The thread that runs one model, and the event loop's way to give it work."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from time import perf_counter, time
from typing import Any, TypeVar

from glassgpt.api import Model
from glassgpt.decoding.request import Request
from glassgpt.server.errors import ApiError, failure
from glassgpt.server.job import Job
from glassgpt.server.metrics import Metrics

T = TypeVar("T")

# Each write to a socket takes a core from the kernels, so after its first token a stream is written only this often.
FLUSH_SECONDS = 0.05


class Worker:
    """Steps the model's scheduler while there is work, and wakes the event loop at most once a step."""

    def __init__(self, name: str, model: Model, max_queue: int, metrics: Metrics) -> None:
        self.name, self.model, self.max_queue, self.metrics = name, model, max_queue, metrics
        self.scheduler = model.scheduler
        self.created = int(time())
        self._jobs: set[Job] = set()  # the event loop changes it, so the thread iterates over copies
        self._calls: dict[Future, Callable[[], Any]] = {}
        self._begun: set[Job] = set()  # the thread's own: jobs with a request in the scheduler
        self._wake = threading.Event()
        self._stopping = False
        self._flushed = 0.0
        metrics.slots.labels(name).set(self.scheduler.capacity)
        metrics.running.labels(name).set_function(lambda: len(self.scheduler.running))
        metrics.waiting.labels(name).set_function(self.waiting)

    def waiting(self) -> int:
        return sum(len(job.queued) for job in self._jobs.copy()) + len(self._calls)

    @contextmanager
    def submit(self, requests: Sequence[Request], streamed: bool = True) -> Iterator[Job]:
        """Queue requests. Leaving the block, as a route does when its client disconnects, cancels what is left."""
        self.check_room()
        job = Job(requests, streamed)
        self._jobs.add(job)
        self._wake.set()
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.cancel()

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function that uses the model, between two steps."""
        self.check_room()
        future = Future[T]()
        self._calls[future] = function
        self._wake.set()
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._calls.pop(future, None)

    def fail_all(self, error: ApiError) -> None:
        for job in self._jobs:
            job.fail(error)
            job.news.set()

    @contextmanager
    def started(self) -> Iterator[None]:
        """Run the thread, on behalf of the current event loop."""
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name=self.name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._wake.set()
            thread.join()

    def check_room(self) -> None:
        if self.waiting() >= self.max_queue:
            message = f"the queue of {self.max_queue:,} sequences is full; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    # The rest runs on the model's thread.

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stopping:
            self._wake.clear()
            self._run_a_call()
            if ready := self._step():
                loop.call_soon_threadsafe(announce, ready)
            del ready  # an idle thread must not keep the last results alive
            if not (self.scheduler.busy or self.waiting() or self._stopping):
                self._wake.wait()

    def _run_a_call(self) -> None:
        for future, function in list(self._calls.copy().items())[:1]:
            self._calls.pop(future, None)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

    def _step(self) -> list[Job]:
        """Take one step, and return the jobs that have something to report."""
        self._feed()
        try:
            self.scheduler.step()
        except Exception as error:  # there is no telling whose fault it was, so the whole batch ends
            refusal = failure(error)
            for job in self._begun:
                job.fail(refusal)
        now = perf_counter()
        if flush := now - self._flushed >= FLUSH_SECONDS:
            self._flushed = now
        ready = [job for job in self._begun if self._review(job, now, flush)]
        self._begun = {job for job in self._begun if job.active}
        return ready

    def _feed(self) -> None:
        """Fill the free slots from the jobs in turn, so that a thousand prompts do not hold up a single one."""
        free = self.scheduler.capacity - len(self.scheduler.running) - len(self.scheduler.waiting)
        if free <= 0:
            return
        turns = deque(sorted((job for job in self._jobs.copy() if job.queued), key=lambda job: job.last_turn))
        while turns and free > 0:
            job = turns.popleft()
            request = job.queued.popleft()
            job.active.append(request)
            job.last_turn = perf_counter()
            self._begun.add(job)
            self.metrics.prompt_tokens.labels(self.name).inc(request.prompt_length)
            self.scheduler.submit(request)
            free -= 1
            if job.queued:
                turns.append(job)

    def _review(self, job: Job, now: float, flush: bool) -> bool:
        """Count what a step did for a job. Returns whether its client should hear of it now."""
        first = not job.has_written and any(request.pieces for request in job.active)
        if first:
            job.has_written = True
            self.metrics.first_token.labels(self.name).observe(now - job.began)
        ended = [request for request in job.active if request.finish_reason]
        for request in ended:
            job.active.remove(request)
            self.metrics.generated_tokens.labels(self.name).inc(len(request.pieces))
        done = not (job.active or job.queued)
        if done:
            self.metrics.duration.labels(self.name).observe(now - job.began)
        return bool(done or job.error or (job.streamed and (first or ended or flush)))


def announce(jobs: list[Job]) -> None:
    for job in jobs:
        job.news.set()
