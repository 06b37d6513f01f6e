"""A GGUF file's keys and values. Long lists stay as bytes until they are asked for."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sash.errors import SashError, shown

T = TypeVar("T")
D = TypeVar("D")

STRING = "s"  # beside the codes of the struct module
LENGTH = struct.Struct("<Q")
_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class PackedList:
    code: str
    count: int
    data: bytes  # as stored, and already checked to hold `count` items

    def unpack(self) -> list[Any]:
        if self.code != STRING:
            return list(struct.unpack(f"<{self.count}{self.code}", self.data))
        data, texts, end = self.data, [], 0
        for _ in range(self.count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


class Metadata:
    """Each value is checked when it is read. `unread` then tells what no one has accounted for."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values, self._read = values, set[str]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def raw(self, key: str) -> object:
        """A number, a string, a `PackedList`, or None if the key is absent."""
        self._read.add(key)
        return self._values.get(key)

    def get(self, key: str, kind: type[T], default: D) -> T | D:
        return default if (value := self.raw(key)) is None else _checked(key, value, kind)

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind, None)) is None:
            raise SashError(f"the key {key} is missing")
        return value

    def items(self, key: str, kind: type[T]) -> list[T] | None:
        if (value := self.raw(key)) is None:
            return None
        if not isinstance(value, PackedList):
            raise SashError(f"{key} must be a list, not {shown(value)}")
        items = value.unpack()
        if items:  # all are of one type
            _checked(f"each item of {key}", items[0], kind)
        return items

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]


def _checked(key: str, value: object, kind: type[T]) -> T:
    # Writers differ in whether they store a whole number as a float, or a flag as 0 and 1.
    if type(value) is int and (kind is float or (kind is bool and value in (0, 1))):
        value = float(value) if kind is float else bool(value)
    if type(value) is not kind:
        found = "a list" if isinstance(value, PackedList) else shown(value)
        raise SashError(f"{key} must be {_DESCRIPTIONS[kind]}, not {found}")
    return value
