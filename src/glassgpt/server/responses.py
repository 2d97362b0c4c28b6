"""JSON and server-sent events, written without FastAPI's slow walk over every value."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glassgpt.server.errors import explain


def encode(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


class EventStream(Response):
    """Sends each list that a generator yields as one write of `data:` events, and then `data: [DONE]`.

    The status waits for the first list, so an error before it is a plain HTTP error. A later one is a last event,
    because clients take a stream that just stops for a whole one.
    """

    def __init__(self, batches: AsyncGenerator[list[Any], None]) -> None:
        self.batches = batches
        self.status_code, self.background = 200, None
        self.media_type = "text/event-stream"
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.batches):
            batch: list[Any] | None = await anext(self.batches, [])
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            try:
                while batch is not None:
                    await send({"type": "http.response.body", "body": events(batch), "more_body": True})
                    batch = await anext(self.batches, None)
                ending = b"data: [DONE]\n\n"
            except Exception as error:
                ending = events([explain(error).body()])
        await send({"type": "http.response.body", "body": ending})


def events(values: list[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(value) for value in values])
