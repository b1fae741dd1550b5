from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvlens.app.answers import Json, json_response
from kvlens.app.service import Call, Service

router = APIRouter(tags=["Server"])


@router.get("/health")
async def health(http: Request) -> Response:
    """200, unless the engine has stopped, or has work and makes no progress."""
    Call(http).service.engine.check_progress()
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    """Prometheus metrics."""
    registry = Call(http).service.metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(http: Request) -> Response:
    return json_response({"object": "list", "data": [_card(Call(http).service)]})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, http: Request) -> Response:
    service = Call(http).service
    service.check_model(name)
    return json_response(_card(service))


def _card(service: Service) -> Json:
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "kvlens",
        "max_model_len": service.engine.info.max_tokens,
    }
