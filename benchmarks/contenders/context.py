"""Decode deep in a context. No engine computes the prompt, which would take the peers hours."""

import os
import re
from collections.abc import Callable
from time import perf_counter
from unittest.mock import patch

import sash
from benchmarks.contenders.clock import compiled
from benchmarks.contenders.engines import LLAMA_BENCH, llama_bench, rate_in
from benchmarks.worker import Figures
from sash.model.runner import StepResult

_BATCH = 512  # prompt tokens that llama-bench computes at a time


def in_sash(model: str) -> Callable[..., Figures]:
    llm = sash.LLM(model, reuse=False, speculate=False, chunk_size=_BATCH)
    engine, skipped = llm.engine, StepResult(None, [()])

    def measure(tokens: int, new_tokens: int) -> Figures:
        options = {"max_tokens": new_tokens + 1, "temperature": 0, "ignore_eos": True}
        engine.add(*llm.inputs.text([[10] * (tokens + 1)], options))
        with patch.object(engine.runner, "submit", return_value=lambda: skipped):
            for _ in range(tokens // _BATCH):
                engine.step()
        engine.step()
        started, updates = perf_counter(), [engine.step()[0] for _ in range(new_tokens)]
        rate = new_tokens / (perf_counter() - started)
        return {"decode": rate, "kv_bytes": updates[-1].stats.kv_bytes}

    return measure


def in_llama(model: str, ik_program: str | None) -> Callable[..., Figures]:
    os.environ["LD_PRELOAD"] = str(compiled("skip_prompt"))

    def measure(tokens: int, new_tokens: int) -> Figures:
        os.environ["SKIPPED_BATCHES"] = str(tokens // _BATCH)
        if ik_program:
            test = ["-w", 0, "-rtr", 1, "-thp", 1, "-n", 0, "-gp", f"{tokens},{new_tokens}"]
        else:
            test = ["--no-warmup", "-lm", "none", "-d", tokens, "-n", new_tokens]
        printed = llama_bench(ik_program or LLAMA_BENCH, model, "-v", "-p", 0, *test)
        sizes = re.findall(r"KV buffer size = +([\d.]+) MiB", printed)
        return {"decode": rate_in(printed), "kv_bytes": 2**20 * sum(map(float, sizes))}

    return measure
