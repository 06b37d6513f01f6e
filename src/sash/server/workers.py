"""Processes that do work on a client's input, so that it can neither stall nor crash the server."""

import asyncio
import os
import pickle
import resource
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from sash.errors import SashError
from sash.server.errors import ApiError

T = TypeVar("T")
Worker = subprocess.Popen[bytes]

MAX_SECONDS = 30.0
MAX_BYTES = 2 << 30
_MAX_WORKERS = 4
# A new worker must read the tokenizer. So one is added, or one whose client has left is killed,
# only after this wait.
_PATIENCE_SECONDS = 0.5


class Workers:
    """Each holds a copy of `state`, which is the first argument of every call."""

    def __init__(self, state: object) -> None:
        self._state, self._threads = pickle.dumps(state), ThreadPoolExecutor(_MAX_WORKERS, "worker")
        self._all: list[Worker] = []
        self._idle = asyncio.LifoQueue[Worker]()
        self._idle.put_nowait(self._start())

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        loop, worker = asyncio.get_running_loop(), await self._take()
        answer = loop.run_in_executor(self._threads, _ask, worker, (function, arguments))
        timers = [loop.call_later(MAX_SECONDS, worker.kill)]

        def release(_: object) -> None:
            for timer in timers:
                timer.cancel()
            self._idle.put_nowait(worker)

        answer.add_done_callback(release)
        try:
            result: T | Exception = await asyncio.shield(answer)
        finally:
            if not answer.done():
                timers.append(loop.call_later(_PATIENCE_SECONDS, worker.kill))
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        while self._all:
            self._stop(self._all[0])

    async def _take(self) -> Worker:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                worker = await self._idle.get()
        except TimeoutError:
            worker = self._start() if len(self._all) < _MAX_WORKERS else await self._idle.get()
        if worker.poll() is None:
            return worker
        self._stop(worker)
        return self._start()

    def _start(self) -> Worker:
        # The state goes as a file, so that nobody waits for the worker to read it. In its own
        # session the worker misses the terminal's Ctrl-C, after which requests must still finish.
        with os.fdopen(os.memfd_create("state"), "w+b") as state:
            state.write(self._state)
            state.seek(0)
            command = [sys.executable, "-P", "-m", __name__, str(state.fileno())]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            pipes["stderr"] = subprocess.DEVNULL  # a crash report may quote a client's text
            self._all.append(
                subprocess.Popen(
                    command, pass_fds=[state.fileno()], start_new_session=True, **pipes
                )
            )
        return self._all[-1]

    def _stop(self, worker: Worker) -> None:
        self._all.remove(worker)
        with suppress(OSError), worker:
            worker.kill()


def _ask(worker: Worker, call: object) -> Any:
    assert worker.stdin
    assert worker.stdout
    try:
        pickle.dump(call, worker.stdin)
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        worker.kill()
        worker.wait()
        limits = f"{MAX_SECONDS:g} seconds and {MAX_BYTES >> 30} GiB"
        return SashError(f"the request could not be prepared within the limits, {limits}")


def _serve() -> None:
    """Ends with the server, when its standard input does."""
    with os.fdopen(int(sys.argv[1]), "rb") as file:
        state = pickle.load(file)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = function(state, *arguments)
        except (SashError, ApiError) as error:
            answer = error
        except MemoryError:
            return
        except Exception as error:
            answer = RuntimeError(
                f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"
            )
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
