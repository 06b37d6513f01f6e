"""Drafts by copying: finds the latest tokens in a text, and guesses what came after them there."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from sash.cache.prefix import common_length
from sash.engine.speculation.drafter import Drafter, Frontier, Guess, HitRate
from sash.engine.state import RequestState

MAX_TEXT = 1 << 17  # a request that outgrows it forgets its older half

_ORDERS = (8, 4, 2, 1)  # of the n-grams that are indexed
_LONGEST = 32  # a longer match says no more about the next token
_RESUME_WITHIN = 16  # an edit replaces few tokens, and the copy then goes on
# The chance that a match of 1, 2-3, 4-7, 8-15, 16-31 or more tokens goes on.
_PRIORS = (0.08, 0.45, 0.7, 0.82, 0.92, 0.97)


class _Index:
    """A text, and the latest place of each of its n-grams. A collision only costs a guess."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.text = array("i", tokens)
        self.capacity = min(MAX_TEXT, 1 << (len(tokens) + 256).bit_length())
        self._ends = array("i", [0]) * (2 * len(_ORDERS) * self.capacity)
        self._indexed = 0

    def ends(self, context: Sequence[int]) -> list[int]:
        """Places that may follow the context's last tokens, the best first. Each has a token."""
        ends, size, text = self._ends, len(self._ends), self.text
        if self._indexed < len(text):
            for order in _ORDERS:
                first = max(order, self._indexed)
                grams = zip(*(text[first - n : len(text) - n] for n in range(order, 0, -1)))  # noqa: B905
                for end, key in enumerate(map(hash, grams), first):
                    ends[key % size] = end
            self._indexed = len(text)
        return [ends[hash(tuple(context[-order:])) % size] for order in _ORDERS]


class _Match(NamedTuple):
    end: int = 0  # the place of the token that would come next
    length: int = 0
    resume: int = 0  # where the last long match broke off


class Lookup(Drafter):
    """In the request's own prompt and reply, or else in a text that it is predicted to write."""

    def __init__(self, state: RequestState, prediction: Sequence[int] = ()) -> None:
        self._state, self._grows = state, not prediction
        # A prediction starts with the reply, and is presumed right.
        self._read = len(state.request.prompt) if prediction else state.length
        own = state.tokens(max(0, self._read - MAX_TEXT // 2), self._read)
        self._index = _Index(prediction[:MAX_TEXT] or own)
        self._context = list(own[-_LONGEST:])
        self._match = _Match(0, 4) if prediction else self._found(_Match(), self._context)
        self._draft, self._steps = list[int](), [(self._match, self._context)]  # along that draft
        self._hit_rates = list(map(HitRate, _PRIORS))

    def guess(self, draft: Sequence[int]) -> Guess | None:
        if self._read < self._state.length:
            self._read_reply()
        del self._steps[common_length(self._draft, draft) + 1 :]
        self._draft, (match, context) = list(draft), self._steps[-1]
        for length in range(len(self._steps), len(draft) + 1):
            context = [*context[1 - _LONGEST :], draft[length - 1]]
            match = self._found(self._after(match, context[-1], draft[:length]), context)
            self._steps.append((match, context))
        if not match.length or (token := self._token_at(match.end, draft)) is None:
            return None
        return Guess(token, self._hit_rates[min(match.length, _LONGEST).bit_length() - 1])

    def _read_reply(self) -> None:
        for token in self._state.tokens(self._read, self._state.length):
            self._read, self._context = self._read + 1, [*self._context[1 - _LONGEST :], token]
            if self._grows:
                if len(text := self._index.text) >= self._index.capacity:
                    self._index = _Index(text[-MAX_TEXT // 2 :])
                    if len(self._index.text) < len(text):
                        self._match = _Match()
                self._index.text.append(token)
            self._match = self._after(self._match, token, ())
        self._match = self._found(self._match, self._context)
        self._draft, self._steps = [], [(self._match, self._context)]

    def _token_at(self, place: int, draft: Sequence[int]) -> int | None:
        """A text that repeats itself is copied from the draft too."""
        if (past := place - len(text := self._index.text)) < 0:
            return text[place]
        return draft[past] if self._grows and past < len(draft) else None

    def _after(self, match: _Match, token: int, draft: Sequence[int]) -> _Match:
        """The same match a token later, or none if that token breaks it."""
        end, length, resume = match
        if length and self._token_at(end, draft) == token:
            return _Match(end + 1, length + 1, resume)
        return _Match(0, 0, end if length >= _ORDERS[0] else resume)

    def _found(self, best: _Match, context: Sequence[int]) -> _Match:
        """A longer match, if this one is short and there is any."""
        if best.length >= _ORDERS[0]:
            return best
        text, resume = self._index.text, best.resume
        nearby = range(resume, min(resume + _RESUME_WITHIN, len(text) - 1)) if resume else ()
        ends = [place + 1 for place in nearby if text[place] == context[-1]]
        for end in dict.fromkeys(ends + self._index.ends(context)):
            length, most = 0, min(end, len(context))
            while length < most and text[end - 1 - length] == context[-1 - length]:
                length += 1
            if length > best.length:
                best = _Match(end, length, resume)
        return best


def own_text(state: RequestState, _: Frontier) -> Drafter:
    return Lookup(state)


def predicted_text(state: RequestState, _: Frontier) -> Drafter | None:
    return Lookup(state, prediction) if (prediction := state.request.prediction) else None
