"""Runs a step in which all requests decode, with the guessed rows that are worth their time."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from sash.cache.sequence import SequencePages
from sash.engine.scheduler import Scheduled
from sash.engine.speculation.costs import GuessTime, StepCosts
from sash.engine.speculation.deferred import DeferredHead
from sash.engine.speculation.drafter import Source
from sash.engine.speculation.drafting import Drafting
from sash.engine.speculation.forced import forced
from sash.engine.speculation.lookup import own_text, predicted_text
from sash.engine.speculation.planner import Plan
from sash.engine.state import RequestState
from sash.engine.transaction import Transaction
from sash.model.logits import Logits
from sash.model.runner import ModelRunner, StepResult

MAX_DRAFT = 31  # tokens of one request in one step
_MAX_DRAFTED = 96  # of all requests, since each takes a row of logits


class Speculator:
    def __init__(self, runner: ModelRunner, transaction: Transaction, *models: Source) -> None:
        self._runner, self._transaction = runner, transaction
        self.sources: list[Source] = [forced, predicted_text, own_text, *models]
        self.head = DeferredHead(runner, bool(models)) if runner.kernels.repeatable else None
        self._step_costs, self._model_time = StepCosts(), GuessTime(1 / 1000)
        self._requests: dict[RequestState, Drafting] = {}

    def decode(
        self, scheduled: Sequence[Scheduled], rooms: Sequence[int]
    ) -> Callable[[], StepResult]:
        """Like `ModelRunner.submit`, but it gives the entries drafts of up to those lengths."""
        requests = list(map(self._drafting, scheduled))
        for request, entry, room in zip(requests, scheduled, rooms, strict=True):
            request.start_step(entry, min(room, MAX_DRAFT, _MAX_DRAFTED // len(requests)))
        if self.head and self.head.takes_step(requests):
            result = StepResult(self.head.decode(requests, self._add_drafts), [()] * len(requests))
        else:
            self._add_drafts(requests, self._step_costs)
            chunks, started = [entry.chunk for entry in scheduled], perf_counter()
            result, rows = self._runner.submit(chunks)(), sum(chunk.logit_rows for chunk in chunks)
            self._step_costs.record(len(chunks), rows, perf_counter() - started)
        return lambda: result

    def learn(self, entries: Sequence[Scheduled], logits: Logits) -> None:
        """Shows the requests that go on what any step has drawn for them."""
        for entry in entries:
            if self.head and entry.update.tokens and not entry.update.is_last:
                self.head.learn(self._drafting(entry), entry, logits)

    def keep_only(self, running: Mapping[RequestState, SequencePages]) -> None:
        """Closes the other requests' drafters. Call it inside the engine's transaction."""
        for state, request in list(self._requests.items()):
            if running.get(state) is not request.frontier.sequence:
                self._requests.pop(state).close()

    def _drafting(self, entry: Scheduled) -> Drafting:
        if entry.state not in self._requests:
            self._requests[entry.state] = Drafting(entry, self.sources)
        return self._requests[entry.state]

    def _add_drafts(self, requests: Sequence[Drafting], seconds_of: Callable[[int], float]) -> Plan:
        """Lengthens the chunks by as many drafted tokens as there are pages for."""
        cache, vocabulary = self._runner.cache, self._runner.decoder.spec.vocabulary
        plan = Plan(requests, seconds_of, self._model_time, vocabulary)
        with self._transaction:
            for request, length in plan.lengths.items():
                if length:
                    start = request.entry.chunk.start + 1
                    stop = cache.extend(request.entry.sequence, start + length)
                    request.entry.set_draft(request.draft[: stop - start])
        return plan
