"""How many threads an engine has. `csrc/pool.h` says how they behave on a busy machine."""

import os
import sys
from collections.abc import Callable
from functools import lru_cache

from sash.kernels.cpu._native import Threads
from sash.system import machine


def own_threads(count: int | None) -> Callable[[], Threads]:
    """A pool of Sash's own. Without a `count` it follows torch's, in a program that has torch."""
    pool = lru_cache(1)(Threads)
    if count:
        return lambda: pool(count)
    stated = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    default = (int(stated) if stated.isdecimal() else 0) or machine.usable_cores()
    most = max(default, machine.cpu_quota() or sys.maxsize)  # torch's default ignores a quota

    def threads() -> Threads:
        torch_count = getattr(sys.modules.get("torch"), "get_num_threads", None)
        return pool(min(torch_count(), most) if torch_count else default)

    return threads
