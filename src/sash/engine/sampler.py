"""Chooses each next token of one request."""

import random
from collections import Counter
from collections.abc import Collection, Sequence

import numpy
import torch
from torch import Tensor

from sash.engine.options import Settings
from sash.kernels.interface import AnyKernels
from sash.kernels.memory import upload
from sash.text.grammar.constraint import Constraint


class Sampler:
    def __init__(
        self,
        kernels: AnyKernels,
        settings: Settings,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
    ) -> None:
        self._kernels = kernels
        self._settings = settings
        self._constraint = constraint
        self._random = random.Random(settings.seed)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._counts = Counter[int]()
        self._suppressed = settings.suppressed_first

    def choose(self, logits: Tensor) -> int:
        """Leaves `logits` as they are."""
        settings = self._settings
        if self._seen:
            seen, penalty = upload(self._seen, logits.device), settings.repetition_penalty
            own = logits[seen]
            penalised = torch.where(own > 0, own / penalty, own * penalty)
            logits = logits.index_put((seen,), penalised.nan_to_num())
        if self._counts:
            presence, frequency = settings.presence_penalty, settings.frequency_penalty
            amounts = [-presence - frequency * count for count in self._counts.values()]
            logits = _added(logits, self._counts, amounts)
        if settings.logit_bias:
            logits = _added(logits, settings.logit_bias, list(settings.logit_bias.values()))
        if self._suppressed:
            logits = logits.index_fill(0, upload(self._suppressed, logits.device), -torch.inf)
        if self._constraint:
            logits = _masked(logits, self._constraint.bitmask())

        token = self._kernels.draw(logits, settings.filters, self._random.random())
        if self._constraint:
            token = self._constraint.advance(token)
        self._suppressed = settings.suppressed
        if self._seen:
            self._seen.add(token)
        if settings.presence_penalty or settings.frequency_penalty:
            self._counts[token] += 1
        return token


def _masked(logits: Tensor, bitmask: bytes) -> Tensor:
    bits = numpy.unpackbits(numpy.frombuffer(bitmask, "u1"), count=len(logits), bitorder="little")
    return torch.where(torch.from_numpy(bits.view(bool)).to(logits.device), logits, -torch.inf)


def _added(logits: Tensor, tokens: Collection[int], amounts: list[float]) -> Tensor:
    return logits.index_add(0, upload(tokens, logits.device), logits.new_tensor(amounts))
