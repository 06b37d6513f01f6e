"""Runs a step in which every request decodes, with as many guessed rows as are worth their time.

On a CPU it may defer the output head, which is much of a small model. The layers then run in
several passes, each on the token that the hot part of the head guessed from the pass before. The
whole head reads its weights once, for the rows of all passes. To the engine that is one step with a
long draft, which it verifies as any other.
"""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from sash.cache.sequence import SequencePages
from sash.engine.scheduler import Scheduled
from sash.engine.speculation.costs import MAX_ROWS, GuessTime, StepCosts
from sash.engine.speculation.drafter import Source
from sash.engine.speculation.drafting import Drafting
from sash.engine.speculation.forced import forced
from sash.engine.speculation.lookup import own_text, predicted_text
from sash.engine.speculation.planner import Plan
from sash.engine.state import RequestState
from sash.engine.transaction import Transaction
from sash.kernels.arrays import Array
from sash.model.logits import Logits
from sash.model.runner import ModelRunner, StepResult

MAX_DRAFT = 31  # tokens of one request in one step
_MAX_DRAFTED = 96  # of all requests, since each takes a row of logits
MAX_HOT = 8  # requests have hot tokens only while no more than these run
MAX_SECONDS = 0.25  # no further pass starts if the step would then keep a stream waiting longer
_LEAST_GAIN = 1.04  # from deferring, since the times are estimates
_TRIAL_PERIOD = 32  # steps after which the layers and the head are timed apart again
_IDEAL = 0.98  # the chance of a hot guess, for judging whether deferring could pay at all


class Speculator:
    def __init__(self, runner: ModelRunner, transaction: Transaction, *models: Source) -> None:
        self._runner, self._transaction = runner, transaction
        self.sources: list[Source] = [forced, predicted_text, own_text, *models]
        self.defers_head = runner.kernels.repeatable
        self._step_costs, self._layer_costs, self._head_costs = (
            StepCosts(),
            StepCosts(),
            StepCosts(),
        )
        self._hot_time = GuessTime(1 / 4)
        self._upkeep = GuessTime(1 / 4)  # of the hot tokens, for each token that is drawn
        self._has_models, self._model_time = bool(models), GuessTime(1 / 1000)
        self._passes, self._may_defer = 1, True  # as of the last step that ran in passes
        self._steps = self._batch_size = 0  # since the batch last changed in size, and that size
        self._requests: dict[RequestState, Drafting] = {}

    def decode(
        self, scheduled: Sequence[Scheduled], rooms: Sequence[int]
    ) -> Callable[[], StepResult]:
        """Like `ModelRunner.submit`, but it gives the entries drafts of up to those lengths."""
        requests, most = list(map(self._drafting, scheduled)), _most_drafted(len(scheduled))
        for request, entry, room in zip(requests, scheduled, rooms, strict=True):
            request.start_step(entry, min(room, most))
        self._steps = self._steps + 1 if len(requests) == self._batch_size else 0
        self._batch_size = len(requests)
        is_promising = self._may_defer and not all(request.is_hopeless for request in requests)
        is_trial = self._steps % _TRIAL_PERIOD < 2  # two, since the costs compare consecutive steps
        if self.defers_head and len(requests) <= MAX_HOT and (is_promising or is_trial):
            result = StepResult(self._decode_in_passes(requests), [()] * len(requests))
        else:
            self._add_drafts(requests, self._step_costs)
            chunks, started = [entry.chunk for entry in scheduled], perf_counter()
            result, rows = self._runner.submit(chunks)(), sum(chunk.logit_rows for chunk in chunks)
            self._step_costs.record(len(chunks), rows, perf_counter() - started)
        return lambda: result

    def learn(self, entries: Sequence[Scheduled], logits: Logits) -> None:
        """Shows the requests that go on what any step has drawn for them."""
        is_wanted = self.defers_head and (self._may_defer or self._has_models)
        for entry in entries if len(self._runner.cache.running) <= MAX_HOT else ():
            if (count := len(entry.update.tokens)) and not entry.update.is_last:
                request, started = self._drafting(entry), perf_counter()
                if is_wanted:
                    request.learn(entry, logits, self._runner.decoder)
                    self._upkeep.record((perf_counter() - started) / count)
                else:
                    request.frontier.hot = None
        self._hot_time.fade(0.998)
        self._upkeep.fade(0.998)

    def keep_only(self, running: Mapping[RequestState, SequencePages]) -> None:
        """Closes the other requests' drafters. Call it inside the engine's transaction."""
        for state, request in list(self._requests.items()):
            if running.get(state) is not request.frontier.sequence:
                self._requests.pop(state).close()
            elif len(running) > MAX_HOT:
                request.frontier.hot = None

    def _drafting(self, entry: Scheduled) -> Drafting:
        if entry.state not in self._requests:
            self._requests[entry.state] = Drafting(entry, self.sources)
        return self._requests[entry.state]

    def _decode_in_passes(self, requests: Sequence[Drafting]) -> Logits:
        decoder, started = self._runner.decoder, perf_counter()
        plan = self._add_drafts(requests, self._pass_seconds)
        outputs, count = self._run_layers(requests), len(requests)
        rows, guessing = sum(map(len, outputs.values())), [r for r in requests if r.frontier.hot]
        chance = sum(request.hot_chance for request in guessing) / count
        self._passes = self._best_passes(plan, count, rows, chance) if guessing else 1
        self._may_defer = self._passes > 1 or self._best_passes(plan, count, rows, _IDEAL) > 1
        for done in range(1, self._passes):
            rows = sum(len(request.rows) for request in requests)
            with_another = (perf_counter() - started) * (done + 1) / done
            if with_another + self._head_costs(rows) > MAX_SECONDS:
                break
            guessing = [r for r in guessing if r in outputs and self._guess(r, outputs[r])]
            if guessing:
                self._add_drafts(guessing, self._pass_seconds)
            outputs = self._run_layers(guessing)
        hidden = decoder.kernels.arrays.stack([row for r in requests for row in r.rows])
        started = perf_counter()
        logits = self._runner.logits(hidden)
        self._head_costs.record(1, len(hidden), perf_counter() - started)
        return logits

    def _best_passes(self, plan: Plan, count: int, rows: int, chance: float) -> int:
        """How many passes like the first give the most tokens a second, at that chance of a guess.

        The hot tokens must also earn their upkeep, which a single pass could do without.
        """
        a_pass, guesses = (
            plan.drafting_seconds + self._layer_costs(rows),
            count * self._hot_time.seconds,
        )
        best, best_rate = 1, _LEAST_GAIN * plan.tokens / (a_pass + self._head_costs(rows))
        tokens, last_rate = plan.tokens, 0.0
        for passes in range(2, int(_most_drafted(count) * count / plan.tokens) + 2):
            tokens += plan.tokens * chance ** ((passes - 1) * plan.tokens / count)
            check = self._head_costs(min(rows + round((passes - 1) * plan.tokens), MAX_ROWS))
            seconds = passes * a_pass + (passes - 1) * guesses + check
            rate = tokens / (seconds + tokens * self._upkeep.seconds)
            if seconds > MAX_SECONDS or rate < last_rate:
                break
            if (last_rate := rate) > best_rate:
                best = passes
        return best

    def _guess(self, request: Drafting, rows: Array) -> bool:
        started = perf_counter()
        if goes_on := request.guess_from_rows(self._runner.decoder, rows):
            self._hot_time.record(perf_counter() - started)
        return goes_on

    def _run_layers(self, requests: Sequence[Drafting]) -> dict[Drafting, Array]:
        """Computes their new rows, and returns those of each request that had any."""
        chunks = {request: chunk for request in requests if (chunk := request.uncomputed()).tokens}
        if not chunks:
            return {}
        started, outputs, stop = perf_counter(), {}, 0
        rows = self._runner.hidden(list(chunks.values()))
        self._layer_costs.record(len(chunks), len(rows), perf_counter() - started)
        for request, chunk in chunks.items():
            outputs[request] = rows[stop : (stop := stop + chunk.logit_rows)]
            request.rows.extend(outputs[request])
        return outputs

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

    def _pass_seconds(self, rows: int) -> float:
        """With its share of the head, if this step has as many passes as the last."""
        passes = min(self._passes, MAX_ROWS // rows)
        return self._layer_costs(rows) + self._head_costs(rows * passes) / passes


def _most_drafted(requests: int) -> int:
    return min(MAX_DRAFT, _MAX_DRAFTED // requests)
