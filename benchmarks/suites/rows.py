"""What a step of several rows of one sequence costs, in steps of one row."""

import random
from statistics import median
from time import perf_counter

import sash
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race
from sash.model.step import Chunk

ROWS = (1, 2, 3, 4, 6, 8, 16)
CONTEXT, TURNS = 512, 15


def run(race: Race) -> None:
    table: list[dict[str, object]] = []
    for kind in ("BF16", "Q4_0"):
        turns = _turns(sash.LLM(ensure_gguf("gemma-3-1b", kind), reuse=False))
        costs = {str(rows): median(turn[rows] / turn[1] for turn in turns) for rows in ROWS[1:]}
        table.append({"Weights": kind, **costs})
    race.table("gemma-3-1b: a step with logits for every row, in steps of one row", table)


def _turns(llm: sash.LLM) -> list[dict[int, float]]:
    cache, runner = llm.cache, llm.engine.runner
    sequence, rng = cache.cold(CONTEXT, all_rows=True), random.Random(0)

    def step(rows: int) -> float:
        start, tokens = sequence.position, rng.choices(range(256), k=rows)
        cache.allocate(sequence, start + rows)
        started = perf_counter()
        hidden = runner.forward([Chunk(tokens, start, sequence.plan.cone, sequence.tables)])
        runner.decoder.head(hidden[-max(ROWS) :])
        seconds = perf_counter() - started
        cache.commit(sequence, start + rows, range)
        return seconds

    step(CONTEXT)
    return [{rows: step(rows) for rows in ROWS} for _ in range(TURNS)]
