"""A file that is read through memory, and that another program may change meanwhile."""

import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from sash.errors import SashError


class Stamp(NamedTuple):
    """Changes if a file does. Unlike the time of modification, no program can set the ctime."""

    device: int
    inode: int
    size: int
    ctime: int


def stamp_of(file: Path | int) -> Stamp | None:
    """None if the file is gone."""
    try:
        status = os.stat(file)  # noqa: PTH116 (or a descriptor)
    except OSError:
        return None
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


class MappedFile:
    """Should the file be cut short, as `cp` does before it writes, reading gives zeros where it
    would have killed the process. So trust what was read only after `check`, or a `with` block.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.stamp = stamp_of(file.fileno())
                self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:  # the latter for an empty file
            raise SashError(str(error)) from error
        self._guard = None
        with suppress(ImportError):  # a GPU needs no extension
            from sash.kernels.cpu import MappingGuard

            self._guard = MappingGuard.acquire(np.frombuffer(self.mapping, np.uint8))
            weakref.finalize(self.mapping, self._guard.release)

    def check(self) -> None:
        if stamp_of(self.path) != self.stamp or (self._guard and self._guard.faulted):
            raise SashError(f"{self.path} changed, or its disk failed, while it was being read")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A change is the cause of whatever else went wrong."""
        if kind is None or issubclass(kind, Exception):
            self.check()
