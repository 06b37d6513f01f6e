"""Greedy replies to real prompts, given as token ids, with or without speculation."""

import os
import socket
import subprocess
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import httpx

from benchmarks.worker import HOME, Figures


def _figures(tokens: Sequence[int], seconds: float) -> Figures:
    return {"decode": (len(tokens) - 1) / seconds, "text": zlib.crc32(str(tokens).encode())}


def sash_engine(model: str, **options: Any) -> Callable[..., Figures]:
    import sash

    llm = sash.LLM(model, **options)

    def measure(prompts: list[list[int]], new_tokens: int) -> Figures:
        outputs = llm.generate_many(prompts, max_tokens=new_tokens, temperature=0)
        seconds = sum(out.stats.decode_seconds for out in outputs) / len(outputs)
        return _figures([token for out in outputs for token in out.tokens], seconds)

    return measure


def llama_server(model: str, flags: list[str]) -> Callable[..., Figures]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [HOME / "llama/native/llama-server", "-m", model, "-c", 2048, "-np", 1, "-fa", "on"]
    command += ["-t", len(os.sched_getaffinity(0)), "--host", "127.0.0.1", "--port", port, *flags]
    server = subprocess.Popen(list(map(str, command)))
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                break
        time.sleep(0.2)

    def measure(prompts: list[list[int]], new_tokens: int) -> Figures:
        body = {"prompt": prompts[0], "n_predict": new_tokens, "temperature": 0}
        reply = client.post("/completion", json=body | {"return_tokens": True}).json()
        return _figures(reply["tokens"], reply["timings"]["predicted_ms"] / 1e3)

    return measure
