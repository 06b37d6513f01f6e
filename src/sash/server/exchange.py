"""One request's life on its connection: from the queue to the last byte, or to a hang-up."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from time import perf_counter

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sash.errors import PromptTooLong, SashError
from sash.server.access_log import Record
from sash.server.body import prepare
from sash.server.errors import ApiError, error_response, status_of
from sash.server.job import Backend, Job
from sash.server.metrics import Metrics
from sash.server.models import Loaded, Models
from sash.server.protocols import Route
from sash.server.reply import Reply

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the stream back
}
_OUTCOMES = {429: "overloaded", 503: "failed"}


class Service:
    """What all exchanges share. `max_queue` counts choices and images, from preparation on."""

    def __init__(self, models: Models, max_queue: int) -> None:
        self.models, self.max_queue, self.metrics = models, max_queue, Metrics()
        self.queued, self.keep_alive_seconds = 0, 5.0
        self.running: set[asyncio.Timeout] = set()  # one for each request that is being answered

    def tick(self) -> None:
        self.models.close_idle()

    def interrupt(self) -> None:
        """Ends every running request with an error."""
        while self.running:
            self.running.pop().reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as timeout:
                self.running.add(timeout)
                try:
                    yield
                finally:
                    self.running.discard(timeout)
        except TimeoutError:
            raise ApiError(503, "the server was stopped before this request had finished") from None


class Exchange(Response):
    """It chooses its status only once the backend has accepted or refused the job."""

    def __init__(self, service: Service, route: Route, data: bytes, record: Record) -> None:
        super().__init__()
        self._service, self._route, self._data, self._record = service, route, data, record
        self._slots, record.outcome = 0, "cancelled"
        self._streaming: Reply | None = None  # once the status has been sent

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
        models = self._service.models
        try:
            self._set_queue_slots(1)
            async with self._service.interruptible():
                listed = await models.asked_for(self._data)
                self._record.model = listed.names[0] if models.listed[1:] else ""
                async with models.using(listed) as model:
                    whole = await self._run(model, listed.names, scope["owner"], send)
                    headers = model.headers
            self._record.outcome = "completed"
            if self._streaming:
                return await _send(send, self._streaming.closing(), more=False)
            response = Response(whole, 200, headers, "application/json")
        except (SashError, ApiError) as error:
            self._record.outcome = _OUTCOMES.get(status_of(error), "refused")
            self._set_queue_slots(0)
            if self._streaming:
                return await _send(send, self._streaming.failure(error), more=False)
            response = error_response(error, scope["path"])
        return await response(scope, receive, send)

    async def _run(self, model: Loaded, names: Sequence[str], owner: str | None, send: Send) -> str:
        """Returns the whole response, unless it has streamed."""
        job = await model.workers.call(prepare, self._route.body, self._data, names, owner)
        self._data, record = b"", self._record
        if not (isinstance(job, Job) and self._route.reply):
            return str(job)
        # An image takes a place too, since its pixels may be megabytes where its file was tiny.
        self._set_queue_slots(len(job.requests) + job.images)
        record.left_out = job.left_out
        record.prompt_tokens = sum(request.prompt_tokens for request in job.requests[:: job.n])
        reply = self._route.reply(job, names[0], model.tokenizer, record.tokens)
        async with aclosing(self._events_by_step(model.backend, job, reply)) as steps:
            if job.stream:
                await self._stream(reply, steps, model.headers, send)
                return ""
            async for _ in steps:
                pass
        return reply.whole()

    def _set_queue_slots(self, slots: int) -> None:
        """A job larger than the whole queue may run alone."""
        service, others = self._service, self._service.queued - self._slots
        if slots > self._slots and others and others + slots > service.max_queue:
            message = f"the queue of {service.max_queue} sequences is full; try again"
            raise ApiError(429, message, "queue_full")
        service.queued, self._slots = others + slots, slots

    async def _events_by_step(
        self, backend: Backend, job: Job, reply: Reply
    ) -> AsyncGenerator[str, None]:
        """Feeds the reply, and yields the events of each step."""
        metrics, record = self._service.metrics, self._record
        since = record.arrived
        if job.overlong:
            raise job.overlong
        async with aclosing(backend.run(job)) as steps:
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

    async def _stream(
        self,
        reply: Reply,
        steps: AsyncGenerator[str, None],
        own_headers: dict[str, str],
        send: Send,
    ) -> None:
        overlong = None
        try:
            await anext(steps)  # the backend's acceptance
        except PromptTooLong as error:
            if not reply.streams_overlong:
                raise
            overlong = error
        headers = Headers(_STREAM_HEADERS | own_headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streaming = reply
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
        finally:
            pulse.cancel()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send(send: Send, text: str, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
