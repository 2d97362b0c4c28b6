"""Routes that describe the server."""

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from glassgpt.server.models import Served
from glassgpt.server.responses import Object
from glassgpt.server.worker import Worker

router = APIRouter()


@router.get("/health")
async def health() -> dict[str, str]:
    """Answers once the models are loaded and warm."""
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Counters and gauges for Prometheus."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(workers: Served) -> Object:
    return {"object": "list", "data": [describe(worker) for worker in workers.values()]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, workers: Served) -> Object:
    return describe(workers.pick(name)) if name else await list_models(workers)


def describe(worker: Worker) -> Object:
    return {
        "id": worker.name,
        "object": "model",
        "created": worker.created,
        "owned_by": "glassgpt",
        "context_length": worker.model.context,
        "chat": worker.can_chat,
    }
