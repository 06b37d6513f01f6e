"""The C++ kernels behind the interface. Arrays of either library cross as DLPack."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Self, cast

from sash.kernels.arrays import Array, Arrays, HostArray, is_file_view
from sash.kernels.cpu import _native, selfcheck
from sash.kernels.cpu._native import Batch, Matrix, Pages, Threads
from sash.kernels.interface import Clamp, Draw, Kernels, Shortlist, Span
from sash.kernels.paging import dtype_name
from sash.kernels.program import Head, Program, Record, Scoring
from sash.kernels.step import Step
from sash.system import progress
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

    def compile(self, records: Iterable[Record]) -> Program:
        run, arrays = _native.Program(self._path, tuple(records)).run, self.arrays

        def program(step: Step, wanted: Sequence[str], /, **given: Array) -> list[Array]:
            inputs = [(name, self._export(arrays.contiguous(x))) for name, x in given.items()]
            return list(map(arrays.from_host, run(self._threads(), step, wanted, inputs)))

        return program

    def shortlist(self, head: Head, first: int, capacity: int) -> Shortlist:
        rows = _native.Shortlist(self._path, head, first, capacity)

        def logits(x: Array) -> tuple[Array, list[float]]:
            values, log_sum_exp = rows.logits(self._threads(), self._export(x))
            return self.arrays.from_host(cast(HostArray, values)), log_sum_exp

        return Shortlist(rows.add, logits)

    def release(self) -> None:
        self._threads().stop()
        _native.release_scratch()

    @contextmanager
    def loading(self) -> Iterator[None]:
        queue = self._queue = _native.PackQueue(self._path, self._threads().count)
        self._queued = []  # not the list that it shares with its copies, which would keep it
        try:
            yield
            while waiting := queue.pack_next():
                progress.report("Packing", len(self._queued) - waiting + 1, len(self._queued))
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
        self,
        spans: Sequence[Span],
        bounds: Array,
        window: Window,
        frequencies: Sequence[float] = (),
        columns: int = 0,
    ) -> Batch:
        exported = self._export(self.arrays.contiguous(bounds))
        return Batch(spans, exported, window.back, window.first, frequencies, columns)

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
            scoring,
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
        clamp: Clamp | None = None,
    ) -> Matrix:
        dtype = dtype_name(dtype)
        format = format or dtype
        self._check(selfcheck.projections, dtype, format, byte_inputs)
        self._check(selfcheck.feed_forward, dtype)
        native_format = _native.Format[format]
        storage = self.arrays.reserve((_native.matrix_bytes(*shape, native_format),), "uint8").array
        memory, native_dtype = self._export(storage), _native.DType[dtype]
        biases = [] if bias is None else bias.tolist()
        matrix = Matrix(
            self._path, memory, *shape, native_dtype, native_format, byte_inputs, biases, clamp
        )
        first = 0
        for rows in map(self.arrays.contiguous, slabs):
            if self._queue and is_file_view(rows):  # a copy would hold memory while it waited
                self._queued.append((matrix, rows))
                self._queue.add(matrix, first, rows)
            else:
                self._path.pack(self._threads(), matrix, first, rows)
            first += len(rows)
        return matrix

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        if draws:
            self._check(selfcheck.sampling, "float32", tuple(draws[0].settings))
        return self._path.sample(self._threads(), self._export(logits), draws)

    def _check(self, run: selfcheck.Run, dtype: str, *more: object) -> None:
        if self._checks_itself and (case := (self.name, run, dtype, more)) not in _passed:
            portable = self._unchecked_on(NATIVE_PATHS["portable"])
            selfcheck.compare(self._unchecked_on(self._path), portable, run, dtype, *more)
            _passed.add(case)

    def _unchecked_on(self, path: NativePath) -> Self:
        twin, alone = copy(self), Threads(1)
        twin._path, twin._threads, twin._checks_itself = path, lambda: alone, False
        return twin
