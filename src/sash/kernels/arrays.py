"""Arrays belong to the kernel path: NumPy's on the CPU, and torch's on a GPU and in the reference.

The runner, the loader and the cache are written once, with the indexing and arithmetic that both
libraries spell alike, and with `Arrays` for the rest. Element types go by name.
"""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sash.system import machine

type Array = Any  # of the library that the kernel path uses
type HostArray = NDArray[Any]
type Shape = Sequence[int]

# glibc's largest mmap threshold. From this size on, malloc maps fresh small pages every time.
MMAP_THRESHOLD = 32 << 20


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, so an array of uint16 always stands for its bits."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def dtype_of(array: HostArray) -> str:
    return "bfloat16" if array.dtype == np.uint16 else array.dtype.name


def to_float32(array: HostArray) -> HostArray:
    """Always a copy."""
    if dtype_of(array) == "bfloat16":
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def is_file_view(array: object) -> bool:
    """Whether it lies in a read-only file mapping, and so holds no memory of its own."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and array.readonly and isinstance(array.obj, mmap.mmap)


class Reservation(NamedTuple):
    """Zeros. On the CPU their memory is committed as it is touched; on a GPU, at once."""

    array: Array
    release: Callable[[], None]  # gives back what memory it can; the contents are lost


class Arrays(ABC):
    device: str  # cpu, or cuda:N

    @abstractmethod
    def reserve(self, shape: Shape, dtype: str) -> Reservation: ...

    @abstractmethod
    def empty_like(self, x: Array) -> Array:
        """A contiguous array that costs few page faults to fill."""

    @abstractmethod
    def contiguous(self, x: Array) -> Array: ...

    @abstractmethod
    def stack(self, rows: list[Array]) -> Array: ...

    @abstractmethod
    def view(self, raw: Array, dtype: str, shape: Shape) -> Array:
        """The same memory as an array of bytes."""

    @abstractmethod
    def integers(self, values: Iterable[int]) -> Array:
        """As int64, without synchronising with the device."""

    @abstractmethod
    def from_host(self, x: HostArray) -> Array: ...

    @abstractmethod
    def to_host(self, x: Array) -> HostArray: ...

    @abstractmethod
    def to_dlpack(self, x: Array) -> Any: ...

    @abstractmethod
    def top(self, row: Array, count: int) -> Array:
        """The indices of its largest values, from the largest down."""

    @abstractmethod
    def pick(self, x: Array, rows: Sequence[int], columns: Sequence[int]) -> list[float]:
        """One element of each of those rows."""

    def free_bytes(self) -> int:
        return machine.free_memory()


class NumpyArrays(Arrays):
    device = "cpu"

    def reserve(self, shape: Shape, dtype: str) -> Reservation:
        count, element = math.prod(shape), numpy_dtype(dtype)
        mapping = machine.map_zeros(count * element.itemsize)
        array = np.frombuffer(mapping, element, count).reshape(shape)
        return Reservation(array, partial(machine.drop_pages, mapping))

    def empty_like(self, x: HostArray) -> HostArray:
        return np.empty(x.shape, x.dtype)  # NumPy asks for huge pages itself

    def contiguous(self, x: HostArray) -> HostArray:
        return np.require(x, requirements=["C_CONTIGUOUS", "ALIGNED"])

    def stack(self, rows: list[HostArray]) -> HostArray:
        return np.array(rows)

    def view(self, raw: HostArray, dtype: str, shape: Shape) -> HostArray:
        return raw.view(numpy_dtype(dtype)).reshape(shape)

    def integers(self, values: Iterable[int]) -> HostArray:
        return np.fromiter(values, np.int64)

    def from_host(self, x: HostArray) -> HostArray:
        return x

    def to_host(self, x: HostArray) -> HostArray:
        return x

    def to_dlpack(self, x: HostArray) -> object:
        return x.__dlpack__()

    def top(self, row: HostArray, count: int) -> HostArray:
        indices = np.argpartition(row, -count)[-count:]
        return indices[np.lexsort((indices, -row[indices]))]

    def pick(self, x: HostArray, rows: Sequence[int], columns: Sequence[int]) -> list[float]:
        return list(map(x.item, rows, columns))
