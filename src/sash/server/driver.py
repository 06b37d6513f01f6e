"""The backend in this process: one thread that steps the engine for every job."""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

from sash.engine.core import Engine
from sash.engine.loading import AnyEngine
from sash.engine.request import EngineStats, Update
from sash.errors import SashError
from sash.server.errors import ApiError
from sash.server.job import Job

Deliver = Callable[[list[Update]], object]

# A step is as long as its chunk, and every stream waits for it.
CHUNK_SIZES = {"cpu": 128, "cuda": 2048}
_ORDERS_SECONDS = 0.1  # the most that adding and aborting may delay a step


class AsyncDriver:
    def __init__(self, engine: AnyEngine) -> None:
        self.engine = engine
        if isinstance(engine, Engine):
            with suppress(SashError):  # a request that needs it will be told why there is none
                engine.inputs.formats.warm_up()
        self._orders: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # None stops it
        self._deliver: dict[str, Deliver] = {}  # by request; only the thread touches it
        self._compiler = ThreadPoolExecutor(32, "grammar")
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    async def run(self, job: Job) -> AsyncGenerator[list[Update], None]:
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[list[Update]]()
        requests: list[Any] = await loop.run_in_executor(
            self._compiler, list, map(self.engine.validated, job.requests)
        )
        unfinished = {request.id for request in requests}

        def deliver(updates: list[Update]) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, updates)

        try:
            for request in requests:
                self._orders.put(partial(self._add, request, deliver))
            yield []
            while unfinished:
                for update in (updates := await inbox.get()):
                    if isinstance(update.error, SashError):
                        raise update.error
                    if update.error:
                        logging.getLogger(__name__).error("a request failed", exc_info=update.error)
                        raise ApiError(503, "the engine failed; the server's log has the cause")
                    if update.is_last:
                        unfinished.remove(update.request_id)
                yield updates
        finally:
            self._orders.put(partial(self._abort, unfinished))

    async def stats(self) -> dict[str, EngineStats]:
        return {"0": self.engine.stats()}

    async def healthy(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Waits for the step in progress, under which the interpreter must not exit."""
        self._orders.put(None)
        self._thread.join()
        self._compiler.shutdown(wait=False, cancel_futures=True)

    def _work(self) -> None:
        while True:
            until = monotonic() + _ORDERS_SECONDS
            while not self._deliver or (not self._orders.empty() and monotonic() < until):
                if (order := self._orders.get()) is None:
                    return
                if not self._deliver:  # it has been idle
                    until = monotonic() + _ORDERS_SECONDS
                order()
            try:
                self._route(self.engine.step())
            except Exception as error:
                self._route([Update(request_id, error=error) for request_id in self._deliver])

    def _add(self, request: Any, deliver: Deliver) -> None:
        self._deliver[request.id] = deliver
        try:
            self.engine.add(request)
        except Exception as error:
            self._route([Update(request.id, error=error)])

    def _abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._deliver.pop(request_id, None)
            self.engine.abort(request_id)

    def _route(self, updates: Sequence[Update]) -> None:
        by_job: dict[Deliver, list[Update]] = defaultdict(list)
        for update in updates:
            if deliver := self._deliver.get(update.request_id):
                by_job[deliver].append(update)
        self._abort([update.request_id for update in updates if update.is_last])
        for deliver, news in by_job.items():
            deliver(news)
