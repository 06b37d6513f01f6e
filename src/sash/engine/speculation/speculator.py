"""Decides which guesses a step verifies: those that give the most tokens for its time."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from time import perf_counter

from sash.cache.sequence import SequencePages
from sash.engine.speculation.costs import MAX_ROWS, StepCosts
from sash.engine.speculation.drafter import Drafter, Guess, HitRate, ModelDrafter, Source
from sash.engine.speculation.forced import forced
from sash.engine.speculation.lookup import own_text, predicted_text
from sash.engine.state import RequestState

MAX_DRAFT = 31  # tokens of one request in one step
_MAX_DRAFTED = 96  # of all requests, since each takes a row of logits
_LOOK_AHEAD = 8  # rows, since kernels work in tiles and a dear row may have cheap ones after it
# In a batch, a drafted row counts as this much dearer: a request that ends sooner leaves the others
# a smaller batch, and the row may open a tile that stays half empty. So a batch that is already
# bound by arithmetic drafts nothing.
_BATCH_SURCHARGE = 0.4


class _Drafting:
    """One request's drafters, and the guesses that the next tokens will prove right or wrong."""

    def __init__(self, state: RequestState, sequence: SequencePages, sources: Sequence[Source]):
        self.sequence, self._state = sequence, state
        self.drafters: list[Drafter] = [d for source in sources if (d := source(state, sequence))]
        self.open: list[tuple[int, int, HitRate]] = []  # with the depth and the token
        self.draft: list[int] = []
        self._length = state.length

    def settle(self) -> None:
        state, draft = self._state, self.draft
        tokens = list(state.tokens(self._length, min(state.length, self._length + MAX_DRAFT + 1)))
        for depth, token, hit_rate in self.open:
            if depth < len(tokens) and tokens[:depth] == draft[:depth]:
                hit_rate.record(token == tokens[depth])
        self._length, self.open, self.draft = state.length, [], []


class _Plan:
    """A step's expected tokens and cost, as guesses join it. Costs are in steps of one row."""

    def __init__(self, costs: StepCosts, sequences: int) -> None:
        self._of_rows, self.rows, self.tokens = costs.of_rows, sequences, float(sequences)
        self._plain, self._weight = costs.of_rows[sequences], 1 + _BATCH_SURCHARGE * (sequences > 1)
        self.drafting_cost = 0.0
        self.rate = self.rate_with(sequences, sequences)  # the best so far

    def rate_with(self, rows: int, tokens: float) -> float:
        added = self._weight * (self._of_rows[rows] - self._plain)
        return tokens / (self._plain + added + self.drafting_cost)

    def break_even(self, ahead: int = _LOOK_AHEAD) -> float:
        """The chance of acceptance that one more row needs, if up to `ahead` were to follow."""
        costs, rows = self._of_rows, self.rows
        counts = (1, min(ahead, MAX_ROWS - rows))
        return self.rate * self._weight * min((costs[rows + n] - costs[rows]) / n for n in counts)

    def add(self, chance: float) -> None:
        self.rows, self.tokens = self.rows + 1, self.tokens + chance
        self.rate = max(self.rate, self.rate_with(self.rows, self.tokens))


class Speculator:
    def __init__(self, vocabulary: int, *models: Source) -> None:
        self._vocabulary = vocabulary  # a tokenizer or a draft model may have more tokens
        self.sources: list[Source] = [forced, predicted_text, own_text, *models]
        self.costs = StepCosts()
        self._requests: dict[RequestState, _Drafting] = {}
        self._guess_seconds = 0.0  # of a model

    def propose(
        self, running: Mapping[RequestState, SequencePages], rooms: Mapping[RequestState, int]
    ) -> dict[RequestState, list[int]]:
        """Drafts for a step in which all decode. `rooms` has the longest that each may have."""
        plan, most = _Plan(self.costs, len(running)), min(MAX_DRAFT, _MAX_DRAFTED // len(running))
        candidates: list[tuple[float, RequestState]] = []
        for state, room in rooms.items():
            if room:
                if state not in self._requests:
                    self._requests[state] = _Drafting(state, running[state], self.sources)
                chances = self._draft(self._requests[state], min(room, most), plan)
                candidates += [(chance, state) for chance in chances]
        # A draft's chances only fall, so any number of the likeliest are the starts of drafts.
        candidates.sort(key=lambda candidate: -candidate[0])
        tokens = list(accumulate((chance for chance, _ in candidates), initial=len(running)))
        count = max(range(len(tokens)), key=lambda n: plan.rate_with(len(running) + n, tokens[n]))
        drafts: dict[RequestState, list[int]] = {}
        for _, state in candidates[:count]:
            draft = drafts.setdefault(state, [])
            draft.append(self._requests[state].draft[len(draft)])
        return drafts

    def keep_only(self, running: Mapping[RequestState, SequencePages]) -> None:
        """Closes the other requests' drafters. Call it inside the engine's transaction."""
        for state in [s for s, d in self._requests.items() if running.get(s) is not d.sequence]:
            for drafter in self._requests.pop(state).drafters:
                drafter.close()

    def _draft(self, request: _Drafting, limit: int, plan: _Plan) -> list[float]:
        """Fills its draft, and gives the chance that each token and all before it are accepted."""
        request.settle()
        draft, chances, survival = request.draft, list[float](), 1.0
        while len(draft) < limit:
            token, chance = 0, 0.0
            for drafter in request.drafters:
                if isinstance(drafter, ModelDrafter):
                    guess = self._ask_model(drafter, request, plan, survival, chance)
                else:
                    guess = drafter.guess(draft)
                if guess and guess.token < self._vocabulary:
                    request.open.append((len(draft), *guess))
                    if guess.hit_rate.chance > chance:
                        token, chance = guess.token, guess.hit_rate.chance
            if (survival := survival * chance) <= plan.break_even():
                break
            draft.append(token)
            chances.append(survival)
            plan.add(survival)
        return chances

    def _ask_model(
        self, model: ModelDrafter, request: _Drafting, plan: _Plan, survival: float, rival: float
    ) -> Guess | None:
        """Asks the model if that is likely to pay. `rival` is the best free guess's chance."""
        expected, cost = model.hit_rate.chance, self._guess_seconds / self.costs.seconds
        # A right token also opens the way to the one after it.
        gain = (survival * expected - max(survival * rival, plan.break_even(2))) * (1 + expected)
        if gain <= plan.rate * cost:
            if not request.draft:  # so that it is tried again some time
                model.hit_rate.fade()
                self._guess_seconds *= 0.99
            return None
        started = perf_counter()
        guess = model.guess(request.draft)
        if guess:
            # It rises slowly, since a guess that first had to read a prompt is no guide.
            seconds = perf_counter() - started
            self._guess_seconds = min(seconds, max(seconds / 1000, self._guess_seconds * 1.3))
            request.open.append((len(request.draft), guess.token, model.hit_rate))
            plan.drafting_cost += cost
        return guess
