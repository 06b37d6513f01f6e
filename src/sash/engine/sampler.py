"""One request's part in sampling: what the kernel must know, kept up as tokens are drawn."""

import random
from array import array
from collections import Counter, deque
from collections.abc import Sequence

from sash.engine.request import Request
from sash.kernels.interface import Draw
from sash.model.generation_config import GenerationConfig
from sash.text.grammar.constraint import Constraint


class SamplingState:
    """A token costs the same however long the reply is, since the kernel reads these in place."""

    def __init__(
        self, request: Request, defaults: GenerationConfig, constraint: Constraint | None
    ) -> None:
        self._params, self.constraint, self._defaults = request.params, constraint, defaults
        self._random = random.Random(request.params.seed)
        self._uniforms = self._random.random(), self._random.random()  # for the next two tokens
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

    def next_draw(self, row: int, ahead: bool = False) -> Draw:
        """Describes how to draw the next token, or the one after. It changes nothing."""
        settings, uniform = self._params.kernel_settings, self._uniforms[ahead]
        allowed = self.constraint.bitmask() if self.constraint else b""
        penalized = self._seen.distinct, self._reply_tokens, self._reply_counts
        return Draw(row, settings, uniform, *penalized, *self._biases, self._suppressed, allowed)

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
        self._new_tokens, self._uniforms = (
            self._new_tokens + 1,
            (self._uniforms[1], self._random.random()),
        )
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
