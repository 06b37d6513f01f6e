"""Allocation, uploads and free-memory queries, for the CPU and the GPU."""

import ctypes
import math
import mmap
from array import array
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from sash.kernels.interface import CPU

_HUGE_PAGE = 2 << 20
# glibc's largest mmap threshold. From this size on, malloc maps fresh small pages every time.
_MMAP_THRESHOLD = 32 << 20
# Inside a container psutil reports the host's memory, so the cgroup limit is read too.
_CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup", n) for n in ("memory.max", "memory/memory.limit_in_bytes")
]


class Reservation:
    """A tensor of zeros. On the CPU its memory is committed as it is touched, in huge pages where
    the system has them; on a GPU it is all taken at once."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU
    ) -> None:
        count = math.prod(shape)
        self._map = _map(count * dtype.itemsize) if device.type == "cpu" else None
        # Not an inference tensor, which could not be written outside inference mode.
        with torch.inference_mode(False):
            self.tensor = (
                torch.zeros(shape, dtype=dtype, device=device)
                if self._map is None
                else torch.frombuffer(self._map, dtype=dtype, count=count).view(shape)
            )

    def release(self) -> None:
        """Returns the memory to the OS until it is next touched. The contents are lost."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)


def empty_like(x: Tensor) -> Tensor:
    """A contiguous tensor that costs few page faults to fill."""
    if x.nbytes < _MMAP_THRESHOLD:
        return x.new_empty(x.shape)
    return Reservation(x.shape, x.dtype, x.device).tensor


def return_freed_memory() -> None:
    """Trims the heap: malloc otherwise keeps large freed blocks between small live ones."""
    ctypes.CDLL(None).malloc_trim(0)


def upload(integers: Iterable[int], device: torch.device) -> Tensor:
    """Copies to the device as int64, without synchronising with it."""
    host = torch.frombuffer(array("q", integers), dtype=torch.int64)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        resident = psutil.Process().memory_info().rss
        limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
        left = [int(limit) - resident for limit in limits if limit != "max"]
        return min([psutil.virtual_memory().available, *left])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _map(size: int) -> mmap.mmap:
    # Linux aligns a mapping to huge pages only if its length is a multiple of one.
    mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, 0, size - size % _HUGE_PAGE)
    return mapping
