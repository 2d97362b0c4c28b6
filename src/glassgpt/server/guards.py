"""What every request passes through before it reaches a route."""

import re
import reprlib
from contextlib import nullcontext
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from glassgpt.server.budget import Share
from glassgpt.server.errors import ApiError, busy, explain
from glassgpt.server.exchange import Exchange, Traffic
from glassgpt.server.metrics import Metrics
from glassgpt.server.settings import Settings

MAX_BODY_BYTES = 8 * 2**20
CLIENT_LEFT = 499  # nginx's status for it; counted, never sent

# Everything else needs the key, so that a new route is closed unless it is opened here.
_PUBLIC = re.compile(r"/|/health|/static/.*")
_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_JSON = re.compile(r"application/json\s*(;.*)?", re.IGNORECASE)


class Guards:
    """Checks who is asking, reads the body, and turns every failure into an answer."""

    def __init__(self, app: ASGIApp, settings: Settings, traffic: Traffic, metrics: Metrics) -> None:
        self.app, self.settings, self.traffic, self.metrics = app, settings, traffic, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        with self.traffic.exchange(receive, send) as exchange:
            try:
                async with exchange.interruptible():
                    await self.serve(Request(scope, receive), exchange)
            except ClientDisconnect:
                exchange.status = CLIENT_LEFT
            except Exception as error:
                await exchange.refuse(scope, explain(error))
            finally:
                # The route's pattern, not the path: clients must not be able to add labels.
                self.metrics.requests.labels(getattr(scope.get("route"), "path", "none"), exchange.status).inc()

    async def serve(self, request: Request, exchange: Exchange) -> None:
        self.check_site(request.headers)
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        if has_body or not _PUBLIC.fullmatch(request.scope["path"]):  # nothing of a stranger's is held in memory
            self.check_key(request.headers)
        body = await read_body(request, exchange.body_share)
        with self.traffic.working() if body else nullcontext():
            await exchange.run(self.app, request.scope, body)

    def check_site(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        parts = _HOST.fullmatch(host)
        if not (parts and self.settings.answers_to(parts["address"] or parts["name"])):
            raise ApiError(403, f"this server is not called {reprlib.repr(host)}; add the name to its allowed hosts")
        if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            raise ApiError(403, "pages from other sites may not call this server")

    def check_key(self, headers: Headers) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and compare_digest(key.strip().encode(), self.settings.api_key.encode())):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, share: Share) -> bytes:
    """It is counted as it comes, so a client cannot take up the budget by announcing a length."""
    body = bytearray()
    check_size(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        body += chunk
        check_size(len(body))
        if not share.fits(len(body)):
            raise busy("the server has no room for another body of this size", "too_many_requests")
        share.resize(len(body))
    if body and not _JSON.fullmatch(request.headers.get("content-type", "")):
        raise ApiError(415, "send the body as JSON, with the header 'Content-Type: application/json'")
    return bytes(body)


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB; send it as several requests")
