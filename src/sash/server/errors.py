"""Errors, in OpenAI's shape and in Anthropic's."""

import json
from typing import Any

from starlette.responses import Response

from sash.errors import PromptTooLong, SashError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """It can be pickled. A `SashError` stands for one with the status 400."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(status, message, code, param)
        self.status, self.message, self.code, self.param = status, message, code, param


Refusal = SashError | ApiError


def status_of(error: Refusal) -> int:
    return error.status if isinstance(error, ApiError) else 400


def openai_error(error: Refusal) -> dict[str, Any]:
    if isinstance(error, PromptTooLong):  # agents look for these words, and then shorten the prompt
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your messages "
            f"resulted in {error.length} tokens. Please reduce the length of the messages. "
            f"({error})"
        )
        error = ApiError(400, message, "context_length_exceeded")
    elif isinstance(error, SashError):
        error = ApiError(400, str(error))
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: Refusal) -> dict[str, Any]:
    message = error.message if isinstance(error, ApiError) else str(error)
    if isinstance(error, PromptTooLong):
        message = f"prompt is too long: {error.length} tokens > {error.limit} maximum ({error})"
    status = status_of(error)
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: Refusal, path: str) -> Response:
    """In the shape of the protocol that the path belongs to."""
    shape = anthropic_error if path.startswith("/v1/messages") else openai_error
    status = status_of(error)
    return Response(json.dumps(shape(error)), status, _HEADERS.get(status), "application/json")
