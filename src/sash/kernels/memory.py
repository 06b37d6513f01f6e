"""Zeroed memory that is committed as it is touched, in huge pages where the system has them."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
# From this size on, malloc never reuses memory: it maps small pages anew for each allocation.
_NEVER_REUSED = 32 << 20


class Reservation:
    """Address space behind a tensor, which keeps it mapped."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        count = math.prod(shape)
        size = count * dtype.itemsize
        # Linux aligns a mapping to huge pages only if its length is a multiple of one.
        self._map = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        if size >= _HUGE_PAGE:
            with suppress(OSError):  # a kernel built without huge pages
                self._map.madvise(mmap.MADV_HUGEPAGE, 0, size - size % _HUGE_PAGE)
        # An ordinary tensor, since it may be written in and out of inference mode.
        with torch.inference_mode(False):
            self.tensor: Tensor = torch.frombuffer(self._map, dtype=dtype, count=count).view(shape)

    def release(self) -> None:
        """Gives the memory back to the system. The tensor stays valid and reads as zeros."""
        self._map.madvise(mmap.MADV_DONTNEED)


def empty_like(x: Tensor) -> Tensor:
    """A contiguous tensor that costs few page faults to fill."""
    if x.nbytes < _NEVER_REUSED:
        return x.new_empty(x.shape)
    return Reservation(x.shape, x.dtype).tensor
