"""Parses and formats token counts, byte sizes and times, such as 32k, 24GiB and 5m."""

import re
from fractions import Fraction

from typer import BadParameter

_NUMBER = r"\s*(-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]{1,20})(?:\.[0-9]{1,20})?)\s*"
_PREFIXES = ("", "k", "m", "g", "t")


def parse_count(text: str) -> int:
    """Contexts are named in powers of two, so 32k is 32,768."""
    if not (found := re.fullmatch(_NUMBER + r"([km]?)\s*", str(text).lower())):
        raise BadParameter(f"{text!r} is not a count, such as 4096, 32k or 1M")
    count = _positive(found[1], text) * 1024 ** _PREFIXES.index(found[2])
    if count.denominator != 1:
        raise BadParameter(f"{text} is not a whole number")
    return int(count)


def parse_bytes(text: str) -> int:
    if not (found := re.fullmatch(_NUMBER + r"(?:([kmgt])(i?)b?|b)\s*", text.lower())):
        raise BadParameter(
            f"{text!r} needs a number and a unit, such as 24GB (10^9) or 24GiB (2^30)"
        )
    return int(
        _positive(found[1], text) * (1024 if found[3] else 1000) ** _PREFIXES.index(found[2] or "")
    )


def parse_seconds(text: str) -> float:
    if not (found := re.fullmatch(_NUMBER + r"([smh]?)\s*", text.lower())):
        raise BadParameter(f"{text!r} is not a time, such as 90s, 5m or 1h")
    return float(_positive(found[1], text) * 60 ** "smh".index(found[2]))


def _positive(digits: str, text: str) -> Fraction:
    if (number := Fraction(digits.replace(",", ""))) <= 0:
        raise BadParameter(f"it must be above 0, not {text}")
    return number


def show_bytes(count: int, binary_too: bool = False) -> str:
    power, digits = (3, 3) if count >= 5e8 else (2, 1) if count >= 1e6 else (1, 1)
    prefix = _PREFIXES[power].upper()
    decimal = f"{count / 1000**power:,.{digits}f} {prefix.replace('K', 'k')}B"
    return f"{decimal} ({count / 1024**power:,.{digits}f} {prefix}iB)" if binary_too else decimal
