"""Processes that do work on a client's input, so that it can neither stall nor crash the server.

The standard library's pool cannot kill one call. Pebble's can, but it starts all its workers at
once, and each holds a tokenizer of up to 400 MB.
"""

import asyncio
import logging
import pickle
import resource
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from time import monotonic
from typing import Any

from sash.errors import SashError
from sash.server.errors import ApiError

MAX_SECONDS, MAX_BYTES, MAX_WORKERS = 30.0, 2 << 30, 4
# A new worker must read the tokenizer, so neither of these is done at once.
_GROW_AFTER_SECONDS = _KILL_ABANDONED_AFTER_SECONDS = 0.5


class Workers:
    """Each process holds a copy of `state`, the first argument of every call. Each has a thread
    here, which alone talks to it and kills it, and then starts another."""

    def __init__(self, state: object, most: int = MAX_WORKERS) -> None:
        self._state, self._closed, self._most = pickle.dumps(state), False, most
        self._calls: SimpleQueue[tuple[object, Future[Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._ready: set[subprocess.Popen[bytes]] = set()
        self._grow()

    async def call[T](self, function: Callable[..., T], *arguments: object) -> T:
        self._calls.put(((function, arguments), future := Future[T]()))
        answer = asyncio.wrap_future(future)
        try:
            while not (await asyncio.wait([answer], timeout=_GROW_AFTER_SECONDS))[0]:
                if not self._calls.empty() and len(self._ready) == len(self._threads) < self._most:
                    self._grow()
            return answer.result()
        finally:
            answer.cancel()

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join()

    def _grow(self) -> None:
        self._threads.append(threading.Thread(target=self._keep_one, name="worker", daemon=True))
        self._threads[-1].start()

    def _keep_one(self) -> None:
        while not self._closed:
            try:
                self._run_process()
            except (OSError, EOFError):
                logging.getLogger(__name__).exception("a worker process could not start")
                if call := self._calls.get():
                    _settle(call[1], ApiError(503, "no worker could start; see the server's log"))

    def _run_process(self) -> None:
        ours, theirs = Pipe()
        # In its own session it misses the terminal's Ctrl-C, after which requests must still end.
        # Its errors go unseen, since a crash report may quote a client's text.
        command = [sys.executable, "-P", "-m", __name__]
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL, start_new_session=True
            )
        with ours, process:
            try:
                ours.send_bytes(self._state)
                ours.recv()
                self._ready.add(process)
                while call := self._calls.get():
                    if ours.poll():  # it died while it was idle
                        self._calls.put(call)
                        return
                    if not call[1].cancelled() and not _ask(ours, *call):
                        return
            finally:
                self._ready.discard(process)
                process.kill()


def _ask(worker: Connection, call: object, future: Future[Any]) -> bool:
    """Whether the worker answered in time."""
    deadline = monotonic() + MAX_SECONDS
    with suppress(OSError, EOFError):
        worker.send(call)
        while monotonic() < deadline:
            if worker.poll(0.05):
                _settle(future, worker.recv())
                return True
            if future.cancelled():
                deadline = min(deadline, monotonic() + _KILL_ABANDONED_AFTER_SECONDS)
    limits = f"{MAX_SECONDS:g} seconds and {MAX_BYTES >> 30} GiB"
    _settle(future, SashError(f"the request could not be prepared within the limits, {limits}"))
    return False


def _settle(future: Future[Any], answer: object) -> None:
    with suppress(InvalidStateError):  # its client has left
        future.set_exception(answer) if isinstance(answer, Exception) else future.set_result(answer)


def _serve(server: Connection) -> None:
    """Ends when the server does, or when memory runs out."""
    state = server.recv()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    server.send("ready")
    while True:
        signal.alarm(0)
        function, arguments = server.recv()
        signal.alarm(2 * int(MAX_SECONDS))  # in case the server is killed meanwhile
        try:
            server.send(function(state, *arguments))
        except (SashError, ApiError) as error:
            server.send(error)
        except MemoryError:
            return
        except Exception as error:  # its message may quote a client's text
            frames = "".join(traceback.format_tb(error.__traceback__))
            server.send(RuntimeError(f"{type(error).__name__} in a worker\n{frames}"))


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()))
