"""The threads that run one model, and the event loop's way to give them work."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import perf_counter, time
from typing import TypeVar

from glassgpt.api import Model
from glassgpt.errors import GlassGPTError
from glassgpt.results import Stream
from glassgpt.server.errors import busy, failure
from glassgpt.server.exchange import response_share
from glassgpt.server.job import Job
from glassgpt.server.metrics import Metrics

T = TypeVar("T")

# Each write to a socket takes a core from the kernels, so after its first token a stream is written only this often.
FLUSH_SECONDS = 0.05
CALL_BYTES = 32 * 2**20  # set aside for a call's result until its size is known


class Worker:
    """Steps the model while it has jobs, and wakes the event loop at most once a step."""

    def __init__(self, name: str, model: Model, max_queue: int, metrics: Metrics) -> None:
        self.name, self.model, self.max_queue, self.metrics = name, model, max_queue, metrics
        self.created = int(time())
        self._jobs: set[Job] = set()  # the event loop adds to it, and the thread removes those that have ended
        self._calls = 0
        self._calling, self._caller = asyncio.Lock(), ThreadPoolExecutor(1, f"{name} calls")
        self._wake = threading.Event()
        self._stopping = False
        self._flushed = 0.0
        metrics.watch(name, model, self.waiting)

    @property
    def can_chat(self) -> bool:
        with suppress(GlassGPTError):  # a broken template leaves the model good for plain text
            return self.model.chat_template is not None
        return False

    def waiting(self, most_each: int | None = None) -> int:
        """The sequences and calls in the queue, counting at most `most_each` of a job's."""
        counts = [job.waiting for job in self._jobs.copy()]
        return self._calls + sum(min(count, most_each or count) for count in counts)

    def check_room(self, sequences: int) -> None:
        """No job counts for more than the newcomer brings, so large ones cannot fill the queue for small ones."""
        if self.waiting(sequences) >= self.max_queue:
            raise busy(f"the queue of {self.max_queue:,} sequences is full", "queue_full")

    @contextmanager
    def submit(self, streams: Sequence[Stream], streamed: bool = True) -> Iterator[Job]:
        """Start streams. Leaving the block, as a route does when its client disconnects, cancels what is left."""
        self.check_room(len(streams))
        job = Job(streams, streamed)
        try:
            self.model.start(streams)
            self._jobs.add(job)
            self._wake.set()
            yield job
        finally:
            job.cancel()

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function that uses the model, one at a time, while the streams go on."""
        self.check_room(1)
        share = response_share.get()
        self._calls += 1
        try:
            async with self._calling:
                await share.reserve(CALL_BYTES)
                return await asyncio.wrap_future(self._caller.submit(function))
        finally:
            self._calls -= 1
            share.resize(0)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Run the threads, on behalf of the current event loop."""
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name=self.name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._caller.shutdown(wait=False, cancel_futures=True)
            self._stopping = True
            self._wake.set()
            thread.join()

    # The rest runs on the model's thread.

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stopping:
            self._wake.clear()
            if self._jobs:
                self._step(loop)
            elif not self._stopping:
                self._wake.wait()

    def _step(self, loop: asyncio.AbstractEventLoop) -> None:
        cancelled = {job for job in self._jobs.copy() if job.cancelled}  # this step frees their slots
        refusal = None
        try:
            self.model.step()
        except Exception as error:
            refusal = failure(error)
        now = perf_counter()
        if flush := now - self._flushed >= FLUSH_SECONDS:
            self._flushed = now
        jobs = self._jobs.copy()
        ready = [job for job in jobs if self._review(job, now, flush)]
        if refusal:  # there is no telling whose fault it was, so the whole batch ends
            for job in [job for job in jobs if job.active] or jobs:
                job.fail(refusal)
                ready.append(job)
        self._jobs -= cancelled | {job for job in jobs if job.done and not job.cancelled}
        if ready:
            loop.call_soon_threadsafe(announce, ready)

    def _review(self, job: Job, now: float, flush: bool) -> bool:
        """Count what a step did for a job. Returns whether its client should hear of it now."""
        if job.done:
            return False
        metrics = self.metrics
        while job.queued and (job.queued[0].started or job.queued[0].finish_reason):
            stream = job.queued.popleft()
            job.active.append(stream)
            if stream.started:
                metrics.prompt_tokens.labels(self.name).inc(len(stream.prompt_ids))
        first = not job.has_written and any(stream.pieces for stream in job.active)
        if first:
            job.has_written = True
            metrics.first_token.labels(self.name).observe(now - job.began)
        ended = [stream for stream in job.active if stream.finish_reason]
        for stream in ended:
            job.active.remove(stream)
            metrics.generated_tokens.labels(self.name).inc(len(stream.pieces))
        if job.done:
            metrics.duration.labels(self.name).observe(now - job.began)
        if job.streamed:
            return first or flush or bool(ended)
        return job.done or any(stream.error for stream in ended)


def announce(jobs: list[Job]) -> None:
    for job in jobs:
        job.news.set()
