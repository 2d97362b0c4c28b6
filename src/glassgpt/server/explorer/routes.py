"""The page's files and its data routes. Every request carries its whole prompt, so the server keeps no sessions."""

from collections.abc import AsyncGenerator
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.server.errors import ApiError
from glassgpt.server.explorer import views
from glassgpt.server.explorer.bodies import AttentionBody, InspectBody, SamplingBody
from glassgpt.server.models import Served
from glassgpt.server.responses import EventStream, Json

# Named here because Windows' own table may call a script plain text, which browsers refuse to run.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {file.name: file for file in files(__package__).joinpath("static").iterdir()}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}

router = APIRouter()


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return await static("index.html")


@router.get("/static/{name}", include_in_schema=False)
async def static(name: str) -> Response:
    if name not in FILES:
        raise ApiError(404, "the explorer has no such file")
    return Response(FILES[name].read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES.get(PurePath(name).suffix))


@router.get("/explorer/models")
async def models(workers: Served) -> Json:
    """Each model's sizes."""
    return Json([views.describe(name, worker.model) for name, worker in workers.items()])


@router.post("/explorer/inspect")
async def inspect(body: InspectBody, workers: Served) -> Json:
    """Everything that the page shows for a prompt, from one forward pass."""
    worker = workers.pick(body.model)
    return Json(await worker.call(lambda: views.inspect(worker.model, body)))


@router.post("/explorer/attention")
async def attention(body: AttentionBody, workers: Served) -> Json:
    """Another head, for a prompt too long to have been sent them all."""
    worker = workers.pick(body.model)
    return Json(await worker.call(lambda: views.attention(worker.model, body)))


@router.post("/explorer/next")
async def next_token(body: SamplingBody, workers: Served) -> Json:
    """The next token's chances under other sampling settings."""
    worker = workers.pick(body.model)
    return Json(await worker.call(lambda: views.next_token(worker.model, body)))


@router.post("/explorer/continue", response_class=Response)
async def continue_text(body: SamplingBody, workers: Served) -> EventStream:
    """A continuation as server-sent events, one for each token, with its surprisal."""
    worker = workers.pick(body.model)
    lm = worker.model
    request = await worker.call(lambda: lm.request(body.ids(lm), body.sampling(), alternatives=0))

    async def tokens() -> AsyncGenerator[list[Any], None]:
        with worker.submit([request]) as job:
            async for [update] in job:
                yield [views.written(lm, entry) for entry in request.logprobs[update.new]]

    return EventStream(tokens())
