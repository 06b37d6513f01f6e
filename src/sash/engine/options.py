"""Declares an option once, for its keyword, its flag, its field in the API and its check."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import field, fields
from typing import Any, Literal, NamedTuple

from sash.errors import SashError

Check = Callable[[str, Any], Any]  # takes the name and the value, and gives the value to keep
Trait = Literal[
    "no flag",  # the commands lack it
    "lossy",  # it changes the model's results
    "kernel",  # the sampling kernel gets it, under its name
    "stored",  # a generation config may give its default
    "samples",  # giving it turns sampling on, even for a model that is greedy by default
]


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str
    check: Check | None
    traits: Collection[Trait]


def option[T](default: T, help: str, check: Check | None = None, *traits: Trait) -> T:
    """A field of a dataclass."""
    return field(default=default, metadata={"option": (help, check, traits)})


def options_of(record: Any, trait: Trait | None = None) -> list[Option]:
    declared = [f for f in fields(record) if f.metadata]
    options = [Option(f.name, f.type, f.default, *f.metadata["option"]) for f in declared]
    return [option for option in options if trait is None or trait in option.traits]


def check_options(record: object) -> None:
    """For a frozen dataclass's `__post_init__`. A default of None is not checked."""
    for option in options_of(record):
        value = getattr(record, option.name)
        if option.check and not (value is None and option.default is None):
            object.__setattr__(record, option.name, option.check(option.name, value))


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    if unknown := set(given) - set(known):
        names = ", ".join(sorted(known))
        raise SashError(f"there is no option {min(unknown)}; the options are {names}")
