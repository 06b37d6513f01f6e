"""A whole command, from its start to its exit."""

import os
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from benchmarks.worker import Figures


def command(words: list[str]) -> Callable[..., Figures]:
    def measure(uncached: str = "") -> Figures:
        """`uncached` names a file that it must read from the disk."""
        if uncached:
            with Path(uncached).open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = perf_counter()
        no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        process = os.posix_spawn(words[0], words, os.environ, file_actions=no_input)
        _, status, usage = os.wait4(process, 0)
        if status:
            raise RuntimeError(f"{words} ended with the status {status}")
        return {"seconds": perf_counter() - started, "peak_bytes": usage.ru_maxrss * 1024}

    return measure
