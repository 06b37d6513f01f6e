"""One request's life on its connection: from the queue to the last byte, or to a hang-up."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from time import perf_counter

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sash.engine.loading import AnyInputs
from sash.errors import PromptTooLong, SashError
from sash.server.access_log import Record
from sash.server.body import prepare
from sash.server.errors import ApiError, Refusal, error_response, status_of
from sash.server.job import Backend, Job
from sash.server.metrics import Metrics
from sash.server.protocols import Route
from sash.server.reply import Reply
from sash.server.workers import Workers

NOT_EXACT_HEADER = "sash-not-exact"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the stream back
}
_OUTCOMES = {429: "overloaded", 503: "failed"}


class Service:
    """What all exchanges share. `max_queue` counts choices from preparation to their end."""

    def __init__(
        self,
        backend: Backend,
        inputs: AnyInputs,
        model: str,
        max_queue: int,
        lossy: Sequence[str] = (),
    ) -> None:
        self.backend, self.model, self.max_queue = backend, model, max_queue
        self.tokenizer, self.metrics = inputs.require_tokenizer("serving"), Metrics()
        self.workers = Workers(inputs.for_server())
        self.headers = {NOT_EXACT_HEADER: ", ".join(lossy)} if lossy else {}
        self.queued, self.keep_alive_seconds = 0, 5.0

    def close(self) -> None:
        self.workers.close()


class Exchange(Response):
    """It chooses its status only once the backend has accepted or refused the job."""

    def __init__(self, service: Service, route: Route, data: bytes, record: Record) -> None:
        super().__init__()
        self._service, self._route, self._data, self._record = service, route, data, record
        self._slots, record.outcome = 0, "cancelled"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._answer(scope, receive, send))]
                tasks.append(group.create_task(_hang_up(receive)))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        except Exception:
            self._record.outcome = "failed"
            raise
        finally:
            self._set_queue_slots(0)
            self._service.metrics.requests.labels(self._record.outcome).inc()
            for kind in ("prompt", "cached", "completion", "drafted", "accepted"):
                self._service.metrics.tokens.labels(kind).inc(self._record.tokens[kind])

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, record = self._service, self._record
        try:
            self._set_queue_slots(1)
            prepared = await service.workers.call(
                prepare, self._route.body, self._data, service.model, scope["owner"]
            )
            self._data = b""
            if isinstance(prepared, Job) and self._route.reply:
                self._set_queue_slots(len(prepared.requests))
                record.left_out = prepared.left_out
                record.prompt_tokens = sum(
                    r.prompt_tokens for r in prepared.requests[:: prepared.n]
                )
                reply = self._route.reply(prepared, service.model, service.tokenizer, record.tokens)
                async with aclosing(self._events_by_step(prepared, reply)) as steps:
                    if prepared.stream:
                        return await self._stream(reply, steps, send)
                    async for _ in steps:
                        pass
                whole = reply.whole()
            else:
                whole = str(prepared)
            response, record.outcome = (
                Response(whole, 200, service.headers, "application/json"),
                "completed",
            )
        except (SashError, ApiError) as error:
            self._refuse(error)
            response = error_response(error, scope["path"])
        return await response(scope, receive, send)

    def _refuse(self, error: Refusal) -> None:
        self._record.outcome = _OUTCOMES.get(status_of(error), "refused")
        self._set_queue_slots(0)

    def _set_queue_slots(self, slots: int) -> None:
        """A job larger than the whole queue may run alone."""
        service, others = self._service, self._service.queued - self._slots
        if slots > self._slots and others and others + slots > service.max_queue:
            message = f"the queue of {service.max_queue} sequences is full; try again"
            raise ApiError(429, message, "queue_full")
        service.queued, self._slots = others + slots, slots

    async def _events_by_step(self, job: Job, reply: Reply) -> AsyncGenerator[str, None]:
        """Feeds the reply, and yields the events of each step."""
        metrics, record = self._service.metrics, self._record
        since = record.arrived
        if job.overlong:
            raise job.overlong
        async with aclosing(self._service.backend.run(job)) as steps:
            async for updates in steps:
                events = "".join(map(reply.add, updates))
                if any(update.tokens for update in updates):
                    waited, since = perf_counter() - since, perf_counter()
                    if record.first_token_seconds is None:
                        record.first_token_seconds = waited
                        metrics.first_token.observe(waited)
                    else:
                        metrics.next_token.observe(waited)
                if not reply.unfinished:
                    # Before the client hears, since it may come straight back.
                    self._set_queue_slots(0)
                yield events
                await asyncio.sleep(0)  # or a backlog of steps would keep the event loop

    async def _stream(self, reply: Reply, steps: AsyncGenerator[str, None], send: Send) -> None:
        overlong = None
        try:
            await anext(steps)  # the backend's acceptance
        except PromptTooLong as error:
            if not reply.streams_overlong:
                raise
            overlong = error
        headers = Headers(_STREAM_HEADERS | self._service.headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send(send, reply.opening())
        last_sent = perf_counter()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(self._service.keep_alive_seconds / 2)
                if perf_counter() - last_sent >= self._service.keep_alive_seconds / 2:
                    await _send(send, reply.keep_alive())

        pulse = asyncio.create_task(keep_alive())
        try:
            if overlong:
                raise overlong
            async for events in steps:
                if events:
                    await _send(send, events)
                    last_sent = perf_counter()
            self._record.outcome, last = "completed", reply.closing()
        except (SashError, ApiError) as error:
            self._refuse(error)
            last = reply.failure(error)
        finally:
            pulse.cancel()
        await _send(send, last, more=False)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send(send: Send, text: str, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
