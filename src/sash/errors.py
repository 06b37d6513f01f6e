"""The one error that Sash raises on purpose, and the checks of plain numbers that raise it."""

import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real


class SashError(ValueError):
    """Sash refused an input. The message names the cause, and nothing was harmed."""

    def __str__(self) -> str:
        return str(self.args[0])  # a subclass keeps its fields in the others, so that it pickles


class PromptTooLong(SashError):
    """`length` is the prompt's tokens. For a text far over the limit, it is an estimate."""

    def __init__(self, message: str, length: int, limit: int) -> None:
        super().__init__(message, length, limit)
        self.length, self.limit = length, limit


@contextmanager
def prefixed_errors(prefix: str) -> Iterator[None]:
    """Says where a refusal came from."""
    try:
        yield
    except SashError as error:
        if not prefix:
            raise
        raise type(error)(f"{prefix}{error}", *error.args[1:]) from error


def shown(value: object) -> str:
    """For a message: its repr, cut short."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits
        return "a huge number"


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SashError(f"{name} must be a whole number of at least {least}, not {shown(value)}")
    if most is not None and int(value) > most:
        raise SashError(f"{name} must be at most {most:,}, not {shown(value)}")
    return int(value)


def positive_number(name: str, value: object) -> float:
    # Compared as it is, since an integer may be too large for a float.
    if not isinstance(value, Real) or value <= 0 or not value <= sys.float_info.max:
        raise SashError(f"{name} must be a finite number above 0, not {shown(value)}")
    return float(value)


def number_between(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, Real) or value < low or not value <= high:
        raise SashError(f"{name} must be a number from {low} to {high}, not {shown(value)}")
    return float(value)
