"""Decides which guesses get a row: those that give the most tokens for their time."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from time import perf_counter

from sash.engine.speculation.costs import MAX_ROWS, GuessTime
from sash.engine.speculation.drafter import Guess, ModelDrafter
from sash.engine.speculation.drafting import Drafting

_LOOK_AHEAD = 8  # rows, since kernels work in tiles and a dear row may have cheap ones after it
# In a batch, a drafted row counts as this much dearer: a request that ends sooner leaves the others
# a smaller batch, and the row may open a tile that stays half empty. So a batch that is already
# bound by arithmetic drafts nothing.
_BATCH_SURCHARGE = 0.4
_LEAST_BATCH_GAIN = 1.06  # since the first further row may take a whole tile's time
_LONGEST_REST = 4  # tokens after which drafters that had nothing are asked again, in a batch
_BEST_CHANCE = 0.95  # if a row needs more, no time is spent on asking the drafters


class Plan:
    """The drafts for one pass through the layers, whose time `seconds_of` gives for its rows."""

    def __init__(
        self,
        requests: Sequence[Drafting],
        seconds_of: Callable[[int], float],
        model_time: GuessTime,
        vocabulary: int,
    ) -> None:
        self._seconds_of, self._model_time, count = seconds_of, model_time, len(requests)
        self._vocabulary = vocabulary  # a tokenizer or a draft model may have more tokens
        self._plain, self._weight = seconds_of(count), 1 + _BATCH_SURCHARGE * (count > 1)
        self._rows, self._tokens, self._rate = count, float(count), count / self._plain
        self.drafting_seconds = 0.0
        self.lengths = {request: len(request.draft) for request in requests}  # of their drafts
        candidates: list[tuple[float, Drafting]] = []
        for request in requests if self._break_even() < _BEST_CHANCE else ():
            if request.state.length >= request.rests_until:
                candidates += [(chance, request) for chance in self._draft(request)]
                if len(request.draft) == self.lengths[request]:
                    request.rests_until = request.state.length + min(count - 1, _LONGEST_REST)
        self.tokens = float(count)  # that the pass is expected to give
        if candidates:
            # A draft's chances only fall, so any number of the likeliest are the starts of drafts.
            candidates.sort(key=lambda candidate: -candidate[0])
            tokens = list(accumulate((chance for chance, _ in candidates), initial=self.tokens))
            best = max(range(len(tokens)), key=lambda n: self._rate_with(count + n, tokens[n]))
            gain = self._rate_with(count + best, tokens[best]) * self._plain / count
            best = best if count == 1 or gain > _LEAST_BATCH_GAIN else 0
            self.tokens = tokens[best]
            for _, request in candidates[:best]:
                self.lengths[request] += 1

    def _rate_with(self, rows: int, tokens: float) -> float:
        added = self._weight * (self._seconds_of(rows) - self._plain)
        return tokens / (self._plain + added + self.drafting_seconds)

    def _break_even(self, ahead: int = _LOOK_AHEAD) -> float:
        """The chance of acceptance that one more row needs, if up to `ahead` were to follow."""
        seconds_of, rows = self._seconds_of, self._rows
        now, ahead = seconds_of(rows), min(ahead, MAX_ROWS - rows)
        a_row = min(seconds_of(rows + 1) - now, (seconds_of(rows + ahead) - now) / ahead)
        return self._rate * self._weight * a_row

    def _draft(self, request: Drafting) -> list[float]:
        """Lengthens its draft. Gives the chance that each new token and all before it are right."""
        draft, chances, survival = request.draft, list[float](), 1.0
        while len(draft) < request.room:
            token, chance = 0, 0.0
            for drafter in request.drafters:
                if isinstance(drafter, ModelDrafter):
                    guess = self._ask_model(drafter, request, survival, chance)
                else:
                    guess = drafter.guess(draft)
                if guess and guess.token < self._vocabulary:
                    request.unscored.append((len(draft), *guess))
                    if guess.hit_rate.chance > chance:
                        token, chance = guess.token, guess.hit_rate.chance
            if not (survival := survival * chance) or survival <= self._break_even():
                break
            draft.append(token)
            chances.append(survival)
            self._rows, self._tokens = self._rows + 1, self._tokens + survival
            self._rate = max(self._rate, self._rate_with(self._rows, self._tokens))
        return chances

    def _ask_model(
        self, model: ModelDrafter, request: Drafting, survival: float, rival: float
    ) -> Guess | None:
        """Asks the model if that is likely to pay. `rival` is the best free guess's chance."""
        expected, seconds = model.hit_rate.chance, self._model_time.seconds
        # A right token also opens the way to the one after it.
        gain = (survival * expected - max(survival * rival, self._break_even(2))) * (1 + expected)
        if gain <= self._rate * seconds:
            if len(request.draft) == request.frontier.depth:  # so that it is tried again some time
                model.hit_rate.fade()
                self._model_time.fade(0.99)
            return None
        started = perf_counter()
        if guess := model.guess(request.draft):
            self._model_time.record(perf_counter() - started)
            request.unscored.append((len(request.draft), guess.token, model.hit_rate))
            self.drafting_seconds += seconds
        return guess
