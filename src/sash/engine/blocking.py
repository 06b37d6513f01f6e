"""Drives an engine with no thread of its own: whichever caller waits runs the next step for all."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial

from sash.engine.core import Engine
from sash.engine.request import Update, ValidRequest
from sash.errors import SashError

# Python's locks are not fair, so a caller that waits for one looks at its inbox this often.
_POLL_SECONDS = 0.005


class BlockingDriver:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inboxes: dict[str, deque[Update]] = {}  # by request
        self._orders: deque[Callable[[], object]] = deque()  # for the holder of the lock
        self._lock = threading.RLock()  # which, unlike a Lock, only its holder can release
        self._holder: int | None = None  # the thread that is inside the engine

    def run(self, requests: Sequence[ValidRequest]) -> Generator[Update, None, None]:
        """Yields their updates. However it ends, those that have not finished are aborted."""
        inbox, unfinished = deque[Update](), {request.id for request in requests}
        try:
            self._inboxes.update(dict.fromkeys(unfinished, inbox))
            self._orders.extend([partial(self._add, request) for request in requests])
            while unfinished:
                if not inbox:
                    self._locked(partial(self._step, inbox), _POLL_SECONDS)
                elif (update := inbox.popleft()).request_id in unfinished:
                    if update.is_last:
                        unfinished.remove(update.request_id)
                    yield update
        finally:
            self._orders.extend([partial(self._abort, id) for id in unfinished])
            for request in requests:
                self._inboxes.pop(request.id, None)
            # The garbage collector may close a dropped stream in the middle of this thread's step.
            if self._orders and self._holder is None:
                self._locked(lambda: None, 0)

    def between_steps[T](self, action: Callable[[], T]) -> T:
        return self._locked(action, -1)[0]

    def _locked[T](self, action: Callable[[], T], timeout: float) -> list[T]:
        """Carries out the orders and the action, and gives its result, unless the wait times out.

        The release is inside the `try`, since Ctrl-C may strike at any line, a `finally` included.
        """
        results = []
        try:
            if self._lock.acquire(timeout=timeout):
                self._holder = threading.get_ident()
                while self._orders:
                    self._orders[0]()  # it stays in line until it is done
                    self._orders.popleft()
                results.append(action())
                self._holder = None
                self._lock.release()
        except BaseException:
            if self._holder == threading.get_ident():
                self._holder = None
            with suppress(RuntimeError):  # this thread does not hold it
                self._lock.release()
            raise
        return results

    def _add(self, request: ValidRequest) -> None:
        """It may be called twice, if the first call is interrupted, and in any caller's thread."""
        try:
            self._engine.abort(request.id)
            self._engine.add(request)
        except Exception as error:
            self._deliver(Update(request.id, error=error))

    def _abort(self, request_id: str) -> None:
        self._engine.abort(request_id)  # looked up only now, since the engine may have closed

    def _step(self, inbox: deque[Update]) -> None:
        if inbox:  # another thread's step has just filled it
            return
        undelivered: deque[Update] = deque()
        try:
            undelivered += self._engine.step()
            while undelivered:
                self._deliver(undelivered[0])
                undelivered.popleft()
        except BaseException:
            error = SashError("the engine was interrupted during this request")
            for update in undelivered:  # the first may or may not have arrived
                self._orders.append(partial(self._abort, update.request_id))
                self._deliver(Update(update.request_id, error=error))
            raise

    def _deliver(self, update: Update) -> None:
        if (inbox := self._inboxes.get(update.request_id)) is not None:
            inbox.append(update)
