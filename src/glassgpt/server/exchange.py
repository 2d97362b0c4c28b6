"""One HTTP request and its response, and what the open ones share."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glassgpt.server.budget import Budget, Share
from glassgpt.server.errors import ApiError, busy
from glassgpt.server.responses import PIECE, EventStream, event

BODY_BUDGET = 32 * 2**20  # as sent; parsed, a body takes up to about twenty times its size
RESPONSE_BUDGET = 512 * 2**20

# The share of the request being served. It lasts until the response has been sent.
response_share = ContextVar[Share]("response_share")


class Exchange:
    """A request's way through the app, which can be ended at any point."""

    def __init__(self, receive: Receive, send: Send, body_share: Share, response_share: Share) -> None:
        self._receive, self._send = receive, send
        self.body_share, self.response_share = body_share, response_share
        self.status = 0
        self._is_stream = self._complete = False
        self._deadline: asyncio.Timeout | None = None
        self._cause: Exception | None = None

    def interrupt(self, cause: Exception) -> None:
        if self._deadline and not (self._cause or self._complete):
            self._cause = cause
            self._deadline.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """`interrupt` cancels the block, which then raises the cause."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError as error:
            raise self._cause or error from None
        finally:
            self._deadline = None

    async def run(self, app: ASGIApp, scope: Scope, body: bytes) -> None:
        """Call the app with a body that has been read, and interrupt it if the client leaves."""
        replay = asyncio.Queue[Message]()
        replay.put_nowait({"type": "http.request", "body": body})
        watcher = asyncio.create_task(self._interrupt_on_disconnect())
        before = response_share.set(self.response_share)
        try:
            await app(scope, replay.get, self.send)
        finally:
            response_share.reset(before)
            watcher.cancel()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._is_stream = dict(message["headers"]).get(b"content-type", b"").decode().startswith(EventStream.TYPE)
            await self._send({**message, "headers": [*message["headers"], (b"x-content-type-options", b"nosniff")]})
            return
        # Each piece waits for the client to read the last, so a response stays counted until it has nearly all gone.
        body, more = message.get("body", b""), message.get("more_body", False)
        self.response_share.resize(max(self.response_share.size, len(body)))
        pieces = [body] if self._is_stream else [memoryview(body)[at : at + PIECE] for at in range(0, len(body), PIECE)]
        *others, last = pieces or [b""]
        for piece in others:
            await self._send({**message, "body": bytes(piece), "more_body": True})
        self._complete = not more
        await self._send({**message, "body": bytes(last)})

    async def refuse(self, scope: Scope, error: ApiError) -> None:
        """An error response or, as clients take a stream that just stops for a whole one, a last event."""
        if not self.status:
            await error.response()(scope, self._receive, self.send)
        elif self._is_stream and not self._complete:
            await self.send({"type": "http.response.body", "body": event(error.body())})

    async def _interrupt_on_disconnect(self) -> None:
        await self._receive()  # after the body, the only message left is the disconnect
        self.interrupt(ClientDisconnect())


class Traffic:
    """The open exchanges."""

    def __init__(self) -> None:
        self.bodies, self.responses = Budget(BODY_BUDGET), Budget(RESPONSE_BUDGET)
        self.exchanges: set[Exchange] = set()
        self.most_working = math.inf  # set by a server, which knows how many connections it can hold
        self._working = 0

    @contextmanager
    def exchange(self, receive: Receive, send: Send) -> Iterator[Exchange]:
        with self.bodies.share() as body_share, self.responses.share() as response_share:
            exchange = Exchange(receive, send, body_share, response_share)
            self.exchanges.add(exchange)
            try:
                yield exchange
            finally:
                self.exchanges.remove(exchange)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count a request that may keep its connection for long. Some connections are always left for /health."""
        if self._working >= self.most_working:
            raise busy(f"the server has {self._working:,} requests open", "too_many_requests")
        self._working += 1
        try:
            yield
        finally:
            self._working -= 1

    def interrupt(self, cause: ApiError) -> None:
        for exchange in self.exchanges:
            exchange.interrupt(cause)
