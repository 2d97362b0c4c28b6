"""The sequences of one HTTP request, as the model's thread and the event loop both see them."""

import asyncio
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from glassgpt.decoding.request import Request
from glassgpt.server.errors import ApiError


class Update(NamedTuple):
    """What one request has written since its last update."""

    choice: int  # its place among the job's requests
    new: slice  # of its `pieces` and its `generated`
    finish_reason: str | None


class Job:
    """Iterate over it for lists of updates. Unless it is `streamed`, one list comes, at the end."""

    def __init__(self, requests: Sequence[Request], streamed: bool) -> None:
        self.requests, self.streamed = requests, streamed
        self.began = perf_counter()
        self.error: ApiError | None = None
        self.news = asyncio.Event()
        # Only the model's thread changes these four.
        self.queued = deque(requests)
        self.active: list[Request] = []
        self.has_written = False
        self.last_turn = self.began
        self._sent = dict.fromkeys(range(len(requests)), 0)  # tokens reported, for each request not reported finished

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()

    def fail(self, error: ApiError) -> None:
        self.error = error
        self.cancel()

    def __aiter__(self) -> "Job":
        return self

    async def __anext__(self) -> list[Update]:
        while self._sent:
            await self.news.wait()
            self.news.clear()
            updates = self._updates()
            if self.error:  # checked after reading, because a failed request looks finished
                raise self.error
            if updates:
                return updates
        raise StopAsyncIteration

    def _updates(self) -> list[Update]:
        updates = []
        for choice, sent in list(self._sent.items()):
            request = self.requests[choice]
            # In this order: the model's thread may be running, and it sets the reason after the last piece.
            reason, written = request.finish_reason, len(request.pieces)
            if reason or written > sent:
                updates.append(Update(choice, slice(sent, written), reason))
                self._sent[choice] = written
            if reason:
                del self._sent[choice]
        return updates
