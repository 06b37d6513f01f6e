"""Arrays in torch, on the CPU or on a GPU."""

import math
from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from sash.kernels.arrays import MMAP_THRESHOLD, Arrays, HostArray, Reservation, Shape, dtype_of
from sash.kernels.paging import dtype_name
from sash.system import machine

CPU = torch.device("cpu")


def torch_dtype(dtype: str | torch.dtype) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype_name(dtype))
    return found


def upload(integers: Iterable[int], device: torch.device) -> Tensor:
    """As int64."""
    return upload_array(np.asarray(array("q", integers)), device)


def upload_array(values: HostArray, device: torch.device) -> Tensor:
    """Copies to a GPU without waiting for it. On the CPU it is a view."""
    host = torch.from_numpy(values)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def with_adjacent_features(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


class TorchArrays(Arrays):
    def __init__(self, device: torch.device = CPU) -> None:
        self.device, self._device = str(device), device

    def reserve(self, shape: Shape, dtype: str | torch.dtype) -> Reservation:
        count, element = math.prod(shape), torch_dtype(dtype)
        # Not an inference tensor, which could not be written outside inference mode.
        with torch.inference_mode(False):
            # A fresh mapping costs page faults, which for a small call are most of its time.
            if self._device != CPU or count * element.itemsize < MMAP_THRESHOLD:
                zeros = torch.zeros(tuple(shape), dtype=element, device=self._device)
                return Reservation(zeros, lambda: None)
            mapping = machine.map_zeros(count * element.itemsize)
            zeros = torch.frombuffer(mapping, dtype=element, count=count).view(shape)
            return Reservation(zeros, partial(machine.drop_pages, mapping))

    def empty_like(self, x: Tensor) -> Tensor:
        if x.nbytes < MMAP_THRESHOLD:
            return torch.empty_like(x, memory_format=torch.contiguous_format)
        reserved: Tensor = self.reserve(x.shape, x.dtype).array
        return reserved

    def contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def stack(self, rows: list[Tensor]) -> Tensor:
        return torch.stack(rows)

    def view(self, raw: Tensor, dtype: str, shape: Shape) -> Tensor:
        with torch.inference_mode(False):
            return raw.view(torch_dtype(dtype)).view(shape)

    def integers(self, values: Iterable[int]) -> Tensor:
        return upload(values, self._device)

    def from_host(self, x: HostArray) -> Tensor:
        # A copy, since torch has no read-only tensors.
        return torch.from_numpy(x.copy()).view(torch_dtype(dtype_of(x))).to(self._device)

    def to_host(self, x: Tensor) -> HostArray:
        return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).cpu().numpy()

    def to_dlpack(self, x: Tensor) -> Any:
        return to_dlpack(x)

    def top(self, row: Tensor, count: int) -> Tensor:
        return row.topk(count).indices

    def pick(self, x: Tensor, rows: Sequence[int], columns: Sequence[int]) -> list[float]:
        return x[self.integers(rows), self.integers(columns)].tolist()

    def free_bytes(self) -> int:
        if (device := self._device) == CPU:
            return super().free_bytes()
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
