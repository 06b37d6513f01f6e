"""The C++ kernels behind the interface. Arrays of either library cross as DLPack."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Self
from weakref import WeakKeyDictionary

from sash.kernels.arrays import Array, Arrays, is_file_view
from sash.kernels.cpu import _native, selfcheck
from sash.kernels.cpu._native import Batch, Matrix, Pages, Threads
from sash.kernels.interface import (
    AttentionWeights,
    Draw,
    FeedForward,
    FeedForwardWeights,
    HeadWeights,
    Kernels,
    KeyWeights,
    MixtureWeights,
    Norm,
    PlainLayer,
    Scoring,
    Span,
)
from sash.paging import dtype_name
from sash.window import Window

MappingGuard = _native.MappingGuard
NATIVE_PATHS = {path.name: path for path in _native.paths()}


NativePath = _native.Path

_passed: set[tuple[object, ...]] = set()  # the self-checks, by path


class NativeKernels(Kernels[Matrix, Pages, Batch]):
    repeatable = True

    def __init__(self, path: NativePath, arrays: Arrays, threads: Callable[[], Threads]) -> None:
        self.name, self.arrays = path.name, arrays
        self._path, self._threads, self._export = path, threads, arrays.to_dlpack
        self._checks_itself = path.name != "portable"
        self._queue: _native.PackQueue | None = None
        self._queued: list[tuple[Matrix, Array]] = []  # the queue holds only their addresses
        self._weights_of = WeakKeyDictionary[object, Any]()  # for each operation of a layer

    @contextmanager
    def loading(self) -> Iterator[None]:
        queue = self._queue = _native.PackQueue(self._path, self._threads().count)
        try:
            yield
            while queue.pack_next():
                pass
        finally:
            queue.stop()
            self._queue, self._queued = None, []

    def pages(self, storage: Array, head_size: int) -> Pages:
        pages = Pages(self._export(storage), head_size)
        self._check(selfcheck.attention, pages.dtype.name)
        return pages

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return Batch(spans, window.back, window.first, frequencies)

    def band(
        self, spans: Sequence[Span], bounds: Array, width: int, frequencies: Sequence[float] = ()
    ) -> Batch:
        return Batch(spans, self._export(self.arrays.contiguous(bounds)), frequencies)

    def write(self, pages: Pages, batch: Batch, keys: Array, values: Array) -> None:
        self._path.write(self._threads(), pages, batch, self._export(keys), self._export(values))

    def attend(
        self,
        pages: Pages,
        batch: Batch,
        scoring: Scoring,
        queries: Array,
        log_sum_exp: Array | None = None,
    ) -> Array:
        out = self.arrays.empty_like(queries)
        self._path.attend(
            self._threads(),
            pages,
            batch,
            bound_scoring(scoring),
            self._export(queries),
            self._export(out),
            None if log_sum_exp is None else self._export(log_sum_exp),
        )
        return out

    def matrix(
        self,
        shape: tuple[int, int],
        dtype: str,
        slabs: Iterable[Array],
        bias: Array | None = None,
        format: str | None = None,
        byte_inputs: bool = False,
    ) -> Matrix:
        dtype = dtype_name(dtype)
        format = format or dtype
        self._check(selfcheck.projections, dtype, format, byte_inputs)
        self._check(selfcheck.feed_forward, dtype)
        native_format = _native.Format[format]
        storage = self.arrays.reserve((_native.matrix_bytes(*shape, native_format),), "uint8").array
        memory, native_dtype = self._export(storage), _native.DType[dtype]
        matrix = Matrix(memory, *shape, native_dtype, native_format, byte_inputs, _floats(bias))
        first = 0
        for rows in map(self.arrays.contiguous, slabs):
            if self._queue and is_file_view(rows):  # a copy would hold memory while it waited
                self._queued.append((matrix, rows))
                self._queue.add(matrix, first, rows)
            else:
                self._path.pack(self._threads(), matrix, first, rows)
            first += len(rows)
        return matrix

    def embed(self, matrix: Matrix, tokens: Array) -> Array:
        out = self.arrays.empty((len(tokens), matrix.inputs), "float32")
        self._path.embed(matrix, tokens.tolist(), self._export(out))
        return out

    def key_writer(self, weights: KeyWeights[Matrix]) -> Callable[[Array, Pages, Batch], None]:
        bound = _native.KeyWeights(
            _norm(weights.before),
            weights.key,
            weights.value,
            _norm(weights.key_norm),
            _norm(weights.value_norm),
        )
        return self._on_pages(self._path.store_keys, bound)

    def attention(self, weights: AttentionWeights[Matrix]) -> Callable[[Array, Pages, Batch], None]:
        bound = _native.AttentionWeights(
            _norm(weights.before),
            weights.query,
            _norm(weights.query_norm),
            bound_scoring(weights.scoring),
            weights.output,
            _norm(weights.after),
            weights.gate,
            _native.GateFunction[weights.gate_function],
            _native.QueryGrowth(*weights.growth or (0, 0)),
        )
        return self._on_pages(self._path.add_attention, bound)

    def feed_forward(self, weights: FeedForwardWeights[Matrix]) -> FeedForward:
        bound, add = _feed_forward(weights), self._path.add_feed_forward

        def run(x: Array, into: Array, factors: Array | None = None) -> None:
            capsule = None if factors is None else self._export(self.arrays.contiguous(factors))
            add(bound, self._threads(), self._export(x), self._export(into), capsule)

        self._weights_of[run] = bound
        return run

    def mixture(self, weights: MixtureWeights[Matrix]) -> Callable[[Array, Array], None]:
        top, sigmoid, normalized, softcap = weights.routing
        bound = _native.MixtureWeights(
            _norm(weights.before_router),
            weights.router,
            _native.Routing(top, sigmoid, normalized, softcap or 0),
            _floats(weights.gains),
            _floats(weights.selection_bias),
            _norm(weights.before),
            list(map(_feed_forward, weights.experts)),
            _norm(weights.after),
        )

        def run(x: Array, into: Array) -> None:
            self._path.add_experts(bound, self._threads(), self._export(x), self._export(into))

        self._weights_of[run] = bound
        return run

    def stack(
        self, layers: Sequence[PlainLayer]
    ) -> Callable[[Array, Sequence[Pages], Sequence[Batch]], None] | None:
        """The weights push Python out of the caches, so each return to it takes microseconds."""
        if not all(operation in self._weights_of for layer in layers for operation in layer):
            return None
        bound = _native.Stack([tuple(map(self._weights_of.get, layer)) for layer in layers])
        run, threads = self._path.run_stack, self._threads
        return lambda x, pages, batches: run(bound, threads(), self._export(x), pages, batches)

    def linear(self, matrix: Matrix) -> Callable[[Array], Array]:
        def run(x: Array) -> Array:
            out = self.arrays.empty((len(x), matrix.outputs), "float32")
            self._path.linear(matrix, self._threads(), self._export(x), self._export(out))
            return out

        return run

    def norm_adder(self, norm: Norm) -> Callable[[Array, Array], None]:
        bound, run, threads = _norm(norm), self._path.add_normalized, self._threads
        return lambda x, into: run(bound, threads(), self._export(x), self._export(into))

    def head(self, weights: HeadWeights[Matrix]) -> Callable[[Array], tuple[Array, Array]]:
        bound = _native.HeadWeights(_norm(weights.before), weights.output, weights.softcap or 0)
        vocabulary = weights.output.outputs

        def run(x: Array) -> tuple[Array, Array]:
            logits = self.arrays.empty((len(x), vocabulary), "float32")
            log_sum_exp = self.arrays.empty((len(x),), "float32")
            self._path.head(
                bound,
                self._threads(),
                self._export(x),
                self._export(logits),
                self._export(log_sum_exp),
            )
            return logits, log_sum_exp

        return run

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        if draws:
            self._check(selfcheck.sampling, "float32", tuple(draws[0].settings))
        return self._path.sample(self._threads(), self._export(logits), draws)

    def _on_pages(
        self, operation: Callable[..., None], bound: object
    ) -> Callable[[Array, Pages, Batch], None]:
        def run(x: Array, pages: Pages, batch: Batch) -> None:
            operation(bound, self._threads(), self._export(x), pages, batch)

        self._weights_of[run] = bound
        return run

    def _check(self, run: selfcheck.Run, dtype: str, *more: object) -> None:
        if self._checks_itself and (case := (self.name, run, dtype, more)) not in _passed:
            portable = self._unchecked_on(NATIVE_PATHS["portable"])
            selfcheck.compare(self._unchecked_on(self._path), portable, run, dtype, *more)
            _passed.add(case)

    def _unchecked_on(self, path: NativePath) -> Self:
        twin, alone = copy(self), Threads(1)
        twin._path, twin._threads, twin._checks_itself = path, lambda: alone, False
        return twin


def _floats(vector: Array | None) -> list[float]:
    return [] if vector is None else vector.tolist()


def _norm(norm: Norm | None) -> _native.Norm:
    if norm is None:
        return _native.Norm([], [], 0, False)
    return _native.Norm(_floats(norm.gain), _floats(norm.bias), norm.epsilon, norm.centered)


def _feed_forward(weights: FeedForwardWeights[Matrix]) -> _native.FeedForwardWeights:
    return _native.FeedForwardWeights(
        _norm(weights.before),
        weights.up,
        weights.gate,
        _native.Activation[weights.activation],
        weights.down,
        _norm(weights.after),
    )


def bound_scoring(scoring: Scoring) -> _native.Scoring:
    return _native.Scoring(scoring.scale, scoring.softcap or 0, _floats(scoring.sinks))
