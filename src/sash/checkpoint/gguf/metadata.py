"""A GGUF file's keys and values. Long lists stay as bytes until they are asked for."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sash.errors import SashError, shown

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
            return list(struct.unpack_from(f"<{self.count}{self.code}", self.data))
        data, texts, end = self.data, [], 0
        for _ in range(self.count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts

    def find(self, texts: Iterable[str]) -> dict[str, int]:
        """The indices of those that this list of strings has. It is read only up to the last."""
        wanted = {LENGTH.pack(len(text.encode())) + text.encode(): text for text in texts}
        data, found, index, start = self.data, {}, 0, 0
        # A match may also lie inside another string, so it counts only at the start of one.
        places = {at: text for item, text in wanted.items() for at in _places(item, data)}
        for at in sorted(places):
            while start < at:
                start += LENGTH.size + LENGTH.unpack_from(data, start)[0]
                index += 1
            if start == at:
                found[places[at]] = index
        return found


class Metadata:
    """Each value is checked when it is read. `unread` then tells what no one has accounted for."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values, self._read = values, set[str]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def copy(self) -> dict[str, object]:
        return dict(self._values)

    def raw(self, key: str) -> object:
        """A number, a string, a `PackedList`, or None if the key is absent."""
        self._read.add(key)
        return self._values.get(key)

    def get[T, D](self, key: str, kind: type[T], default: D) -> T | D:
        return default if (value := self.raw(key)) is None else _checked(key, value, kind)

    def require[T](self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind, None)) is None:
            raise SashError(f"the key {key} is missing")
        return value

    def packed(self, key: str, kind: type) -> PackedList | None:
        """A list whose type is checked, but which is not unpacked."""
        if (value := self.raw(key)) is None:
            return None
        if not isinstance(value, PackedList):
            raise SashError(f"{key} must be a list, not {shown(value)}")
        if value.count:  # all are of one type
            (first,) = replace(value, count=1).unpack()
            _checked(f"each item of {key}", first, kind)
        return value

    def items[T](self, key: str, kind: type[T]) -> list[T] | None:
        return None if (value := self.packed(key, kind)) is None else value.unpack()

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]


def _places(part: bytes, data: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(part, at + 1)) >= 0:
        yield at


def _checked[T](key: str, value: object, kind: type[T]) -> T:
    # Writers differ in whether they store a whole number as a float, or a flag as 0 and 1.
    if type(value) is int and (kind is float or (kind is bool and value in (0, 1))):
        value = float(value) if kind is float else bool(value)
    if type(value) is not kind:
        found = "a list" if isinstance(value, PackedList) else shown(value)
        raise SashError(f"{key} must be {_DESCRIPTIONS[kind]}, not {found}")
    return value
