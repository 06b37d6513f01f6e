"""The contenders that several suites share."""

import os
from pathlib import Path

from benchmarks.worker import Contender

LIMITS = Contender("machine", "limits:machine")

VLLM_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    # Nothing leaves the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def sash_engine(model: Path | str, name: str = "Sash", **environment: str) -> Contender:
    arguments = {"kind": "sash", "model": str(model), "positions": 0}
    return Contender(name, "engines:engine", arguments, environment=environment)
