"""Runs contenders in turn, saves each result as it comes, and gives medians."""

import json
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.worker import Contender, Figures, Worker

Medians = dict[str, Figures]  # by contender
Turns = dict[str, list[Figures]]

# A contender that has spent this many seconds on a case takes no more turns at it.
_CASE_BUDGET_SECONDS = 60


class Race:
    def __init__(self, results: Path, rounds: int, alone: bool, only: str = "") -> None:
        self._results = results
        self._rounds, self._only = rounds, only
        self.alone = alone  # without the peers
        self._workers: dict[str, Worker] = {}

    def chosen[T](self, cases: Iterable[T]) -> list[T]:
        return [case for case in cases if re.search(self._only, str(case))]

    @contextmanager
    def heat(self) -> Iterator[None]:
        """Keeps the contenders' processes loaded until the block ends."""
        try:
            yield
        finally:
            while self._workers:
                self._workers.popitem()[1].close()

    def run(self, contenders: Sequence[Contender], case: Figures, repeats: int = 1) -> Medians:
        """`repeats` multiplies the rounds, for cases that are quick."""
        return _medians(self.turns(contenders, case, self._rounds * repeats))

    def once(self, contenders: Sequence[Contender], case: Figures) -> Medians:
        """Runs one round, for a case that is deterministic or that a first run would change."""
        return _medians(self.turns(contenders, case, 1))

    def turns(
        self,
        contenders: Sequence[Contender],
        case: Figures,
        rounds: int = 0,
        budget: float = _CASE_BUDGET_SECONDS,
    ) -> Turns:
        """The figures of each turn, in order."""
        answers: dict[str, list[Figures]] = defaultdict(list)
        spent: dict[str, float] = defaultdict(float)
        for _ in range(rounds or self._rounds):
            for contender in contenders:
                if spent[contender.name] > budget:
                    continue
                if contender.name not in self._workers:
                    self._workers[contender.name] = Worker(contender)
                started = time.perf_counter()
                answer = self._workers[contender.name].ask(case)
                spent[contender.name] += time.perf_counter() - started
                answers[contender.name].append(answer)
                line = {"contender": contender.name, **contender.arguments, **case, **answer}
                with self._results.open("a") as file:
                    print(json.dumps(line), file=file)
                print(".", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
        return answers

    def table(self, title: str, rows: Sequence[dict[str, object]]) -> None:
        """Prints Markdown, and saves it beside the results."""
        columns = list(dict.fromkeys(key for row in rows for key in row))
        lines: list[Iterable[str]] = [columns, ["---"] * len(columns)]
        lines += ([_cell(row.get(column, "")) for column in columns] for row in rows)
        text = f"\n{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
        print(text, flush=True)
        with self._results.with_suffix(".md").open("a") as file:
            file.write(text)


def with_spread(values: Sequence[float]) -> str:
    """The median, and half the range."""
    middle = statistics.median(values)
    text = f"{middle:,.{int(middle < 100)}f}"
    return f"{text} ±{(max(values) - min(values)) / 2 / middle:.0%}" if values[1:] else text


def _medians(turns: Turns) -> Medians:
    return {
        name: {key: statistics.median(answer[key] for answer in samples) for key in samples[0]}
        for name, samples in turns.items()
    }


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
