"""Times work on the CPU or the GPU, and reads peak memory."""

import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from timeit import timeit

import psutil

_GPU_REPEATS = 10


def seconds(call: Callable[[], object], device: str = "cpu") -> float:
    """On a GPU the calls are queued back to back, as a model's layers are."""
    if device == "cpu":
        return timeit(call, number=1)  # which keeps the garbage collector out
    import torch  # imported late, or it would count among a peer's imports

    call()
    torch.cuda.synchronize()
    started = perf_counter()
    for _ in range(_GPU_REPEATS):
        call()
    torch.cuda.synchronize()
    return (perf_counter() - started) / _GPU_REPEATS


def peak_bytes() -> int:
    """The resident high-water marks of this process and its children.

    getrusage would not do: it inherits the high-water mark of the parent process.
    """
    process = psutil.Process()
    statuses = (
        Path(f"/proc/{p.pid}/status").read_text() for p in (process, *process.children(True))
    )
    return 1024 * sum(int(kb) for text in statuses for kb in re.findall(r"VmHWM:\s*(\d+)", text))
