"""Long contexts: the rate of decode and the size of the cache, for gemma-3-4b's whole shape."""

from statistics import median

from benchmarks.gguf_files import ensure_gguf, with_inert_layers
from benchmarks.race import Race
from benchmarks.suites.common import IK_LLAMA_BENCH
from benchmarks.worker import Contender

LAYERS, LENGTHS, NEW_TOKENS = 34, (2048, 32_768, 130_560), 32


def run(race: Race) -> None:
    model = {"model": str(with_inert_layers(ensure_gguf("gemma-3-4b-12-layers", "Q4_K_M"), LAYERS))}
    programs = {"ik_llama.cpp": IK_LLAMA_BENCH} if IK_LLAMA_BENCH else {}
    contenders = [Contender("Sash", "context:in_sash", model)] + [
        Contender(name, "context:in_llama", model | {"ik_program": program})
        for name, program in ({} if race.alone else programs | {"llama.cpp": None}).items()
    ]
    rows: list[dict[str, object]] = []
    for tokens in race.chosen(LENGTHS):
        with race.heat():
            turns = race.turns(contenders, {"tokens": tokens, "new_tokens": NEW_TOKENS})
        for name, figures in turns.items():
            rows.append({"Tokens": tokens, "Engine": name})
            rows[-1]["Decode, tokens/s"] = median(turn["decode"] for turn in figures)
            rows[-1]["Cache, GB"] = figures[0]["kv_bytes"] / 1e9
    race.table("gemma-3-4b's shape in Q4_K_M, deep in a context", rows)
