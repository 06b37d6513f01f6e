"""Chooses each next token of one request."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from sash.engine.options import Settings
from sash.kernels.interface import AnyKernels
from sash.kernels.memory import upload


class Sampler:
    def __init__(self, kernels: AnyKernels, settings: Settings, prompt: Sequence[int]) -> None:
        self._kernels = kernels
        self._filters = settings.filters
        self._penalty = settings.repetition_penalty
        self._random = random.Random(settings.seed)
        self._seen = set(prompt) if self._penalty != 1 else None

    def choose(self, logits: Tensor) -> int:
        """Leaves `logits` as they are."""
        if self._seen is not None:
            seen = upload(self._seen, logits.device)
            own = logits[seen]
            penalised = torch.where(own > 0, own / self._penalty, own * self._penalty)
            logits = logits.index_put((seen,), penalised.nan_to_num())
        token = self._kernels.draw(logits, self._filters, self._random.random())
        if self._seen is not None:
            self._seen.add(token)
        return token
