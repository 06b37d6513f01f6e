"""The socket, and uvicorn on it."""

import signal
import socket
from collections.abc import Sequence
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from sash.errors import SashError

# Longer than clients and proxies keep an idle connection, so that it is they who close it.
_IDLE_SECONDS = 120
# A client that has stopped reading would keep its place in the queue, and hold up a shutdown.
_DEAF_SECONDS = 60


def bind(host: str, port: int, keys: Sequence[str]) -> socket.socket:
    """Takes the port before the model loads, but accepts nothing yet."""
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise SashError("an API key must be printable ASCII, without spaces, and not empty")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not keys and not ip_address(address[0]).is_loopback:
            raise SashError(
                f"{host} can be reached from other machines, so it needs an API key: "
                "give --api-key, or set SASH_API_KEY"
            )
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAF_SECONDS * 1000)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise SashError(f"cannot listen on {host}, port {port}: {error}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return (
        f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
    )


def make_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, and then until the running requests have finished."""
    server = make_server(app)
    # uvicorn raises the signal again once it is done, which must not skip the caller's clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])
