"""A token with its log-probability. It has no tensor, so it may cross to any process."""

from collections.abc import Sequence
from typing import NamedTuple


class TokenLogprob(NamedTuple):
    token: int
    logprob: float  # before any penalty, temperature or filter
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens in its place, if asked for
