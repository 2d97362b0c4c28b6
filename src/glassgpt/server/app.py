"""The ASGI app: the routes, behind the guards."""

from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from glassgpt import __version__
from glassgpt.api import Model
from glassgpt.errors import GlassGPTError
from glassgpt.server import chat, completions, explorer, status, tokens
from glassgpt.server.errors import ApiError, explain
from glassgpt.server.exchange import Traffic
from glassgpt.server.guards import Guards
from glassgpt.server.metrics import Metrics
from glassgpt.server.models import Workers
from glassgpt.server.settings import Settings
from glassgpt.server.worker import Worker


def create_app(models: Mapping[str, Model], settings: Settings) -> FastAPI:
    """An app for models by the names that clients call them. The first is the default."""
    check_models(models)
    metrics, traffic = Metrics(), Traffic()
    metrics.reserved.set_function(lambda: traffic.responses.size - traffic.responses.free)
    workers = Workers({name: Worker(name, model, settings.max_queue, metrics) for name, model in models.items()})

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            for worker in workers.values():
                stack.enter_context(worker.started())
            yield

    app = FastAPI(
        title="glassgpt",
        version=__version__,
        lifespan=lifespan,
        responses={"4XX": {"description": 'A refusal: {"error": {"message", "type", "param", "code"}}'}},
        docs_url=None,  # these two pages load their scripts from another site
        redoc_url=None,
    )
    app.state.workers, app.state.traffic, app.state.metrics = workers, traffic, metrics
    app.add_middleware(Guards, settings, traffic, metrics)
    for kind in (ApiError, GlassGPTError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, refuse)
    for module in (completions, chat, tokens, status, explorer):
        app.include_router(module.router)
    return app


def check_models(models: Mapping[str, Model]) -> None:
    example = '{"gpt2": glassgpt.load("gpt2")}'
    if not (isinstance(models, Mapping) and models):
        raise GlassGPTError(f"`models` must be a dict of names and loaded models, such as {example}")
    for name, model in models.items():
        if not (isinstance(name, str) and isinstance(model, Model)):
            raise GlassGPTError(f"the entry {name!r} of `models` must be a string and a loaded model, as in {example}")
        if model.config.labels:
            raise GlassGPTError(f"{name} is a classifier, and the server runs models that write text; use classify")


async def refuse(request: Request, error: Exception) -> Response:
    return explain(error).response()
