"""One log line for each request. Of what the client wrote, it holds only an unknown path."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from http import HTTPMethod
from time import perf_counter
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_POLLED = ("/health", "/metrics")  # logged only when they fail


@dataclass
class Record:
    """What is known of one request. It is in the scope, under "record"."""

    arrived: float = field(default_factory=perf_counter)
    status: int | None = None  # None if the client left before it had one
    outcome: str = ""  # of a request for the engine
    tokens: Counter[str] = field(default_factory=Counter)
    prompt_tokens: int = 0  # for a request that ends before its usage is known
    first_token_seconds: float | None = None
    left_out: str = ""
    model: str = ""  # if the server has several

    def __str__(self) -> str:
        parts = [f"{self.status or '-'} {self.outcome}".rstrip(), *filter(None, [self.model])]
        if self.tokens["prompt"]:  # known once a choice has finished
            parts += ["{prompt:,} prompt tokens ({cached:,} cached)".format_map(self.tokens)]
        elif self.prompt_tokens:
            parts += [f"{self.prompt_tokens:,} prompt tokens"]
        if self.first_token_seconds is not None:
            new = self.tokens["completion"]
            parts += [f"{new:,} new, the first after {self.first_token_seconds:.3f} s"]
        if self.left_out:
            parts += [f"without the tool {self.left_out}"]
        return " | ".join([*parts, f"{perf_counter() - self.arrived:.3f} s in all"])


class AccessLog:
    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        self._app, self._paths = app, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = Record()

        async def noting_status(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        except Exception:
            record.status = record.status or 500
            raise
        finally:
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "?"
            route = getattr(scope.get("route"), "path", None) or quote(scope["path"][:200])
            path = scope["path"] if scope["path"] in self._paths else route
            if not (path in _POLLED and record.status == 200):
                logging.getLogger(__name__).info("%s %s %s", method, path, str(record))
