"""One request's part in sampling: what the kernel must know, kept up as tokens are drawn."""

import random
from array import array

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
        self._seen = set(request.prompt) if request.params.repetition_penalty != 1 else set()
        self._seen_list = array("i", self._seen)
        self._reply_tokens, self._reply_counts = array("i"), array("i")
        self._index_of: dict[int, int] = {}  # in those two
        biases = request.params.logit_bias or {}
        self._biases = array("i", biases), array("f", biases.values())
        self._end_tokens, self._drawn = request.end_tokens, 0
        self._suppressed = self._now_suppressed()

    @property
    def can_draw_ahead(self) -> bool:
        """Whether the draw after the next is the same whichever token comes, and is then final."""
        params = self._params
        penalizes = self._seen or params.presence_penalty or params.frequency_penalty
        return not (penalizes or self.constraint) and self._drawn >= max(1, params.min_tokens)

    def draw(self, row: int, ahead: bool = False) -> Draw:
        """It changes nothing, so a step that fails may ask again."""
        settings, uniform = self._params.kernel_settings, self._uniforms[ahead]
        allowed = self.constraint.bitmask() if self.constraint else b""
        penalized = self._seen_list, self._reply_tokens, self._reply_counts
        return Draw(row, settings, uniform, *penalized, *self._biases, self._suppressed, allowed)

    def accept(self, token: int) -> int:
        """Takes the token that was drawn, and gives the one to write."""
        if self.constraint:
            token = self.constraint.advance(token)
        self._drawn, self._uniforms = self._drawn + 1, (self._uniforms[1], self._random.random())
        if self._drawn in (1, self._params.min_tokens):
            self._suppressed = self._now_suppressed()
        if self._seen and token not in self._seen:
            self._seen.add(token)
            self._seen_list.append(token)
        if self._params.presence_penalty or self._params.frequency_penalty:
            index = self._index_of.setdefault(token, len(self._reply_tokens))
            if index == len(self._reply_tokens):
                self._reply_tokens.append(token)
                self._reply_counts.append(0)
            self._reply_counts[index] += 1
        return token

    def _now_suppressed(self) -> "array[int]":
        at_first = () if self._drawn else self._defaults.suppressed_first
        too_early = self._end_tokens if self._drawn < self._params.min_tokens else ()
        return array("i", {*self._defaults.suppressed, *at_first, *too_early})
