"""The host's share of a GPU's decode step, timed without one: launches and replays do nothing."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.checkpoints import hollow
from benchmarks.race import Race
from sash.engine.config import EngineConfig
from sash.engine.core import Engine

MODEL, BATCH = "gemma-3-270m", 64
ROUNDS, STEPS = 7, 128  # in each round, every request fills two pages
SAMPLING = {"Greedy": {"temperature": 0}, "Sampled": {"temperature": 1, "top_p": 0.9}}


def run(race: Race) -> None:
    rows: list[dict[str, object]] = [
        {"Context": length} | {name: _step(length, options) for name, options in SAMPLING.items()}
        for length in (512, 2048, 8192, 16_384)
    ]
    race.table(f"The host's work for a step at batch {BATCH}, ms", rows)


def _step(length: int, options: dict[str, Any]) -> float:
    from sash.kernels.triton import TritonKernels, sampling
    from sash.kernels.triton.gpu import Interpreter

    class Stub(Interpreter):
        def launch(self, *_: Any, **__: Any) -> None:
            pass

        def graph_capture(self) -> Callable[[Callable[[], Any]], Callable[[], Any]]:
            return lambda run: (lambda result: lambda: result)(run())

        def _multiply(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return torch.zeros(len(x), len(weight))

    kernels = TritonKernels(Stub())
    kernels.proven = True
    with (
        patch("sash.engine.core.engine_kernels", return_value=kernels),
        patch.object(sampling, "choose", lambda _, x, __: torch.zeros(len(x), dtype=torch.int64)),
    ):
        engine = Engine(EngineConfig(hollow(MODEL), chunk_size=8192, kv_budget=2 * 10**9))
        prompts = [[index, *[5] * (length - index)] for index in range(BATCH)]
        for request in engine.inputs.text(prompts, options | {"ignore_eos": True}):
            engine.add(request)
        while any(update.prefilled for update in engine.step()):
            pass
        times = []
        for _ in range(ROUNDS):
            started = perf_counter()
            tokens = sum(len(update.tokens) for _ in range(STEPS) for update in engine.step())
            times.append((perf_counter() - started) / STEPS * 1e3)
            assert tokens == BATCH * STEPS
        return median(times)
