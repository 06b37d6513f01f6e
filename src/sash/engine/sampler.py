"""Chooses each next token of one request."""

import random
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from sash.engine.constraint import Constraint
from sash.engine.options import Settings
from sash.kernels.interface import AnyKernels
from sash.kernels.memory import upload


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
        if self._constraint:
            logits = self._constraint.masked(logits)

        token = self._kernels.draw(logits, settings.filters, self._random.random())
        if self._seen:
            self._seen.add(token)
        if settings.presence_penalty or settings.frequency_penalty:
            self._counts[token] += 1
        if self._constraint:
            self._constraint.add(token)
        return token


def _added(logits: Tensor, tokens: Collection[int], amounts: list[float]) -> Tensor:
    return logits.index_add(0, upload(tokens, logits.device), logits.new_tensor(amounts))
