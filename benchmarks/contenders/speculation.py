"""Replies to real prompts, given as token ids, with or without speculation."""

import zlib
from collections.abc import Callable
from time import perf_counter, sleep

import httpx

import sash
from benchmarks.contenders.server import start
from benchmarks.worker import CORES, LLAMA, Figures
from sash.engine.core import Engine

_TURN = 32  # tokens for each request


class _Replies:
    """One engine's replies. Only the steps after all have their first token are timed."""

    def __init__(self, engine: Engine, prompts: list[list[int]], options: Figures) -> None:
        engine.clear_cache()
        self._engine, self.tokens, self.timed, self.seconds = engine, dict[str, list[int]](), 0, 0.0
        for index, prompt in enumerate(prompts):
            (request,) = engine.inputs.text([prompt], options | {"seed": index})
            engine.add(engine.validated(request))
            self.tokens[request.id] = []

    def take_turn(self) -> bool:
        """Returns whether any reply goes on."""
        sleep(0.002)  # until the last engine's threads have stopped spinning
        goal = self.timed + _TURN * len(self.tokens)
        while (goes_on := any(self._engine.stats()[:2])) and self.timed < goal:
            is_timed, started, updates = (
                all(self.tokens.values()),
                perf_counter(),
                self._engine.step(),
            )
            self.seconds += is_timed * (perf_counter() - started)
            for update in updates:
                self.tokens[update.request_id] += [drawn.token for drawn in update.tokens]
                self.timed += is_timed * len(update.tokens)
        return goes_on


def sash_modes(model: str, modes: dict[str, Figures]) -> Callable[..., Figures]:
    """The engines take short turns, so that all meet the same noise."""
    engines = {name: sash.LLM(model, **options).engine for name, options in modes.items()}

    def measure(prompts: list[list[int]], options: Figures) -> Figures:
        replies = {name: _Replies(engine, prompts, options) for name, engine in engines.items()}
        unfinished = list(replies.values())
        while unfinished:
            unfinished = [reply for reply in unfinished if reply.take_turn()]
        return {n: _figures([*r.tokens.values()], r.timed / r.seconds) for n, r in replies.items()}

    return measure


def _figures(tokens: object, rate: float) -> Figures:
    return {"decode": rate, "text": zlib.crc32(str(tokens).encode())}


def llama_server(model: str, flags: list[str]) -> Callable[..., Figures]:
    command = [LLAMA / "native/llama-server", "-m", model, "-c", 1024, "-np", 1, "-fa", "on"]
    _, url = start(list(map(str, [*command, "-t", CORES, *flags])))

    def measure(prompts: list[list[int]], options: Figures) -> Figures:
        body = options | {"prompt": prompts[0], "seed": 0, "min_p": 0, "return_tokens": True}
        reply = httpx.post(f"{url}/completion", json=body, timeout=None, trust_env=False).json()
        seconds = reply["timings"]["predicted_ms"] / 1e3
        return _figures(reply["tokens"], (len(reply["tokens"]) - 1) / seconds)

    return measure
