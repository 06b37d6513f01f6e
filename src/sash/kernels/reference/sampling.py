"""Sampling in plain PyTorch, by sorting. It stays on the device of the logits."""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from sash.kernels.arrays import HostArray
from sash.kernels.interface import Draw
from sash.kernels.torch_arrays import upload

# A GPU divides by multiplying with the reciprocal, which must stay finite.
MIN_TEMPERATURE = 1e-30


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    tokens = [_choose(_adjusted(logits[draw.row], draw), draw) for draw in draws]
    return torch.stack(tokens).tolist() if tokens else []


def _adjusted(logits: Tensor, draw: Draw) -> Tensor:
    """After the penalties, then the biases, then the masks."""
    settings, device = draw.settings, logits.device
    if draw.seen:
        seen, penalty = upload(draw.seen, device), settings["repetition_penalty"]
        penalized = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        logits = logits.index_put((seen,), penalized.nan_to_num())
    if draw.repeated:
        repeats = upload(draw.repeats, device).double()
        penalties = settings["presence_penalty"] + settings["frequency_penalty"] * repeats
        logits = logits.index_add(0, upload(draw.repeated, device), -penalties.float())
    if draw.biased:
        biases = logits.new_tensor(draw.biases)
        logits = logits.index_add(0, upload(draw.biased, device), biases)
    if draw.suppressed:
        logits = logits.index_fill(0, upload(draw.suppressed, device), -torch.inf)
    if draw.allowed:
        packed = numpy.frombuffer(draw.allowed, numpy.uint8)
        bits = numpy.unpackbits(packed, count=len(logits), bitorder="little").view(bool)
        logits = torch.where(torch.from_numpy(bits).to(device), logits, -torch.inf)
    return logits


def _choose(logits: Tensor, draw: Draw) -> Tensor:
    """The filters apply in this order. A token that ties with the last one kept is kept too."""
    temperature, top_k, top_p = (draw.settings[key] for key in ("temperature", "top_k", "top_p"))
    if temperature == 0:
        return logits.argmax()
    weights = ((logits.double() - logits.max()) / max(temperature, MIN_TEMPERATURE)).exp()
    last = len(logits) - 1
    if top_k or top_p < 1:
        ranked, order = logits.sort(descending=True)
    if top_k:
        weights[logits < ranked[min(int(top_k) - 1, last)]] = 0
    if top_p < 1:
        mass = weights[order].cumsum(dim=0)
        weights[logits < ranked[torch.searchsorted(mass, top_p * mass[-1]).clamp(max=last)]] = 0
    weights[weights < draw.settings["min_p"]] = 0
    # If every token is masked, the weights are NaN. The grammar refuses whichever then comes out.
    return (weights / _waits(len(logits), draw.seed).to(logits.device)).argmax()


def _waits(size: int, seed: int) -> Tensor:
    """An exponentially distributed number for each token, from two rounds of MurmurHash3's mixer.

    The token with the most weight for its wait is a sample: this is the Gumbel-max trick.
    """
    bits = _mixed(_mixed(numpy.arange(size, dtype=numpy.uint32) + seed) ^ seed)
    return torch.from_numpy(-numpy.log1p(-(bits + 0.5) / 2**32))


def _mixed(x: HostArray) -> HostArray:
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = (x ^ x >> shift) * factor
    return x
