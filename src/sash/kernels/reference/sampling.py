"""Drawing a token in plain PyTorch, by sorting. It stays on the device of the logits."""

import torch
from torch import Tensor

from sash.kernels.interface import Filters


def draw(logits: Tensor, filters: Filters, uniform: float) -> int:
    if filters.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / filters.temperature).exp()
    if filters.top_k or filters.top_p < 1:
        ranked, order = logits.sort(descending=True)
    if filters.top_k:
        weights[logits < ranked[: filters.top_k][-1]] = 0
    if filters.top_p < 1:
        mass = weights[order].cumsum(dim=0)
        weights[logits < ranked[torch.searchsorted(mass, filters.top_p * mass[-1])]] = 0
    weights[weights < filters.min_p] = 0
    mass = weights.cumsum(dim=0)
    return int(torch.searchsorted(mass, uniform * mass[-1], right=True))
