"""What further rows add to the time of a step, learnt from the steps themselves.

The machine's speed drifts and contexts grow, so only the ratio of two consecutive steps is used.
"""

import math
from itertools import accumulate, pairwise

MAX_ROWS = 192

# Within each of these ranges, the time of a step is a power of its rows.
_RANGES = list(pairwise((1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, MAX_ROWS)))
_FIRST_GUESS = 0.08  # for a row, in steps of one row
_LEARNING_RATE = 0.15
_LARGEST_ERROR = 0.25  # beyond it, a step was more likely disturbed than mispredicted


class StepCosts:
    def __init__(self) -> None:
        self._log_growth = [
            math.log((1 + _FIRST_GUESS * (high - 1)) / (1 + _FIRST_GUESS * (low - 1)))
            for low, high in _RANGES
        ]
        self._last = 0, 0, 0.0
        self.of_rows: list[float] = []  # in steps of one row
        self.seconds = math.inf  # of such a step
        self._tabulate()

    def record(self, sequences: int, rows: int, seconds: float) -> None:
        """Learns from the time of a step in which every sequence decoded."""
        last_sequences, last_rows, last_seconds = self._last
        self._last = sequences, rows, seconds
        if sequences == last_sequences and rows != last_rows:
            expected = self.of_rows[rows] / self.of_rows[last_rows]
            error = math.log(seconds / last_seconds / expected) * (1 if rows > last_rows else -1)
            self._correct(min(rows, last_rows), max(rows, last_rows), error)
        self.seconds = min(seconds / self.of_rows[rows], self.seconds * 1.1)

    def _correct(self, fewer: int, more: int, error: float) -> None:
        """A step of normalised least mean squares, over the ranges between the two counts."""
        shares = [max(0, min(more, high) - max(fewer, low)) / (high - low) for low, high in _RANGES]
        step = _LEARNING_RATE * min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        step /= max(1, sum(share * share for share in shares))
        for index, (share, (low, high)) in enumerate(zip(shares, _RANGES, strict=True)):
            # No row is free, and none costs as much as the average one.
            linear = math.log(high / low)
            growth = self._log_growth[index] + step * share
            self._log_growth[index] = min(max(growth, 0.02 * linear), 0.9 * linear)
        self._tabulate()

    def _tabulate(self) -> None:
        by_row = (
            growth * math.log((row + 1) / row) / math.log(high / low)
            for growth, (low, high) in zip(self._log_growth, _RANGES, strict=True)
            for row in range(low, high)
        )
        self.of_rows = [0, *map(math.exp, accumulate(by_row, initial=0))]
