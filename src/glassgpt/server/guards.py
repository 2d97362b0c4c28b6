"""What every request passes through before it reaches a route."""

import asyncio
import re
import reprlib
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glassgpt.server.errors import ApiError, explain
from glassgpt.server.metrics import Metrics
from glassgpt.server.settings import Settings

MAX_BODY_BYTES = 8 * 2**20
CLIENT_LEFT = 499  # nginx's status for it; counted, never sent

# Everything else needs the key, so that a new route is closed unless it is opened here.
_PUBLIC = re.compile(r"/|/health|/favicon\.ico|/static/.*")
_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_JSON = re.compile(r"application/json\s*(;.*)?", re.IGNORECASE)


class Guards:
    """Checks who is asking, reads the body, and cancels the route if the client leaves."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self.app, self.settings, self.metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        exchange, request = Exchange(receive, send), Request(scope, receive)
        try:
            self.check_site(request.headers)
            has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
            if has_body or not _PUBLIC.fullmatch(scope["path"]):  # nothing of a stranger's is held in memory
                self.check_key(request.headers)
            await exchange.run(self.app, scope, await read_body(request))
        except ClientDisconnect:
            exchange.status = CLIENT_LEFT
        except Exception as error:
            if exchange.status:
                raise
            await explain(error).response()(scope, receive, exchange.send)
        finally:
            # The route's pattern, not the path: clients must not be able to add labels.
            self.metrics.requests.labels(getattr(scope.get("route"), "path", "none"), exchange.status).inc()

    def check_site(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        parts = _HOST.fullmatch(host)
        if not (parts and self.settings.answers_to(parts["address"] or parts["name"])):
            raise ApiError(403, f"this server is not called {reprlib.repr(host)}; add the name with --allow-host")
        if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            raise ApiError(403, "pages from other sites may not call this server")

    def check_key(self, headers: Headers) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and compare_digest(key.strip().encode(), self.settings.api_key.encode())):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def read_body(request: Request) -> bytes:
    body = bytearray()
    check_size(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        body += chunk
        check_size(len(body))
    if body and not _JSON.fullmatch(request.headers.get("content-type", "")):
        raise ApiError(415, "send the body as JSON, with the header 'Content-Type: application/json'")
    return bytes(body)


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB; send it as several requests")


class Exchange:
    """One request's way through the app, which ends at once if the client disconnects."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.status = 0
        self.complete = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
        else:
            self.complete = not message.get("more_body")
        await self._send(message)

    async def run(self, app: ASGIApp, scope: Scope, body: bytes) -> None:
        replay = asyncio.Queue[Message]()
        replay.put_nowait({"type": "http.request", "body": body})
        deadline = asyncio.timeout(None)
        watcher = asyncio.create_task(self._expire_on_disconnect(deadline))
        try:
            async with deadline:
                await app(scope, replay.get, self.send)
        except TimeoutError:
            if deadline.expired():
                raise ClientDisconnect from None
            raise
        finally:
            watcher.cancel()

    async def _expire_on_disconnect(self, deadline: asyncio.Timeout) -> None:
        await self._receive()  # after the body, the only message left is the disconnect
        if not self.complete:
            deadline.reschedule(0)
