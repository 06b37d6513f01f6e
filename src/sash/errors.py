"""The one error that Sash raises on purpose, and the checks of plain numbers that raise it."""

import math
from numbers import Integral, Real


class SashError(ValueError):
    """Sash refused an input. The message names the cause, and nothing was harmed."""


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SashError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def positive_number(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise SashError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def number_between(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise SashError(f"{name} must be a number from {low} to {high}, not {value!r}")
    return float(value)
