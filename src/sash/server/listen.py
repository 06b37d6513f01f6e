"""The socket, and uvicorn on it."""

import asyncio
import logging
import signal
import socket
from collections.abc import Sequence, Sized
from ipaddress import ip_address
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from sash.errors import SashError

# Longer than clients and proxies keep an idle connection, so that it is they who close it.
_IDLE_SECONDS = 120
# A client that has stopped reading would keep its place in the queue, and hold up a shutdown.
_DEAF_SECONDS = 60
_POLL_SECONDS = 0.1
_LAST_WORDS_SECONDS = 1.0  # for an interrupted request's error to reach its client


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


class Requests(Protocol):
    """What the server asks of `Service`, which is slow to import."""

    @property
    def running(self) -> Sized: ...
    def tick(self) -> None: ...
    def interrupt(self) -> None: ...


class Server(uvicorn.Server):
    """A first signal lets running requests finish, and a second ends them with an error."""

    def __init__(self, app: ASGIApp, requests: Requests) -> None:
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)
        self._requests, self._is_urgent = requests, False

    def handle_exit(self, *_: object) -> None:
        self._is_urgent, self.should_exit = self.should_exit, True

    async def on_tick(self, counter: int) -> bool:
        self._requests.tick()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self._requests.running):
            waited = f"{count} running request{'s' * (count > 1)}"
            logging.getLogger(__name__).info("waiting for %s; a second Ctrl-C ends them", waited)
        hurry = asyncio.create_task(self._hurry())
        await super().shutdown(sockets)
        hurry.cancel()

    async def _hurry(self) -> None:
        while not self._is_urgent:
            await asyncio.sleep(_POLL_SECONDS)
        self._requests.interrupt()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):  # clients that do not read or send
            connection.transport.abort()


def serve(app: ASGIApp, listener: socket.socket, requests: Requests) -> None:
    server = Server(app, requests)
    # They stay in place afterwards, so that no signal cuts the caller's clean-up short.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([listener])
