"""Defers the output head, which is much of a small model.

The layers run in several passes, each on the token that the hot part of the head guessed from the
pass before. The whole head then reads its weights once, for the rows of all passes. To the engine
that is one step with a long draft, which it verifies as any other.
"""

from collections.abc import Callable, Sequence
from time import perf_counter

from sash.engine.scheduler import Scheduled
from sash.engine.speculation.costs import MAX_ROWS, GuessTime, StepCosts
from sash.engine.speculation.drafting import Drafting
from sash.engine.speculation.planner import Plan
from sash.kernels.arrays import Array
from sash.model.logits import Logits
from sash.model.runner import ModelRunner

MAX_HOT = 8  # requests have hot tokens only while no more than these run
MAX_SECONDS = 0.25  # no further pass starts if the step would then keep a stream waiting longer
_LEAST_GAIN = 1.04  # from deferring, since the times are estimates
_TRIAL_PERIOD = 32  # steps after which the layers and the head are timed apart again
_IDEAL_CHANCE = 0.98  # of a guess, for judging whether deferring could pay at all

# Adds the other drafters' guesses to a pass, given its seconds for a number of rows.
AddDrafts = Callable[[Sequence[Drafting], Callable[[int], float]], Plan]


class DeferredHead:
    """With `keeps_hot`, for a draft model, requests have hot tokens even if nothing is deferred."""

    def __init__(self, runner: ModelRunner, keeps_hot: bool) -> None:
        self._runner, self._keeps_hot = runner, keeps_hot
        self.layer_costs, self.head_costs = StepCosts(), StepCosts()
        self._guess_time = GuessTime(1 / 4)
        self._upkeep = GuessTime(1 / 4)  # of the hot tokens, for each token that is drawn
        self._passes, self._could_pay = 1, True  # as of its last step
        self._steps = self._batch_size = 0  # since the batch last changed in size, and that size

    def takes_step(self, requests: Sequence[Drafting]) -> bool:
        """Whether this step is for `decode`. If not, layers and head run in one call."""
        self._steps = self._steps + 1 if len(requests) == self._batch_size else 0
        self._batch_size = len(requests)
        is_promising = self._could_pay and not all(request.is_hopeless for request in requests)
        is_trial = self._steps % _TRIAL_PERIOD < 2  # two, since the costs compare consecutive steps
        return len(requests) <= MAX_HOT and (is_promising or is_trial)

    def decode(self, requests: Sequence[Drafting], add_drafts: AddDrafts) -> Logits:
        started, count = perf_counter(), len(requests)
        plan = add_drafts(requests, self._pass_seconds)
        outputs = self._run_layers(requests)
        guessing = [request for request in requests if request.frontier.hot]
        chance = sum(request.hot_chance for request in guessing) / count
        rows = sum(map(len, outputs.values()))
        self._passes = self._best_passes(count, chance, rows, plan.tokens, plan.drafting_seconds)
        for done in range(1, self._passes):
            rows = sum(len(request.rows) for request in requests)
            with_another = (perf_counter() - started) * (done + 1) / done
            if with_another + self.head_costs(rows) > MAX_SECONDS:
                break
            if not (
                guessing := [r for r in guessing if r in outputs and self._guess(r, outputs[r])]
            ):
                break
            add_drafts(guessing, self._pass_seconds)
            outputs = self._run_layers(guessing)
        hidden = self._runner.kernels.arrays.stack([row for r in requests for row in r.rows])
        started = perf_counter()
        logits = self._runner.logits(hidden)
        self.head_costs.record(1, len(hidden), perf_counter() - started)
        self._could_pay = self._best_passes(count, _IDEAL_CHANCE, count, count, 0) > 1
        return logits

    def learn(self, request: Drafting, entry: Scheduled, logits: Logits) -> None:
        """Keeps up the request's hot tokens after any step, or drops them if they have no use."""
        self._guess_time.fade(0.998)
        self._upkeep.fade(0.998)
        if len(self._runner.cache.running) <= MAX_HOT and (self._could_pay or self._keeps_hot):
            started = perf_counter()
            request.learn(entry, logits, self._runner.decoder)
            self._upkeep.record((perf_counter() - started) / len(entry.update.tokens))
        else:
            request.frontier.hot = None

    def _best_passes(
        self, count: int, chance: float, rows: int, tokens: float, drafting_seconds: float
    ) -> int:
        """How many passes give `count` requests the best rate, at that chance of a guess.

        Each pass is taken to have those rows, expected tokens and time of drafting. The hot tokens
        must also earn their upkeep, which a single pass could do without.
        """
        pass_seconds = drafting_seconds + self.layer_costs(rows)
        best, best_rate = 1, _LEAST_GAIN * tokens / (pass_seconds + self.head_costs(rows))
        expected, last_rate = tokens, 0.0
        for further in range(1, int((MAX_ROWS - rows) / tokens)):
            expected += tokens * chance ** (further * tokens / count)
            seconds = pass_seconds + further * (pass_seconds + count * self._guess_time.seconds)
            seconds += self.head_costs(rows + round(further * tokens))
            rate = expected / (seconds + expected * self._upkeep.seconds)
            if seconds > MAX_SECONDS or rate < last_rate:
                break
            if (last_rate := rate) > best_rate:
                best = 1 + further
        return best

    def _guess(self, request: Drafting, rows: Array) -> bool:
        started = perf_counter()
        if goes_on := request.guess_from_rows(self._runner.decoder, rows):
            self._guess_time.record(perf_counter() - started)
        return goes_on

    def _run_layers(self, requests: Sequence[Drafting]) -> dict[Drafting, Array]:
        """Computes their new rows, and returns those of each request that had any."""
        chunks = {request: chunk for request in requests if (chunk := request.uncomputed()).tokens}
        if not chunks:
            return {}
        started, outputs, stop = perf_counter(), {}, 0
        rows = self._runner.hidden(list(chunks.values()))
        self.layer_costs.record(len(chunks), len(rows), perf_counter() - started)
        for request, chunk in chunks.items():
            outputs[request] = rows[stop : (stop := stop + chunk.logit_rows)]
            request.rows.extend(outputs[request])
        return outputs

    def _pass_seconds(self, rows: int) -> float:
        """With its share of the head, if this step has as many passes as the last."""
        passes = min(self._passes, MAX_ROWS // rows)
        return self.layer_costs(rows) + self.head_costs(rows * passes) / passes
