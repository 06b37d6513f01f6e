"""Who may reach the routes, and with how large a body."""

import hashlib
import hmac
from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sash.server.errors import ApiError, error_response

MAX_BODY_BYTES = 32 << 20  # a phone's photo is up to 20 MB, and a third more in base64
_TOO_LARGE = f"the body is larger than {MAX_BODY_BYTES:,} bytes"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """Leaves in the scope, under "owner", the digest of the key that the caller gave.

    A web page can send JSON to another origin only after a preflight, which is answered only for
    the origins that the command names. A page could still point its own name at this machine, so
    without a key the Host must be loopback.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests have one length, so comparing them does not even tell a key's.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            return await error_response(refusal, scope["path"])(scope, receive, send)
        return await self._app(scope, _bounded(receive), send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        scope["owner"] = self._owner(headers)
        if not self._digests:
            if not _is_loopback(_host_name(headers.get("host", ""))):
                return ApiError(403, "without an API key, the Host must be a loopback address")
        elif scope["owner"] is None and scope["path"] != "/health":
            return ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        if scope["method"] != "POST":
            return None
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return ApiError(415, "the Content-Type must be application/json")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return ApiError(413, _TOO_LARGE)
        return None

    def _owner(self, headers: Headers) -> str | None:
        """Not the key's place in the list, since a cache on disk outlives that list."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            given = hashlib.sha256(key.strip().encode("latin-1")).digest()
            if sum(hmac.compare_digest(given, digest) for digest in self._digests):
                return given.hex()
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _bounded(receive: Receive) -> Receive:
    """A chunked body states no length beforehand."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
            raise ApiError(413, _TOO_LARGE)
        return message

    return counting
