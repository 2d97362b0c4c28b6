"""The sequences of one HTTP request, as the model's thread and the event loop both see them."""

import asyncio
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from glassgpt.decoding.constraint import GrammarError
from glassgpt.results import Stream
from glassgpt.server.errors import ApiError, explain, failure


class Update(NamedTuple):
    """What one stream has written since its last update."""

    choice: int  # its place among the job's streams
    new: slice  # of its `pieces`
    finish_reason: str | None

    @property
    def is_first(self) -> bool:
        return self.new.start == 0


class Job:
    """Iterate over it for lists of updates. Unless it is `streamed`, one list comes, at the end."""

    def __init__(self, streams: Sequence[Stream], streamed: bool) -> None:
        self.streams, self.streamed = streams, streamed
        self.began = perf_counter()
        self.error: ApiError | None = None
        self.cancelled = False
        self.news = asyncio.Event()
        # Only the model's thread changes these three.
        self.queued = deque(streams)
        self.active: list[Stream] = []
        self.has_written = False
        self._sent = dict.fromkeys(range(len(streams)), 0)  # tokens reported, for each stream not reported finished

    @property
    def waiting(self) -> int:
        return 0 if self.cancelled else len(self.queued)

    @property
    def done(self) -> bool:
        return not (self.active or self.queued)

    def cancel(self) -> None:
        for stream in self.streams:
            stream.cancel()
        self.cancelled = True

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.cancel()

    def __aiter__(self) -> "Job":
        return self

    async def __anext__(self) -> list[Update]:
        while self._sent:
            await self.news.wait()
            self.news.clear()
            updates = self._updates()
            if self.error:  # checked after reading, because a failed stream looks finished
                raise self.error
            if updates:
                return updates
        raise StopAsyncIteration

    def _updates(self) -> list[Update]:
        updates = []
        for choice, sent in list(self._sent.items()):
            stream = self.streams[choice]
            # In this order: the model's thread may be running, and it sets the reason after the last piece.
            reason, written = stream.finish_reason, len(stream.pieces)
            if stream.error and not self.error:
                blame = explain if isinstance(stream.error, GrammarError) else failure
                self.fail(blame(stream.error))
            if reason or written > sent:
                updates.append(Update(choice, slice(sent, written), reason))
                self._sent[choice] = written
            if reason:
                del self._sent[choice]
        return updates
