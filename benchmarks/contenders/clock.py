"""Times work on either device."""

from collections.abc import Callable
from time import perf_counter

import torch

_GPU_REPEATS = 10


def seconds(call: Callable[[], object], device: str = "cpu") -> float:
    """On a GPU the calls are queued back to back, as a model's layers are."""
    if device == "cpu":
        started = perf_counter()
        call()
        return perf_counter() - started
    call()
    torch.cuda.synchronize()
    started = perf_counter()
    for _ in range(_GPU_REPEATS):
        call()
    torch.cuda.synchronize()
    return (perf_counter() - started) / _GPU_REPEATS
