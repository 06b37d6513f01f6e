"""The routes."""

import time
from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from sash.server.body import Body, Json, check_model
from sash.server.chat import ChatBody, ChatReply
from sash.server.completions import CompletionBody, CompletionReply
from sash.server.errors import ApiError
from sash.server.exchange import Exchange, Service
from sash.server.guard import Guard

_SCHEMAS = "#/components/schemas/{model}"


def make_app(service: Service, keys: Sequence[str] = ()) -> FastAPI:
    # No documentation pages, which would load scripts from elsewhere.
    app = FastAPI(title="Sash", version=version("sash"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, keys=keys)
    card = {"id": service.model, "object": "model", "created": int(time.time()), "owned_by": "sash"}

    # A worker parses the body, so FastAPI sees only bytes, and must be told their schema.
    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat_completions(request: Request) -> Response:
        return Exchange(service, await request.body(), ChatBody, ChatReply)

    @app.post("/v1/completions", openapi_extra=_takes(CompletionBody))
    async def completions(request: Request) -> Response:
        return Exchange(service, await request.body(), CompletionBody, CompletionReply)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(name, service.model)
        return card

    @app.get("/health")
    async def health() -> Json:
        if not await service.backend.healthy():
            raise ApiError(503, "no engine is running")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = service.metrics.exposition(await service.backend.stats())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    bodies = [(body, "validation") for body in (ChatBody, CompletionBody)]
    schemas = models_json_schema(bodies, ref_template=_SCHEMAS)[1]["$defs"]  # type: ignore[arg-type]
    app.openapi()["components"] = {"schemas": schemas}
    return app


def _takes(body: type[Body]) -> Json:
    content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=body.__name__)}}}
    return {"requestBody": {"required": True, "content": content}}


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log has the cause")
    return error.response()
