from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias, overload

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
    outputs: int
    inputs: int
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
    def __init__(self, scale: float, softcap: float, sinks: list[float], /) -> None: ...

class Norm:
    def __init__(
        self, gain: list[float], bias: list[float], epsilon: float, centered: bool, /
    ) -> None: ...

class Activation(Enum):
    silu = 0
    gelu_tanh = 1
    clamped_swiglu = 2

class GateFunction(Enum):
    sigmoid = 0
    softplus = 1

class QueryGrowth:
    def __init__(self, rate: float, period: int, /) -> None: ...

class Routing:
    def __init__(self, top: int, sigmoid: bool, normalized: bool, softcap: float, /) -> None: ...

class KeyWeights:
    def __init__(
        self, before: Norm, key: Matrix, value: Matrix, key_norm: Norm, value_norm: Norm, /
    ) -> None: ...

class AttentionWeights:
    def __init__(
        self,
        before: Norm,
        query: Matrix,
        query_norm: Norm,
        scoring: Scoring,
        output: Matrix,
        after: Norm,
        gate: Matrix | None,
        gate_function: GateFunction,
        growth: QueryGrowth,
        /,
    ) -> None: ...

class FeedForwardWeights:
    def __init__(
        self,
        before: Norm,
        up: Matrix,
        gate: Matrix | None,
        activation: Activation,
        down: Matrix,
        after: Norm,
        /,
    ) -> None: ...

class MixtureWeights:
    def __init__(
        self,
        before_router: Norm,
        router: Matrix,
        routing: Routing,
        gains: list[float],
        selection_bias: list[float],
        before: Norm,
        experts: list[FeedForwardWeights],
        after: Norm,
        /,
    ) -> None: ...

class HeadWeights:
    def __init__(self, before: Norm, output: Matrix, softcap: float, /) -> None: ...

class Threads:
    count: int
    task_times: list[list[float]] | None
    def __init__(self, count: int, openmp: int = 0) -> None: ...

class PackQueue:
    def __init__(self, path: Path, threads: int, /) -> None: ...
    def add(self, matrix: Matrix, first: int, rows: _Array, /) -> None: ...
    def pack_next(self) -> bool: ...
    def stop(self) -> None: ...

class Stack:
    def __init__(self, layers: Sequence[tuple[object, ...]], /) -> None: ...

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
    def embed(self, matrix: Matrix, tokens: Sequence[int], out: _Array, /) -> None: ...
    def store_keys(
        self, weights: KeyWeights, threads: Threads, x: _Array, pages: Pages, batch: Batch, /
    ) -> None: ...
    def add_attention(
        self, weights: AttentionWeights, threads: Threads, x: _Array, pages: Pages, batch: Batch, /
    ) -> None: ...
    def add_feed_forward(
        self,
        weights: FeedForwardWeights,
        threads: Threads,
        x: _Array,
        into: _Array,
        factors: _Array | None,
        /,
    ) -> None: ...
    def add_experts(
        self, weights: MixtureWeights, threads: Threads, x: _Array, into: _Array, /
    ) -> None: ...
    def run_stack(
        self,
        stack: Stack,
        threads: Threads,
        x: _Array,
        pages: Sequence[Pages],
        batches: Sequence[Batch],
        /,
    ) -> None: ...
    def linear(self, matrix: Matrix, threads: Threads, x: _Array, out: _Array, /) -> None: ...
    def add_normalized(self, norm: Norm, threads: Threads, x: _Array, into: _Array, /) -> None: ...
    def head(
        self,
        weights: HeadWeights,
        threads: Threads,
        x: _Array,
        logits: _Array,
        log_sum_exp: _Array,
        /,
    ) -> None: ...
    def sample(
        self, threads: Threads, logits: _Array, draws: Sequence[tuple[object, ...]], /
    ) -> list[int]: ...

def paths() -> list[Path]: ...
