"""Rows of a tensor that stays in its file, for a table that is large and little read."""

import os
import weakref
from collections.abc import Sequence

import numpy as np

from sash.errors import SashError
from sash.files.tensor_file import MappedTensors
from sash.kernels.arrays import HostArray


class RowReader:
    """It keeps the file open, so that may be moved, replaced or deleted, but not written to."""

    def __init__(self, file: MappedTensors, name: str) -> None:
        self._path, self._offset = file.path, file.tensors[name].offset
        first = file.read(name, slice(1))
        self._dtype, self._width = first.dtype, first.shape[1]
        with file:
            self._descriptor = os.open(file.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._version = self._current_version()

    def read(self, rows: Sequence[int]) -> HostArray:
        out = np.empty((len(rows), self._width), self._dtype)
        size = out.strides[0]
        starts = [self._offset + row * size for row in rows]
        try:
            for start in starts[1:]:  # so that a disk works on them all at once
                os.posix_fadvise(self._descriptor, start, size, os.POSIX_FADV_WILLNEED)
            for target, start in zip(out, starts, strict=True):
                os.preadv(self._descriptor, [target], start)
            is_unchanged = self._current_version() == self._version
        except OSError as error:
            raise SashError(f"cannot read {self._path}: {error.strerror}") from error
        if not is_unchanged:
            raise SashError(f"{self._path} has changed since the model was loaded; load it again")
        return out

    def _current_version(self) -> tuple[int, int]:
        """Not the ctime, which moving or deleting the file changes too."""
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
