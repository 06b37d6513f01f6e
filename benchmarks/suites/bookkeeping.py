"""How the engine's cost grows with what it holds, on a model with next to no weights."""

from collections.abc import Callable
from functools import partial
from statistics import fmean, median
from time import perf_counter
from typing import Any

import sash
from benchmarks.checkpoints import hollow
from benchmarks.race import Race

MODEL = "gemma-3-270m"
_PAGE = list(range(64))
_ROUNDS = 3


def run(race: Race) -> None:
    engine = partial(sash.LLM, hollow(MODEL), speculate=False)

    def batch(prompts: list[list[int]], max_tokens: int, **options: Any) -> float:
        # Every size touches as much fresh memory, whose first use is slow in a virtual machine.
        engines = [engine(**options) for _ in range(max(1, 3000 // len(prompts)))]
        calls = [partial(llm.generate_many, prompts, max_tokens=max_tokens) for llm in engines]
        return fmean(_seconds(partial(call, ignore_eos=True)) for call in calls)

    def one_more(retained: int) -> float:
        llm = engine()
        llm.generate_many(_questions(0, retained), max_tokens=1)
        assert len(llm.cache.prefixes.all()) == retained
        more = _questions(retained, 9)
        return median(_seconds(partial(llm.generate, prompt, max_tokens=1)) for prompt in more)

    def penalized(tokens: int) -> float:
        # In a window, so that attention costs each token the same.
        llm = engine(streaming=sash.Window(60, first=4))
        options = {"max_tokens": tokens, "frequency_penalty": 0.5, "ignore_eos": True}
        return _seconds(partial(llm.generate, [5], **options))

    cases: list[tuple[str, Callable[[int], float], int, int]] = [
        ("One request, by retained sequences", one_more, 10, 10_000),
        ("Prompts with a shared page", lambda n: batch(_questions(0, n), 1), 300, 3000),
        (
            "The same, in 16 MB",
            lambda n: batch(_questions(0, n), 1, kv_budget=16 * 10**6),
            300,
            3000,
        ),
        ("Short prompts, no reuse", lambda n: batch([[5, 6]] * n, 2, reuse=False), 1000, 10_000),
        ("Tokens with a frequency penalty", penalized, 1000, 10_000),
    ]
    rows: list[dict[str, object]] = []
    for name, seconds, few, many in cases:
        turns = [(seconds(few), seconds(many)) for _ in range(_ROUNDS)]
        small, large = (1e3 * median(times) for times in zip(*turns, strict=True))
        row = {
            "Case": name,
            "Sizes": f"{few:,} and {many:,}",
            "Small, ms": small,
            "Large, ms": large,
        }
        rows.append(row | {"Ratio": large / small})
    race.table("The growth of the engine's cost", rows)


def _questions(first: int, count: int) -> list[list[int]]:
    """They share one page, and each has a second page to itself."""
    return [[*_PAGE, n % 256, n // 256, *_PAGE] for n in range(first, first + count)]


def _seconds(action: Callable[[], object]) -> float:
    started = perf_counter()
    action()
    return perf_counter() - started
