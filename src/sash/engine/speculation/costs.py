"""What further rows and guesses add to the time of a step, learnt from the steps themselves.

The machine's speed drifts and contexts grow, so only the ratio of two consecutive steps is used.
"""

import math
from itertools import accumulate, pairwise

MAX_ROWS = 192

# Within each of these ranges, the time of a step is a power of its rows.
_RANGES = list(pairwise((1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, MAX_ROWS)))
_PLACES = {  # a count's range, and how far into that it lies
    rows: (index, math.log(rows / low) / math.log(high / low))
    for index, (low, high) in enumerate(_RANGES)
    for rows in range(low, high + 1)
}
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
        self.seconds = 1000.0  # of a step of one row; too many until one has been timed
        self._log_starts = list(accumulate(self._log_growth, initial=0.0))

    def __call__(self, rows: int) -> float:
        return self.seconds * self.of_rows(rows)

    def of_rows(self, rows: int) -> float:
        """In steps of one row."""
        index, share = _PLACES[rows]
        return math.exp(self._log_starts[index] + share * self._log_growth[index])

    def record(self, sequences: int, rows: int, seconds: float) -> None:
        """Learns from the time of a step in which every sequence decoded."""
        last_sequences, last_rows, last_seconds = self._last
        self._last = sequences, rows, seconds
        if sequences == last_sequences and rows != last_rows:
            expected = self.of_rows(rows) / self.of_rows(last_rows)
            error = math.log(seconds / last_seconds / expected) * (1 if rows > last_rows else -1)
            self._correct(min(rows, last_rows), max(rows, last_rows), error)
        self.seconds = min(seconds / self.of_rows(rows), self.seconds * 1.1)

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
        self._log_starts = list(accumulate(self._log_growth, initial=0.0))


class GuessTime:
    """The mean time of one guess of some kind.

    It rises slowly from a share of the first time, since a guess that had to read a prompt or copy
    many rows is no guide.
    """

    def __init__(self, first_share: float) -> None:
        self.seconds, self._first_share = 0.0, first_share

    def record(self, seconds: float) -> None:
        mean = self.seconds or seconds * self._first_share
        self.seconds = mean + (min(seconds, 3 * mean) - mean) / 5

    def fade(self, factor: float) -> None:
        """For a guess that was not made, so that one slow moment does not rule out all others."""
        self.seconds *= factor
