"""Greedy replies to real prompts, given as token ids, with or without speculation."""

import os
import zlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import httpx

from benchmarks.contenders.server import start
from benchmarks.worker import HOME, Figures
from sash.engine.config import EngineConfig
from sash.engine.core import Engine


def _digest(replies: Sequence[Sequence[int]]) -> int:
    return zlib.crc32(str(replies).encode())


class _Replies:
    """One engine's replies. Only the steps in which no prompt is read are timed."""

    def __init__(self, engine: Engine, prompts: list[list[int]], new_tokens: int) -> None:
        engine.clear_cache()
        requests = engine.inputs.text(prompts, {"max_tokens": new_tokens, "temperature": 0})
        for request in requests:
            engine.add(request)
        self._engine, self.unfinished = engine, len(requests)
        self.tokens: dict[str, list[int]] = {request.id: [] for request in requests}
        self.decoded, self.seconds = 0, 0.0

    def step(self) -> None:
        started = perf_counter()
        updates = self._engine.step()
        if not any(update.prefilled for update in updates):
            self.seconds += perf_counter() - started
            self.decoded += sum(len(update.tokens) for update in updates)
        for update in updates:
            self.tokens[update.request_id] += [drawn.token for drawn in update.tokens]
            self.unfinished -= update.is_last


def sash_modes(model: str, modes: dict[str, dict[str, Any]]) -> Callable[..., Figures]:
    """The engine that is furthest behind takes the next step, so all meet the same noise."""
    engines = {name: Engine(EngineConfig(model, **options)) for name, options in modes.items()}

    def measure(prompts: list[list[int]], new_tokens: int, only: Sequence[str] = ()) -> Figures:
        runs = {name: _Replies(engines[name], prompts, new_tokens) for name in only or engines}
        while unfinished := [run for run in runs.values() if run.unfinished]:
            min(unfinished, key=lambda run: run.decoded).step()
        return {
            name: {"decode": run.decoded / run.seconds, "text": _digest([*run.tokens.values()])}
            for name, run in runs.items()
        }

    return measure


def llama_server(model: str, flags: list[str]) -> Callable[..., Figures]:
    command = [HOME / "llama/native/llama-server", "-m", model, "-c", 1024, "-np", 1, "-fa", "on"]
    _, url = start(list(map(str, [*command, "-t", len(os.sched_getaffinity(0)), *flags])))

    def measure(prompts: list[list[int]], new_tokens: int) -> Figures:
        body = {"prompt": prompts[0], "n_predict": new_tokens, "temperature": 0}
        body["return_tokens"] = True
        reply = httpx.post(f"{url}/completion", json=body, timeout=None, trust_env=False).json()
        rate = (len(reply["tokens"]) - 1) / reply["timings"]["predicted_ms"] * 1e3
        return {"decode": rate, "text": _digest([reply["tokens"]])}

    return measure
