"""A simulation of more cores: one thread times every task, and the tasks are dealt out again.

It leaves out memory bandwidth and the caches, so it shows only how finely the work is cut.
"""

import heapq
import random
from collections.abc import Callable
from statistics import median
from time import perf_counter
from unittest.mock import patch

import sash
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race
from sash.kernels.cpu._native import Threads

FILES = (("gemma-3-1b", "Q4_0"), ("gpt-oss-4-layers", "MXFP4_MOE"))
# Each worker's speed. The last is like a laptop's 6 fast and 8 slow cores.
WORKERS = {"8": [1.0] * 8, "16": [1.0] * 16, "64": [1.0] * 64, "6 + 8": [1.0] * 6 + [0.4] * 8}
LOOP_SECONDS = 2e-6  # assumed, for starting and ending a parallel loop
PROMPT, NEW_TOKENS = 1024, 24


def run(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for name, kind in race.chosen(FILES):
        for workers, speeds in WORKERS.items():
            threads = Threads(len(speeds))
            threads.task_times = []
            with patch("sash.kernels.cpu.threads.own_threads", return_value=lambda t=threads: t):
                llm = sash.LLM(ensure_gguf(name, kind), reuse=False, speculate=False)
            row = {"File": f"{name}, {kind}", "Workers": workers}
            rows.append(row | _phases(llm, threads, speeds))
    race.table("Simulated efficiency: one thread's time, over the workers' time together", rows)


def _phases(llm: sash.LLM, threads: Threads, speeds: list[float]) -> dict[str, object]:
    prompt = random.Random(0).choices(range(256), k=PROMPT)
    llm.generate(prompt[:512], max_tokens=1)  # so that no memory is touched for the first time
    engine = llm.engine
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    engine.add(*engine.inputs.text([prompt], options))

    def steps(count: int) -> Callable[[], object]:
        return lambda: [engine.step() for _ in range(count)]

    prefill, _ = _simulate(steps(PROMPT // 512), threads, speeds)
    decoded = [_simulate(engine.step, threads, speeds) for _ in range(NEW_TOKENS - 2)]
    decode, serial = map(median, zip(*decoded, strict=True))
    return {"Prefill": f"{prefill:.0%}", "Decode": f"{decode:.0%}", "Serial, ms": 1e3 * serial}


def _simulate(
    work: Callable[[], object], threads: Threads, speeds: list[float]
) -> tuple[float, float]:
    """The efficiency, and the seconds that are spent outside the loops of several tasks."""
    threads.task_times, started = [], perf_counter()
    work()
    alone = perf_counter() - started
    loops = [tasks for tasks in threads.task_times or () if len(tasks) > 1]
    serial = alone - sum(map(sum, loops))
    together = serial + sum(_loop_seconds(tasks, speeds) for tasks in loops)
    return alone / (sum(speeds) * together), serial


def _loop_seconds(tasks: list[float], speeds: list[float]) -> float:
    """Each task goes to the worker that is free first."""
    workers = sorted((0.0, 1 / speed) for speed in speeds)
    for seconds in tasks:
        end, slowness = workers[0]
        heapq.heapreplace(workers, (end + seconds * slowness, slowness))
    return max(workers)[0] + LOOP_SECONDS
