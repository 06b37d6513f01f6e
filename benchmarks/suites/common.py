"""The contenders that several suites share."""

import os
from pathlib import Path

from benchmarks.worker import PEER_PYTHON, Contender
from sash.kernels.paths import available_paths

LONG = 16_384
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


def peer_engine(name: str, kind: str, model: Path | str, **options: object) -> Contender:
    arguments = {"kind": kind, "model": str(model), "positions": LONG + 256, **options}
    if kind == "vllm":
        return Contender(name, "engines:engine", arguments, PEER_PYTHON, VLLM_ENVIRONMENT)
    return Contender(name, "engines:engine", arguments)


def peers(model: Path, sequences: int = 1) -> list[Contender]:
    contenders = [
        peer_engine("vLLM", "vllm", model, sequences=sequences),
        peer_engine("llama.cpp", "llama", model, build="native", sequences=sequences),
        peer_engine("transformers", "transformers", model),
    ]
    if "avx512_bf16" not in available_paths():  # then torch is far faster in float32
        contenders.append(
            peer_engine("transformers, float32", "transformers", model, dtype="float32")
        )
    return contenders
