"""The backend in this process: one thread that runs the engine's steps for every job."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from sash.engine.intake import Intake
from sash.engine.llm import LLM
from sash.errors import SashError
from sash.kernels.paths import choose_device
from sash.server.backend import Delta, Job, Load, Unavailable
from sash.server.choices import Choice, prepare

Deliver = Callable[[list[Delta] | Exception], None]

# A step is as long as its chunk, and every stream waits for it.
_CHUNK_SIZES = {"cpu": 128, "cuda": 2048}

_log = logging.getLogger(__name__)


def load_backend(model: str, options: Mapping[str, Any]) -> "LocalBackend":
    if (chunk_size := options.get("chunk_size")) is None:
        chunk_size = _CHUNK_SIZES[choose_device(options.get("device", "auto")).type]
    llm = LLM(model, **{**options, "chunk_size": chunk_size})
    llm.intake.tokenizer("serving")
    return LocalBackend(llm)


class LocalBackend:
    def __init__(self, llm: LLM) -> None:
        self._llm, self._scheduler = llm, llm.scheduler
        # OpenAI's defaults: to sample, and for as long as there is room.
        defaults = replace(llm.intake.defaults, do_sample=True)
        self._intake = Intake(llm.runner, llm.tokenizer, defaults, llm.spec.positions)
        self._orders: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._open: dict[Deliver, list[Choice]] = {}  # only the thread touches this
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    async def run(self, job: Job) -> AsyncGenerator[list[Delta], None]:
        choices = await asyncio.to_thread(prepare, self._intake, job)
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[list[Delta] | Exception]()

        def deliver(news: list[Delta] | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        unfinished = len(choices)
        try:
            self._orders.put(partial(self._start, deliver, choices))
            yield []
            while unfinished:
                if isinstance(news := await inbox.get(), Exception):
                    raise news
                unfinished -= sum(delta.ending is not None for delta in news)
                yield news
        finally:
            self._orders.put(partial(self._drop, deliver))

    async def loads(self) -> dict[str, Load]:
        answer = Future[Load]()

        def tell() -> None:
            if answer.set_running_or_notify_cancel():
                answer.set_result(self._load())

        self._orders.put(tell)
        return {"0": await asyncio.wrap_future(answer)}

    def healthy(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Waits for the step in progress, under which the interpreter must not exit."""
        self._orders.put(partial(setattr, self, "_stopping", True))
        self._thread.join()

    def _work(self) -> None:
        while not self._stopping:
            if not self._open or not self._orders.empty():
                self._orders.get()()
                continue
            try:
                self._scheduler.advance()
                for deliver, choices in list(self._open.items()):
                    self._report(deliver, choices)
            except Exception:
                _log.exception("a step failed, and with it every open request")
                for deliver in list(self._open):
                    self._drop(deliver)
                    deliver(Unavailable("the engine failed; the server's log has the cause"))

    def _start(self, deliver: Deliver, choices: list[Choice]) -> None:
        self._open[deliver] = choices
        self._scheduler.submit([choice.reader.request for choice in choices])

    def _drop(self, deliver: Deliver) -> None:
        self._scheduler.cancel([choice.reader.request for choice in self._open.pop(deliver, ())])

    def _report(self, deliver: Deliver, choices: list[Choice]) -> None:
        try:
            news = [delta for choice in choices if (delta := choice.news())]
        except SashError as error:
            self._drop(deliver)
            return deliver(error)
        if news:
            deliver(news)
        self._scheduler.cancel([choice.reader.request for choice in choices if choice.reader.done])
        self._open[deliver] = [choice for choice in choices if not choice.reader.done]
        if not self._open[deliver]:
            del self._open[deliver]
        return None

    def _load(self) -> Load:
        cache, scheduler = self._llm.cache, self._scheduler
        pages = {page for trail in cache.trails.all for own in trail.pages for page in own.values()}
        retained = sum(cache.pool.page_bytes[page.kind] for page in pages)
        counts = len(scheduler.running), len(scheduler.waiting)
        return Load(*counts, cache.used_bytes, retained, cache.budget)
