"""JSON and server-sent events, written without FastAPI's slow walk over every value."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glassgpt.server.errors import explain

PIECE = 2**16  # about this many bytes of a response are handed to the connection at once

Object = dict[str, Any]  # of JSON


def encode(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


class EventStream(Response):
    """Sends each batch that a generator yields as `data:` events, and then `data: [DONE]`.

    The status waits for the first batch, so an error before it is a plain HTTP error.
    """

    TYPE = "text/event-stream"

    def __init__(self, batches: AsyncGenerator[Iterable[Any], None]) -> None:
        self.batches = batches
        self.status_code, self.background, self.media_type = 200, None, self.TYPE
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.batches):
            batch: Iterable[Any] | None = await anext(self.batches, [])
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            try:
                while batch is not None:
                    for data in _writes(batch):
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                        if len(data) >= PIECE:  # more may follow, and sending to a fast reader never waits
                            await asyncio.sleep(0)
                    batch = await anext(self.batches, None)
                ending = b"data: [DONE]\n\n"
            except Exception as error:
                ending = event(explain(error).body())
        await send({"type": "http.response.body", "body": ending})


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)


def _writes(batch: Iterable[Any]) -> Iterator[bytes]:
    """Whole events only, so that an error event can follow any write."""
    data = bytearray()
    for value in batch:
        data += event(value)
        if len(data) >= PIECE:
            yield bytes(data)
            data.clear()
    if data:
        yield bytes(data)
