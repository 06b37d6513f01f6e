"""One request's part in sampling: what the kernel must know, kept up as tokens are drawn."""

import random
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from copy import copy
from typing import Self

from sash.engine.request import Request
from sash.kernels.interface import Draw
from sash.model.generation_config import GenerationConfig
from sash.text.grammar.constraint import Constraint

_SEED_STEP = 0x9E3779B9  # from one token's seed to the next. It is odd, so none comes twice


class SamplingState:
    """A token costs the same however long the reply is, since the kernel reads these in place."""

    def __init__(
        self, request: Request, defaults: GenerationConfig, constraint: Constraint | None
    ) -> None:
        self._params, self.constraint, self._defaults = request.params, constraint, defaults
        self._seed = random.Random(request.params.seed).getrandbits(32)
        span = request.params.repeat_last_n if request.params.repetition_penalty != 1 else 0
        self._seen = _RecentTokens(request.prompt, span)
        self._forced, self._banned_next = deque[int](), set[int]()
        self._reply_tokens, self._reply_counts = array("i"), array("i")
        self._index_of: dict[int, int] = {}  # in those two
        biases = request.params.logit_bias or {}
        self._biases = array("i", biases), array("f", biases.values())
        self._end_tokens, self._new_tokens = request.end_tokens, 0
        self._suppressed = self._now_suppressed()

    @property
    def can_draw_ahead(self) -> bool:
        """Whether sampling the token after the next does not depend on what the next one is."""
        params = self._params
        penalizes = self._seen.distinct or params.presence_penalty or params.frequency_penalty
        steered = self.constraint or params.thinking_token_budget is not None
        return not (penalizes or steered) and self._new_tokens >= max(1, params.min_tokens)

    def next_draw(self, row: int, ahead: int = 0, masked: bool = True) -> Draw:
        """Describes how to draw the next token. It changes nothing.

        For a token that is further `ahead`, the noise is right, and the rest may not be.
        """
        settings = self._params.kernel_settings
        seed = (self._seed + (self._new_tokens + ahead) * _SEED_STEP) % 2**32
        allowed = self.constraint.bitmask() if self.constraint and masked else b""
        penalized = self._seen.distinct, self._reply_tokens, self._reply_counts
        return Draw(row, settings, seed, *penalized, *self._biases, self._suppressed, allowed)

    def fork(self) -> Self:
        """A copy that can advance without changing this one."""
        return _with_copies(
            self, "constraint", "_seen", "_forced", "_reply_tokens", "_reply_counts", "_index_of"
        )

    def force(self, tokens: Sequence[int], banned_next: set[int]) -> None:
        """The next tokens are these, whatever is drawn, unless others are being forced already."""
        if not self._forced:
            self._forced, self._banned_next = deque(tokens), banned_next

    def advance(self, token: int) -> int:
        """Takes the token that was drawn, and gives the one to write."""
        was_steered = bool(self._banned_next)
        if self._forced:
            token = self._forced.popleft()
        elif was_steered:
            self._banned_next = set()
        if self.constraint:
            token = self.constraint.advance(token)
        self._new_tokens += 1
        if was_steered or self._new_tokens in (1, self._params.min_tokens):
            self._suppressed = self._now_suppressed()
        self._seen.add(token)
        if self._params.presence_penalty or self._params.frequency_penalty:
            index = self._index_of.setdefault(token, len(self._reply_tokens))
            if index == len(self._reply_tokens):
                self._reply_tokens.append(token)
                self._reply_counts.append(0)
            self._reply_counts[index] += 1
        return token

    def _now_suppressed(self) -> "array[int]":
        at_first = () if self._new_tokens else self._defaults.suppressed_first
        too_early = self._end_tokens if self._new_tokens < self._params.min_tokens else ()
        return array("i", {*self._defaults.suppressed, *at_first, *too_early, *self._banned_next})


class _RecentTokens:
    """The distinct tokens among the last `span`, or among all if that is None."""

    def __init__(self, tokens: Sequence[int], span: int | None) -> None:
        self._span, self._recent = span, deque(tokens[-span:] if span else ())
        self._counts = Counter(tokens if span is None else self._recent)
        self.distinct = array("i", self._counts)
        self._place = {token: index for index, token in enumerate(self.distinct)}

    def __copy__(self) -> Self:
        if self._span == 0:  # it never changes
            return self
        return _with_copies(self, "_recent", "_counts", "distinct", "_place")

    def add(self, token: int) -> None:
        if self._span == 0:
            return
        self._counts[token] += 1
        if self._place.setdefault(token, len(self.distinct)) == len(self.distinct):
            self.distinct.append(token)
        if self._span:
            self._recent.append(token)
            if len(self._recent) > self._span:
                self._forget(self._recent.popleft())

    def _forget(self, token: int) -> None:
        self._counts[token] -= 1
        if not self._counts[token]:  # the last one takes its place
            place, last = self._place[token], self.distinct[-1]
            self.distinct[place], self._place[last] = last, place
            del self.distinct[-1], self._place[token], self._counts[token]


def _with_copies[T](original: T, *names: str) -> T:
    """A copy that shares all but those attributes."""
    twin, values = object.__new__(type(original)), vars(original)
    vars(twin).update(values, **{name: copy(values[name]) for name in names})
    return twin
