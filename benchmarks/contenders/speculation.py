"""Greedy replies to real prompts, given as token ids, with or without speculation."""

import zlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

import httpx

import sash
from benchmarks.contenders.server import start
from benchmarks.worker import CORES, LLAMA, Figures
from sash.engine.core import Engine


class _Reply:
    """One engine's reply. Only the steps after its first token are timed."""

    def __init__(self, engine: Engine, prompt: list[int], new_tokens: int) -> None:
        engine.clear_cache()
        engine.add(*engine.inputs.text([prompt], {"max_tokens": new_tokens, "temperature": 0}))
        self._engine, self.tokens, self.seconds, self.ended = engine, list[int](), 0.0, False

    def step(self) -> None:
        started, updates = perf_counter(), self._engine.step()
        self.seconds += perf_counter() - started if self.tokens else 0
        for update in updates:
            self.tokens += [drawn.token for drawn in update.tokens]
            self.ended = update.is_last


def sash_modes(model: str, modes: dict[str, dict[str, Any]]) -> Callable[..., Figures]:
    """The engine that is furthest behind takes the next step, so all meet the same noise."""
    engines = {name: sash.LLM(model, **options).engine for name, options in modes.items()}

    def measure(prompt: list[int], new_tokens: int) -> Figures:
        replies = {name: _Reply(engine, prompt, new_tokens) for name, engine in engines.items()}
        while unfinished := [reply for reply in replies.values() if not reply.ended]:
            min(unfinished, key=lambda reply: len(reply.tokens)).step()
        return {name: _figures(reply.tokens, reply.seconds) for name, reply in replies.items()}

    return measure


def _figures(tokens: list[int], seconds: float) -> Figures:
    return {"decode": (len(tokens) - 1) / seconds, "text": zlib.crc32(str(tokens).encode())}


def llama_server(model: str, flags: list[str]) -> Callable[..., Figures]:
    command = [LLAMA / "native/llama-server", "-m", model, "-c", 1024, "-np", 1, "-fa", "on"]
    _, url = start(list(map(str, [*command, "-t", CORES, *flags])))

    def measure(prompt: list[int], new_tokens: int) -> Figures:
        body = {"prompt": prompt, "n_predict": new_tokens, "temperature": 0, "return_tokens": True}
        reply = httpx.post(f"{url}/completion", json=body, timeout=None, trust_env=False).json()
        return _figures(reply["tokens"], reply["timings"]["predicted_ms"] / 1e3)

    return measure
