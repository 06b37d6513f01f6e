"""The routes."""

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from sash.errors import SashError
from sash.server.exchange import Exchange, Service
from sash.server.guard import Guard, error_response
from sash.server.replies import ChatReply, CompletionReply, Json, Reply
from sash.server.requests import ChatBody, CompletionBody


def make_app(service: Service, keys: Sequence[str] = ()) -> FastAPI:
    # No documentation pages, which would load scripts from elsewhere.
    app = FastAPI(title="Sash", version=version("sash"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, keys=keys)
    card = {"id": service.model, "object": "model", "created": int(time.time()), "owned_by": "sash"}

    def unknown_model(name: str | None) -> Response | None:
        if name in (None, "", service.model):
            return None
        message = f"there is no such model; this server has {service.model}"
        return error_response(404, message, "model_not_found", "model")

    def answer(request: Request, body: ChatBody | CompletionBody, kind: type[Reply]) -> Response:
        if refusal := unknown_model(body.model):
            return refusal
        owners = json.dumps([request.scope["owner"], body.cache_salt or ""])
        job = body.job(hashlib.sha256(owners.encode()).hexdigest())
        usage = bool(body.stream_options and body.stream_options.include_usage)
        return Exchange(service, job, kind(job, service.model), bool(body.stream), usage)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request, body: ChatBody) -> Response:
        return answer(request, body, ChatReply)

    @app.post("/v1/completions")
    async def completions(request: Request, body: CompletionBody) -> Response:
        return answer(request, body, CompletionReply)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return unknown_model(name) or JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if await asyncio.to_thread(service.backend.healthy):
            return JSONResponse({"status": "ok"})
        return error_response(503, "no engine is running")

    @app.get("/metrics")
    async def metrics() -> Response:
        text = service.metrics.exposition(await service.backend.loads())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(SashError)
    async def refused(_: Request, error: SashError) -> Response:
        return error_response(400, str(error))

    @app.exception_handler(HTTPException)
    async def unroutable(_: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        # Of a union's branches, the one that got furthest is the one that was meant.
        fault = max(error.errors(), key=lambda own: len(own["loc"]))
        if fault["type"] == "json_invalid":
            return error_response(400, f"the body is not JSON: {fault['ctx']['error']}")
        steps = [str(step) for step in fault["loc"][1:] if step not in ("str", "int")]
        param = ".".join(step for step in steps if step.replace("_", "").isalnum())[:200] or None
        return error_response(400, f"{param or 'the body'}: {fault['msg']}", param=param)

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return error_response(500, "the server failed; its log has the cause")

    return app
