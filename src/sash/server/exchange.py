"""One request's life on its connection: from the queue to the last byte, or to a hang-up."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from time import perf_counter

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sash.engine.inputs import InputProcessor
from sash.errors import SashError
from sash.server.body import Body, Json, prepare
from sash.server.errors import ApiError
from sash.server.job import Backend, Job
from sash.server.metrics import Metrics
from sash.server.reply import Reply
from sash.server.workers import Workers

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]
_OUTCOMES = {429: "overloaded", 503: "failed"}


class Service:
    """What all exchanges share. `max_queue` counts choices from preparation to their end."""

    def __init__(
        self, backend: Backend, inputs: InputProcessor, model: str, max_queue: int
    ) -> None:
        self.backend, self.model, self.max_queue = backend, model, max_queue
        self.tokenizer, self.metrics = inputs.require_tokenizer("serving"), Metrics()
        self.workers = Workers(inputs.with_openai_defaults())
        self.queued, self.keep_alive_seconds = 0, 5.0

    def close(self) -> None:
        self.workers.close()


class Exchange(Response):
    """It chooses its status only once the backend has accepted or refused the job."""

    def __init__(self, service: Service, data: bytes, body: type[Body], reply: type[Reply]) -> None:
        super().__init__()
        self._service, self._data, self._body_type, self._reply_type = service, data, body, reply
        self._outcome, self._tokens = "cancelled", Counter[str]()
        self._headers_sent, self._slots, self._arrived = False, 0, perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._answer(scope, receive, send))]
                tasks.append(group.create_task(_hang_up(receive)))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        except Exception:
            self._outcome = "failed"
            raise
        finally:
            self._set_queue_slots(0)
            self._service.metrics.requests.labels(self._outcome).inc()
            for kind in ("prompt", "cached", "completion", "drafted", "accepted"):
                self._service.metrics.tokens.labels(kind).inc(self._tokens[kind])

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            self._set_queue_slots(1)
            job = await service.workers.call(
                prepare, self._body_type, self._data, service.model, scope["owner"]
            )
            self._data = b""
            self._set_queue_slots(len(job.requests))
            reply = self._reply_type(job, service.model, service.tokenizer, self._tokens)
            async with aclosing(self._chunks_by_step(job, reply)) as steps:
                if job.stream:
                    return await self._stream(reply, steps, send)
                async for _ in steps:
                    pass
            response = Response(reply.whole(), media_type="application/json")
            self._outcome = "completed"
        except (SashError, ApiError) as cause:
            error = cause if isinstance(cause, ApiError) else ApiError(400, str(cause))
            self._outcome = _OUTCOMES.get(error.status, "refused")
            self._set_queue_slots(0)
            if self._headers_sent:
                return await _send(send, _events([error.body]), more=False)
            response = error.response()
        return await response(scope, receive, send)

    def _set_queue_slots(self, slots: int) -> None:
        """A job larger than the whole queue may run alone."""
        service, others = self._service, self._service.queued - self._slots
        if slots > self._slots and others and others + slots > service.max_queue:
            message = f"the queue of {service.max_queue} sequences is full; try again"
            raise ApiError(429, message, "queue_full")
        service.queued, self._slots = others + slots, slots

    async def _chunks_by_step(self, job: Job, reply: Reply) -> AsyncGenerator[list[Json], None]:
        """Feeds the reply, and yields the chunks of each step."""
        metrics, since = self._service.metrics, self._arrived
        histogram = metrics.first_token
        async with aclosing(self._service.backend.run(job)) as steps:
            async for updates in steps:
                chunks = list(filter(None, map(reply.add, updates)))
                if any(update.tokens for update in updates):
                    histogram.observe(perf_counter() - since)
                    histogram, since = metrics.next_token, perf_counter()
                if not reply.unfinished:
                    # Before the client hears, since it may come straight back.
                    self._set_queue_slots(0)
                yield chunks
                await asyncio.sleep(0)  # or a backlog of steps would keep the event loop

    async def _stream(
        self, reply: Reply, steps: AsyncGenerator[list[Json], None], send: Send
    ) -> None:
        await anext(steps)  # the backend's acceptance
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._headers_sent = True
        await _send(send, _events(reply.first_chunks()))
        last_sent = perf_counter()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(self._service.keep_alive_seconds / 2)
                if perf_counter() - last_sent >= self._service.keep_alive_seconds / 2:
                    await _send(send, ": keep-alive\n\n")

        pulse = asyncio.create_task(keep_alive())
        try:
            async for chunks in steps:
                if chunks:
                    await _send(send, _events(chunks))
                    last_sent = perf_counter()
        finally:
            pulse.cancel()
        self._outcome = "completed"
        await _send(send, f"{_events(reply.last_chunks())}data: [DONE]\n\n", more=False)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _events(chunks: Sequence[Json]) -> str:
    # In ASCII, since some clients split lines at U+2028 too.
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)


async def _send(send: Send, text: str, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
