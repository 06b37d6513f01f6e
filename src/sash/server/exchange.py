"""One request's life on its connection: from the queue to the last byte, or to a hang-up."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from time import perf_counter

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sash.errors import SashError
from sash.server.backend import Backend, Delta, Job, Unavailable
from sash.server.guard import error_response
from sash.server.metrics import Metrics
from sash.server.replies import Json, Reply, error_body

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


@dataclass
class Service:
    backend: Backend
    model: str
    max_queue: int  # choices that are running or waiting
    keep_alive_seconds: float = 5.0
    open_choices: int = 0
    metrics: Metrics = field(default_factory=Metrics)


class Exchange(Response):
    """It chooses its status only once the backend has accepted or refused the job."""

    def __init__(self, service: Service, job: Job, reply: Reply, stream: bool, usage: bool) -> None:
        super().__init__()
        self._service, self._job, self._reply = service, job, reply
        self._streams, self._streams_usage = stream, usage
        self._outcome = "cancelled"
        self._started, self._places = False, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, reply, choices = self._service, self._reply, self._job.choices
        if service.open_choices and service.open_choices + choices > service.max_queue:
            service.metrics.requests.labels("overloaded").inc()
            message = f"the queue of {service.max_queue} sequences is full; try again"
            refusal = error_response(429, message, "queue_full", headers={"Retry-After": "1"})
            return await refusal(scope, receive, send)

        service.open_choices += choices
        self._places = choices
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._answer(scope, receive, send))]
                tasks.append(group.create_task(_hang_up(receive)))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        finally:
            self._leave_queue()
            service.metrics.requests.labels(self._outcome).inc()
            for kind in ("prompt", "cached", "completion"):
                service.metrics.tokens.labels(kind).inc(getattr(reply, f"{kind}_tokens"))
        return None

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._steps()) as steps:
                if self._streams:
                    return await self._stream(steps, send)
                async for deltas in steps:
                    for delta in deltas:
                        self._reply.gather(delta)
            response = Response(json.dumps(self._reply.whole()), media_type="application/json")
            self._outcome = "completed"
        except (SashError, Unavailable) as error:
            status, self._outcome = (
                (400, "refused") if isinstance(error, SashError) else (503, "failed")
            )
            if self._started:
                return await _send(send, _event(error_body(status, str(error))), more=False)
            response = error_response(status, str(error))
        return await response(scope, receive, send)

    async def _steps(self) -> AsyncGenerator[list[Delta], None]:
        metrics, since = self._service.metrics, perf_counter()
        histogram = metrics.first_token
        async with aclosing(self._service.backend.run(self._job)) as steps:
            async for deltas in steps:
                for delta in deltas:
                    self._reply.count(delta)
                if deltas:
                    histogram.observe(perf_counter() - since)
                    histogram, since = metrics.next_token, perf_counter()
                if self._reply.finished:
                    self._leave_queue()  # before the client hears, since it may come straight back
                yield deltas

    def _leave_queue(self) -> None:
        self._service.open_choices -= self._places
        self._places = 0

    async def _stream(self, steps: AsyncGenerator[list[Delta], None], send: Send) -> None:
        reply = self._reply
        await anext(steps)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._started = True
        await _send(send, "".join(map(_event, reply.opening())))
        last_sent = perf_counter()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(self._service.keep_alive_seconds / 2)
                if perf_counter() - last_sent >= self._service.keep_alive_seconds / 2:
                    await _send(send, ": keep-alive\n\n")

        pulse = asyncio.create_task(keep_alive())
        try:
            async for deltas in steps:
                if chunks := [chunk for delta in deltas if (chunk := reply.chunk(delta))]:
                    await _send(send, "".join(map(_event, chunks)))
                    last_sent = perf_counter()
        finally:
            pulse.cancel()
        self._outcome = "completed"
        usage = _event(reply.usage_chunk()) if self._streams_usage else ""
        await _send(send, f"{usage}data: [DONE]\n\n", more=False)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(data: Json) -> str:
    # In ASCII, since some clients split lines at U+2028 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _send(send: Send, text: str, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
