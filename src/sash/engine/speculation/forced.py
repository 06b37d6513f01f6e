"""Drafts the tokens that a grammar leaves no choice about, such as the keys of a schema."""

from collections.abc import Sequence

from sash.engine.speculation.drafter import Drafter, Frontier, Guess, HitRate
from sash.engine.state import RequestState


class Forced(Drafter):
    def __init__(self, state: RequestState, frontier: Frontier) -> None:
        self._state, self._frontier, self._hit_rate = state, frontier, HitRate(0.9)
        self._length, self._tokens = state.length, list[int]()  # that were forced from there

    def guess(self, draft: Sequence[int]) -> Guess | None:
        state, frontier, ahead = self._state, self._frontier, list(draft[self._frontier.depth :])
        if not ahead and (constraint := frontier.sampling.constraint):
            start, length = min(self._length, state.length), state.length + len(draft)
            written = [*state.tokens(start, state.length), *draft][self._length - start :]
            goes_on = self._length <= length and self._tokens[: len(written)] == written
            rest = self._tokens[len(written) :] if goes_on else []
            self._length, self._tokens = length, rest or constraint.forced_tokens()
        if len(ahead) < len(self._tokens) and ahead == self._tokens[: len(ahead)]:
            return Guess(self._tokens[len(ahead)], self._hit_rate)
        return None


def forced(state: RequestState, frontier: Frontier) -> Drafter | None:
    return Forced(state, frontier) if state.sampling.constraint else None
