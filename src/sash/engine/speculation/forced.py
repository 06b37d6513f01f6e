"""Drafts the tokens that a grammar leaves no choice about, such as the keys of a schema."""

from collections.abc import Sequence

from sash.engine.speculation.drafter import Drafter, Frontier, Guess, HitRate
from sash.engine.state import RequestState
from sash.text.grammar.constraint import Constraint


class Forced(Drafter):
    def __init__(self, state: RequestState, constraint: Constraint) -> None:
        self._state, self._constraint, self._hit_rate = state, constraint, HitRate(0.9)
        self._length, self._tokens = state.length, list[int]()  # that were forced from there

    def guess(self, draft: Sequence[int]) -> Guess | None:
        if not draft:
            written = list(self._state.tokens(self._length, self._state.length))
            rest = self._tokens[len(written) :] if self._tokens[: len(written)] == written else []
            self._tokens = rest or self._constraint.forced_tokens()
            self._length = self._state.length
        if len(draft) < len(self._tokens) and list(draft) == self._tokens[: len(draft)]:
            return Guess(self._tokens[len(draft)], self._hit_rate)
        return None


def forced(state: RequestState, _: Frontier) -> Drafter | None:
    return Forced(state, constraint) if (constraint := state.sampling.constraint) else None
