"""The routes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from sash.server.access_log import AccessLog
from sash.server.body import Body, Json
from sash.server.errors import ApiError, error_response
from sash.server.exchange import Exchange, Service
from sash.server.guard import Guard
from sash.server.models import NOT_EXACT_HEADER
from sash.server.protocols import ROUTES, Route

_SCHEMAS = "#/components/schemas/{model}"
_METHODS = dict.fromkeys(ROUTES, "POST") | dict.fromkeys(
    ["/v1/models", "/health", "/metrics", "/openapi.json"], "GET"
)
# As OpenRouter, vLLM and Anthropic name it.
_CONTEXT_KEYS = ("context_length", "max_model_len", "max_input_tokens")


def make_app(service: Service, keys: Sequence[str] = (), origins: Sequence[str] = ()) -> FastAPI:
    # No documentation pages, which would load scripts from elsewhere.
    app = FastAPI(title="Sash", version=version("sash"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, keys=keys)
    if origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[NOT_EXACT_HEADER, "retry-after"],
        )
    app.add_middleware(AccessLog, paths=_METHODS)
    created, served = int(time.time()), service.models

    def handler(route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return Exchange(service, route, await request.body(), request.scope["record"])

        return answer

    # A worker parses the body, so FastAPI sees only bytes, and must be told their schema.
    for path, route in ROUTES.items():
        app.post(path, name=path, openapi_extra=_takes(route.body))(handler(route))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(m.names[0]) for m in served.listed]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        loaded = served.loaded().get(listed := served.named(name))
        replicas = (await loaded.backend.stats()).values() if loaded else ()
        lengths = filter(None, (stats.context_length for stats in replicas))
        card = {"id": listed.names[0], "object": "model", "created": created, "owned_by": "sash"}
        length = min(lengths, default=listed.context_length)
        return card | {"loaded": bool(loaded)} | dict.fromkeys(_CONTEXT_KEYS, length)

    @app.get("/health")
    async def health() -> Json:
        if not all([await loaded.backend.healthy() for loaded in served.loaded().values()]):
            raise ApiError(503, "no engine is running")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        replicas = {
            (listed.names[0], replica): stats
            for listed, loaded in served.loaded().items()
            for replica, stats in (await loaded.backend.stats()).items()
        }
        return Response(service.metrics.exposition(replicas), media_type=CONTENT_TYPE_LATEST)

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    bodies = [(route.body, "validation") for route in ROUTES.values()]
    schemas = models_json_schema(bodies, ref_template=_SCHEMAS)[1]["$defs"]  # type: ignore[arg-type]
    app.openapi()["components"] = {"schemas": schemas}
    return app


def _takes(body: type[Body]) -> Json:
    content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=body.__name__)}}}
    return {"requestBody": {"required": True, "content": content}}


async def _error_response(request: Request, error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, HTTPException):
        routes = ", ".join(f"{method} {path}" for path, method in _METHODS.items())
        error = ApiError(error.status_code, f"{error.detail}; the routes are {routes}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client left before it had sent the body")  # nginx's status
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log has the cause")
    response = error_response(error, request.scope["path"])
    response.headers.update(headers or {})
    return response
