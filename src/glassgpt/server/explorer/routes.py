"""The page's files and its data routes. Every request carries its whole prompt, so the server keeps no sessions."""

from collections.abc import AsyncGenerator, Callable
from importlib.resources import files
from pathlib import PurePath
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.api import Model
from glassgpt.server.errors import ApiError
from glassgpt.server.explorer import bodies, views
from glassgpt.server.explorer.describing import describe
from glassgpt.server.explorer.prompts import window
from glassgpt.server.models import Served, Workers
from glassgpt.server.responses import EventStream, Json, Object
from glassgpt.server.worker import Worker

B = TypeVar("B", bound=bodies.PromptBody)

# Named here because Windows' own table may call a script plain text, which browsers refuse to run.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {file.name: file for file in files(__package__).joinpath("static").iterdir()}
# Only a notebook on the user's own machine may show the page in a frame.
NOTEBOOKS = "http://localhost:* http://127.0.0.1:* vscode-webview: vscode-file:"
HEADERS = {
    "Content-Security-Policy": f"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors {NOTEBOOKS}",
    "Cache-Control": "no-cache",
}

router = APIRouter()
_descriptions = WeakKeyDictionary[Worker, Object]()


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
    """Each model's sizes, and a stamp that changes when the model does."""
    return Json([await description(worker) for worker in workers.values()])


def add_view(name: str, view: Callable[[Model, B], Any], kind: type[B]) -> None:
    @router.post(f"/explorer/{name}", name=name, description=view.__doc__)
    async def route(body: kind, workers: Served) -> Json:  # type: ignore[valid-type]
        worker = await pick(body, workers)
        return Json(await worker.call(lambda: view(worker.model, body)))


add_view("inspect", views.inspect, bodies.InspectBody)
add_view("attention", views.attention, bodies.AttentionBody)
add_view("next", views.next_token, bodies.SamplingBody)
add_view("attribution", views.attribution, bodies.ContrastBody)
add_view("patch", views.patch, bodies.PatchBody)


@router.post("/explorer/continue", response_class=Response)
async def continue_text(body: bodies.SamplingBody, workers: Served) -> EventStream:
    """A continuation as server-sent events, one for each token, with its surprisal."""
    worker = await pick(body, workers)
    lm = worker.model
    stream = await worker.call(
        lambda: lm.prepare(window(lm, body)[0], body.sampling(), edits=body.edits(lm), alternatives=0)
    )

    async def tokens() -> AsyncGenerator[list[Any], None]:
        with worker.submit([stream]) as job:
            async for [update] in job:
                entries = enumerate(stream.logprobs[update.new], len(stream.prompt_ids) + update.new.start)
                yield [views.written(lm, entry, before) for before, entry in entries]

    return EventStream(tokens())


async def pick(body: bodies.PromptBody, workers: Workers) -> Worker:
    """A page may outlive its server. It must then not put a new model's numbers beside the old one's."""
    worker = workers.pick(body.model)
    if body.stamp not in (None, (await description(worker))["stamp"]):
        raise ApiError(409, f"{worker.name} is no longer the model that the page shows", "stamp", "model_changed")
    return worker


async def description(worker: Worker) -> Object:
    if worker not in _descriptions:
        _descriptions[worker] = await worker.call(lambda: describe(worker))
    return _descriptions[worker]
