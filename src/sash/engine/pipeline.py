"""Decode on a GPU, where the host prepares and queues the next step while this one runs.

The next step's tokens stay on the device, so it is queued before they are known. If one of them
ends its request, that request's row in the queued step is wasted, and its result is dropped.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from sash.cache.manager import CacheManager
from sash.engine.request import Update
from sash.engine.scheduler import Scheduler
from sash.engine.state import RequestState
from sash.engine.verify import Rows, append_tokens, with_finite_logits
from sash.model.logits import SampledLogits
from sash.model.step import Chunk

if TYPE_CHECKING:
    from sash.model.graphs import DecodeGraphs

Batch = dict[RequestState, Chunk]
Bookkeeping = Callable[[], AbstractContextManager[None]]  # for changes that must not be cut short


class _Queued(NamedTuple):
    batch: Batch
    wait: Callable[[], SampledLogits]


class Pipeline:
    """While a step is queued, no request starts or is preempted."""

    def __init__(self, graphs: "DecodeGraphs", cache: CacheManager) -> None:
        self._graphs, self._cache = graphs, cache
        self._queued = deque[_Queued]()  # one step, or two

    @property
    def is_busy(self) -> bool:
        return bool(self._queued)

    def advance(self, scheduler: Scheduler, bookkeeping: Bookkeeping) -> Batch:
        """Queues what it can. Gives the batch of a step that must run in the ordinary way."""
        running = scheduler.running
        if not running:
            self.clear()
        if not self._queued:
            with bookkeeping():
                batch = scheduler.schedule()
            if not (batch and scheduler.all_decode and self._launch(batch, bookkeeping)):
                return batch
        if len(self._queued) == 1:
            with bookkeeping():
                # A row's keys do not depend on the token that is drawn from it.
                for state, sequence in running.items():
                    self._cache.commit(sequence, self._queued[0].batch[state].stop, state.tokens)
                runs_ahead = scheduler.is_steady and all(map(_can_run_ahead, running))
                batch = scheduler.schedule() if runs_ahead else {}
            if batch:
                self._launch(batch, bookkeeping)
        return {}

    def wait(self) -> SampledLogits:
        return self._queued[0].wait()

    def finish(
        self, scheduler: Scheduler, logits: SampledLogits
    ) -> list[tuple[RequestState, Update]]:
        """Gives the oldest step's tokens to the requests that are still running."""
        requests = [
            Rows(state, Update(state.request.id), row, ())
            for row, state in enumerate(self._queued.popleft().batch)
            if state in scheduler.running
        ]
        finite = with_finite_logits(logits, requests)
        append_tokens(logits, finite, [logits.tokens[rows.first] for rows in finite])
        return [(rows.state, rows.update) for rows in requests]

    def clear(self) -> None:
        self._queued.clear()

    def _launch(self, batch: Batch, bookkeeping: Bookkeeping) -> bool:
        chunks, ahead = list(batch.values()), self.is_busy
        try:
            draws = [state.sampling.draw(row, ahead) for row, state in enumerate(batch)]
        except Exception:  # of a grammar: the ordinary step fails that request alone
            return False
        self._graphs.capture(chunks)
        with bookkeeping():
            self._queued.append(_Queued(batch, self._graphs.launch(chunks, draws)))
        return True


def _can_run_ahead(state: RequestState) -> bool:
    """The likeliest tokens are read from logits that the next step would overwrite."""
    return state.sampling.can_draw_ahead and not state.request.params.top_logprobs
