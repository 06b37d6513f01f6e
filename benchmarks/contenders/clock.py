"""What the contenders measure with: the clock, peak memory, and helpers in C++."""

import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from timeit import timeit

import psutil

from benchmarks.worker import HOME


def seconds(call: Callable[[], object]) -> float:
    return timeit(call, number=1)  # which keeps the garbage collector out


def peak_bytes() -> int:
    """The resident high-water marks of this process and its children.

    getrusage would not do: it inherits the high-water mark of the parent process.
    """
    process = psutil.Process()
    statuses = (
        Path(f"/proc/{p.pid}/status").read_text() for p in (process, *process.children(True))
    )
    return 1024 * sum(int(kb) for text in statuses for kb in re.findall(r"VmHWM:\s*(\d+)", text))


def compiled(name: str) -> Path:
    source, library = Path(__file__).with_name(f"{name}.cpp"), HOME / f"{name}.so"
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return library
