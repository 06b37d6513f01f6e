"""The models behind one port. Each loads on first use, and is closed when its room is needed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from time import monotonic

from sash.engine.loading import AnyInputs
from sash.errors import SashError
from sash.server.body import check_model, parse_json
from sash.server.errors import ApiError
from sash.server.job import Backend
from sash.server.workers import MAX_WORKERS, Workers
from sash.system.machine import free_memory, return_freed_memory

NOT_EXACT_HEADER = "sash-not-exact"
# So long may a load wait for some model to fall idle. Then one takes no new requests until it is.
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.02

_log = logging.getLogger(__name__)


class Loaded:
    """A model that can answer. Closing it also closes what is on its `stack`."""

    def __init__(
        self,
        backend: Backend,
        inputs: AnyInputs,
        lossy: Sequence[str],
        stack: ExitStack,
        workers: int = MAX_WORKERS,
    ) -> None:
        self.backend, self.tokenizer = backend, inputs.require_tokenizer("serving")
        self.lossy, self.headers = lossy, {NOT_EXACT_HEADER: ", ".join(lossy)} if lossy else {}
        self.workers = stack.enter_context(closing(Workers(inputs.for_server(), workers)))
        self.close = stack.pop_all().close


@dataclass(frozen=True, eq=False)
class Listed:
    """A model that the command named. Replies give the first of its names."""

    names: Sequence[str]
    load: Callable[[], Loaded]
    size: int = 0  # the most bytes that it takes
    weight_bytes: int = 0  # of those, what it takes at once of this machine's memory
    context_length: int | None = None  # as its config has it


@dataclass(eq=False)
class _Stay:
    """One stay of a model in memory, from the first request that asks for it."""

    model: Listed
    loaded: Loaded | None = None
    failure: str = ""
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it has one of those two
    users: int = 0  # requests that have it, or wait for it
    last_used: float = field(default_factory=monotonic)


class Models:
    """Loads the first, which is the default. All else happens on the event loop."""

    def __init__(
        self, listed: Sequence[Listed], memory: int | None = None, idle_seconds: float | None = None
    ) -> None:
        self.listed, self._memory, self._idle_seconds = listed, memory, idle_seconds
        self._by_name = {name: model for model in reversed(listed) for name in model.names}
        self._by_name |= {model.names[0]: model for model in listed}
        first = _Stay(listed[0], listed[0].load())
        first.settled.set()
        self._resident = [first]
        self._taking = {first.model: first}  # the stays that new requests join
        self._turn = asyncio.Lock()  # to load or close a model, in the order of asking
        self._tasks: set[asyncio.Task[None]] = set()
        self._name_readers = Workers(None, 1) if listed[1:] else None
        self._loader = ThreadPoolExecutor(1, "loader")  # not the loop's, which it would wait for
        self.is_loading = False

    def named(self, name: str | None) -> Listed:
        check_model(name, list(self._by_name), [model.names[0] for model in self.listed])
        return self._by_name[name] if name else self.listed[0]

    async def asked_for(self, body: bytes) -> Listed:
        """With one model, the name is checked with the rest of the body."""
        readers = self._name_readers
        return self.named(await readers.call(_name_in, body) if readers else None)

    def loaded(self) -> dict[Listed, Loaded]:
        return {stay.model: stay.loaded for stay in self._resident if stay.loaded}

    @asynccontextmanager
    async def using(self, model: Listed) -> AsyncIterator[Loaded]:
        """The model stays loaded inside the block."""
        if (stay := self._taking.get(model)) is None:
            stay = self._taking[model] = _Stay(model)
            self._start(self._load(stay))
        stay.users += 1
        try:
            await stay.settled.wait()
            if stay.loaded is None:
                raise ApiError(503, f"{model.names[0]} could not be loaded: {stay.failure}")
            yield stay.loaded
        finally:
            stay.users, stay.last_used = stay.users - 1, monotonic()

    def close_idle(self) -> None:
        """To be called often."""
        if not self._tasks and any(map(self._has_expired, self._resident)):
            self._start(self._close_expired())

    def close(self) -> None:
        for loaded in self.loaded().values():
            loaded.close()
        if self._name_readers:
            self._name_readers.close()

    async def _in_thread[T](self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._loader.submit(work))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, stay: _Stay) -> None:
        name = stay.model.names[0]
        async with self._turn:
            until = monotonic() + _PATIENCE_SECONDS
            while stay.users and self._resident and not self._has_room(stay.model):
                leaving = min(self._resident, key=lambda other: (other.users > 0, other.last_used))
                if leaving.users and monotonic() < until:
                    await asyncio.sleep(_POLL_SECONDS)
                else:
                    await self._unload(leaving, f"to make room for {name}")
            started, self.is_loading = monotonic(), bool(stay.users)  # or its clients have left
            try:
                stay.loaded = await self._in_thread(stay.model.load) if stay.users else None
            except Exception as error:
                is_refusal = isinstance(error, SashError)
                stay.failure = str(error) if is_refusal else "the server's log has the cause"
                _log.error("could not load %s: %s", name, error, exc_info=not is_refusal)
            self.is_loading, stay.last_used = False, monotonic()
            if stay.loaded:
                self._resident.append(stay)
                lossy = stay.loaded.lossy and f" | not exact: {', '.join(stay.loaded.lossy)}"
                _log.info("loaded %s in %.1f s%s", name, monotonic() - started, lossy or "")
            else:
                del self._taking[stay.model]
            stay.settled.set()

    def _has_room(self, model: Listed) -> bool:
        """Within the budget, and on the machine, whose other programs may have grown."""
        taken = sum(stay.model.size for stay in self._resident)
        fits = self._memory is None or taken + model.size <= self._memory
        return fits and model.weight_bytes <= free_memory()

    def _has_expired(self, stay: _Stay) -> bool:
        limit = self._idle_seconds
        return limit is not None and not stay.users and monotonic() - stay.last_used > limit

    async def _close_expired(self) -> None:
        async with self._turn:
            while stay := next(filter(self._has_expired, self._resident), None):
                await self._unload(stay, "which was idle")

    async def _unload(self, stay: _Stay, why: str) -> None:
        """Its requests run to their end, and new ones for its model wait for another stay."""
        del self._taking[stay.model]
        while stay.users:
            await asyncio.sleep(_POLL_SECONDS)
        self._resident.remove(stay)
        loaded, stay.loaded = stay.loaded, None
        assert loaded
        await self._in_thread(loaded.close)
        del loaded
        return_freed_memory()
        _log.info("closed %s, %s", stay.model.names[0], why)


def _name_in(_: None, body: bytes) -> str | None:
    """It runs in a worker process. A name that is no text is refused with the rest of the body."""
    match parse_json(body):
        case {"model": str(name)}:
            return name
    return None
