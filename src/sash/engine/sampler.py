"""Chooses each next token of one request."""

import random
from array import array
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from sash.engine.options import Settings
from sash.kernels.interface import AnyKernels, Draw
from sash.text.grammar.constraint import Constraint


class Sampler:
    def __init__(
        self,
        kernels: AnyKernels,
        settings: Settings,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
    ) -> None:
        self._kernels, self._settings, self._constraint = kernels, settings, constraint
        self._random = random.Random(settings.seed)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._counts = Counter[int]()
        self._suppressed = settings.suppressed_first

    def choose(self, logits: Tensor) -> int:
        settings = self._settings
        penalties = {k: v for k, v in vars(settings).items() if k.endswith("_penalty")}
        lists = self._seen, self._counts, self._counts.values(), settings.logit_bias
        draw = Draw(
            0,
            settings.filters._asdict() | penalties,
            self._random.random(),
            *(array("i", tokens) for tokens in lists),  # type: ignore[arg-type]
            array("f", settings.logit_bias.values()),
            array("i", self._suppressed),
            self._constraint.bitmask() if self._constraint else b"",
        )
        (token,) = self._kernels.sample(logits[None], [draw])
        if self._constraint:
            token = self._constraint.advance(token)
        self._suppressed = settings.suppressed
        if self._seen:
            self._seen.add(token)
        if settings.presence_penalty or settings.frequency_penalty:
            self._counts[token] += 1
        return token
