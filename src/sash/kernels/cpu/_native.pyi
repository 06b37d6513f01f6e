from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias, overload

_Array: TypeAlias = object  # a DLPack capsule, or an array that makes one

class DType(Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3

class Format(Enum):
    float32 = 0  # and the other names of sash.formats

def matrix_bytes(outputs: int, inputs: int, format: Format, /) -> int: ...

class MappingGuard:
    faulted: bool
    @staticmethod
    def acquire(mapping: memoryview, /) -> MappingGuard: ...
    def release(self) -> None: ...

class Pages:
    dtype: DType
    def __init__(self, storage: _Array, head_size: int, /) -> None: ...

class Matrix:
    def __init__(
        self,
        storage: _Array,
        outputs: int,
        inputs: int,
        dtype: DType,
        format: Format,
        byte_inputs: bool,
        bias: list[float],
        /,
    ) -> None: ...

_Spans: TypeAlias = Sequence[tuple[int, int, int, Sequence[int], Sequence[int]]]

class Batch:
    @overload
    def __init__(
        self, spans: _Spans, back: int, first: int, frequencies: Sequence[float], /
    ) -> None: ...
    @overload
    def __init__(self, spans: _Spans, bounds: _Array, frequencies: Sequence[float], /) -> None: ...

class Scoring:
    def __init__(self, scoring: object, /) -> None: ...

class Threads:
    count: int
    task_times: list[list[float]] | None
    def __init__(self, count: int, openmp: int = 0) -> None: ...
    def stop(self) -> None: ...

class PackQueue:
    def __init__(self, path: Path, threads: int, /) -> None: ...
    def add(self, matrix: Matrix, first: int, rows: _Array, /) -> None: ...
    def pack_next(self) -> bool: ...
    def stop(self) -> None: ...

class Program:
    def __init__(self, path: Path, records: tuple[object, ...], /) -> None: ...
    def run(
        self,
        threads: Threads,
        step: object,
        wanted: Sequence[str],
        given: Sequence[tuple[str, _Array]],
        /,
    ) -> list[Any]: ...

class Path:
    name: str
    def runs_here(self) -> bool: ...
    def write(
        self, threads: Threads, pages: Pages, batch: Batch, keys: _Array, values: _Array, /
    ) -> None: ...
    def attend(
        self,
        threads: Threads,
        pages: Pages,
        batch: Batch,
        scoring: Scoring,
        queries: _Array,
        out: _Array,
        log_sum_exp: _Array | None,
        /,
    ) -> None: ...
    def attend_backward(
        self,
        threads: Threads,
        keys: Pages,
        values: Pages,
        batch: Batch,
        scoring: Scoring,
        inputs: Sequence[_Array],
        log_sum_exp: _Array,
        gradients: Sequence[_Array],
        deltas: _Array,
        /,
    ) -> None: ...
    def pack(self, threads: Threads, matrix: Matrix, first: int, rows: _Array, /) -> None: ...
    def sample(
        self, threads: Threads, logits: _Array, draws: Sequence[tuple[object, ...]], /
    ) -> list[int]: ...

def release_scratch() -> None: ...
def paths() -> list[Path]: ...
