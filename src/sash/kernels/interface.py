"""What every kernel path provides. `reference/` is the plain statement of each operation."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, Self

from sash.kernels.arrays import Array, Arrays
from sash.kernels.program import Head, Program, Project, Record, Scoring
from sash.kernels.step import Chunk, LayerLayout, Step
from sash.window import Window

MAX_HEAD_SIZE = 512

GROUP = 32  # the quantized inputs, or weights of `quantize`, that share a scale


class Span(NamedTuple):
    """`length` consecutive rows of one sequence, the first at `position`.

    `table` is the page table: `table[i]` is the physical page of logical page `first_page + i`.
    `anchors` is the page table of the anchors, the window's `first` keys.
    """

    position: int
    length: int
    first_page: int
    table: Sequence[int]
    anchors: Sequence[int] = ()


class Clamp(NamedTuple):
    """The ranges to which a product's inputs and outputs are clipped. It goes with no bias."""

    input_min: float
    input_max: float
    output_min: float
    output_max: float


class Draw(NamedTuple):
    """How to choose one row's token. The lists are `array`s: of int32, and `biases` of float32."""

    row: int  # of the logits
    settings: dict[str, float]  # the fields of SamplingParams that are for this kernel
    seed: int  # 32 bits, from which each token gets its noise
    seen: Sequence[int] = array("i")  # the distinct tokens that the repetition penalty applies to
    repeated: Sequence[int] = array("i")  # tokens with a presence or frequency penalty
    repeats: Sequence[int] = array("i")  # how often each of `repeated` was generated
    biased: Sequence[int] = array("i")
    biases: Sequence[float] = array("f")
    suppressed: Sequence[int] = array("i")
    allowed: bytes = b""  # token bitmask, least significant bit first; empty allows all


class DecodeGraphs(Protocol):
    """Decode steps that a device runs without the host, from the embedding to the drawn token."""

    def can_run(self, chunks: Sequence[Chunk]) -> bool: ...

    def launch(
        self, chunks: Sequence[Chunk], draws: Sequence[Draw], page_moves: int
    ) -> tuple[Array, Array, Callable[[], list[list[float]]]]:
        """Queues a step, with a draw for each chunk or none. `page_moves` is the pool's count.

        Returns its hidden states and logits, which last until the next launch, and a function that
        waits for three lists: the tokens, their logits, and the rows' log-sum-exp.
        """


class Shortlist(NamedTuple):
    """A head that reads only some of its rows: its first ones, and copies of those added."""

    add: Callable[[Sequence[int]], None]
    # From the head's input to its logits, -inf outside the list, and each row's log-sum-exp.
    logits: Callable[[Array], tuple[Array, list[float]]]


class Kernels[MatrixT, PagesT, BatchT](ABC):
    """One kernel path. Rows are a flat batch: the rows of the first span, then of the second.

    Its three types are opaque handles, which callers only pass back to it.
    """

    name: str
    arrays: Arrays
    quantizes = True  # keeps weights in their format, and supports an int8 KV cache
    repeatable = False  # a row has the same bits alone as among others
    proven = True  # tested on real hardware; if not, the engine checks it against the reference

    @abstractmethod
    def compile(self, records: Iterable[Record]) -> Program:
        """Takes the records one by one, so that a path may repack each before the next is read."""

    def decode_graphs(
        self,
        program: Program,
        layouts: Sequence[LayerLayout],
        pages: Sequence[PagesT],
        capacities: Sequence[int],
        max_length: int | None,
    ) -> DecodeGraphs | None:
        """None unless the path has graphs. `capacities` are the KV groups' numbers of pages."""
        return None

    def shortlist(self, head: Head, first: int, capacity: int) -> Shortlist:
        """Up to `capacity` distinct tokens may be added. Only the CPU's paths have one."""
        raise NotImplementedError(f"the {self.name} path has no shortlist")

    def linear(self, matrix: MatrixT) -> Callable[[Array], Array]:
        """A program that only projects."""
        program = self.compile([Project(matrix, "x", "x")])
        return lambda x: program(Step(), ["x"], x=x)[0]

    def release(self) -> None:  # noqa: B027 (a path may keep nothing)
        """Gives back the threads and the memory that it keeps between calls."""

    def loading(self) -> AbstractContextManager[None]:
        """Inside it `matrix` may pack in the background. No matrix is ready until it is left."""
        return nullcontext()

    def __deepcopy__(self, _: object) -> Self:
        return self

    @abstractmethod
    def pages(self, storage: Array, head_size: int) -> PagesT:
        """Views `[pages, *page_shape]` as one layer's cache. Slots never written must be zero."""

    @abstractmethod
    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> BatchT:
        """Builds attention metadata that layers can share. `frequencies` are RoPE's, in radians.

        Against anchors, a query's RoPE position is capped at `window.first + window.back`, as if
        they came directly before its window.
        """

    @abstractmethod
    def band(
        self,
        spans: Sequence[Span],
        bounds: Array,
        window: Window,
        frequencies: Sequence[float] = (),
        columns: int = 0,
    ) -> BatchT:
        """Like `batch`, but each row sees the keys `[begin, end)` given by its int64 `bounds`.

        Within a span the bounds never decrease. No row sees more keys than `window` has; one that
        sees none has the output 0. A row also sees the anchors that lie before its `begin`.

        With `columns`, positions run through a grid of that width, row after row. The first half
        of the frequencies then turn with the column, and the others with the row.
        """

    @abstractmethod
    def write(self, pages: PagesT, batch: BatchT, keys: Array, values: Array) -> None:
        """Stores `[rows, key heads, head size]` at the rows' positions."""

    @abstractmethod
    def attend(
        self,
        pages: PagesT,
        batch: BatchT,
        scoring: Scoring,
        queries: Array,
        log_sum_exp: Array | None = None,
    ) -> Array:
        """Attends from `[rows, heads, head size]` to keys already written, the rows' own too.

        Fills `log_sum_exp`, float32 `[rows, heads]`, if it is given.
        """

    @abstractmethod
    def matrix(
        self,
        shape: tuple[int, int],
        dtype: str,
        slabs: Iterable[Array],
        bias: Array | None = None,
        format: str | None = None,
        byte_inputs: bool = False,
        clamp: Clamp | None = None,
    ) -> MatrixT:
        """Takes an `[outputs, inputs]` weight a few rows at a time, so no whole copy is needed.

        It is kept in `format`, one of `FORMATS`, or else in `dtype`. Rows of bytes are blocks of
        that format. Rows of floats are converted; for Q8_0 and Q4_0, to `dtype` and then to codes.

        A quantized matrix's inputs are rounded to 8 bits in groups of 32 if `byte_inputs`, and
        otherwise to the precision of `dtype` at least.
        """

    @abstractmethod
    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        """Samples one token per draw, without modifying `logits`.

        A token's noise depends only on its id and the seed. So with one seed, similar logits give
        the same token, which is what lets a guess be right.
        """


AnyKernels = Kernels[Any, Any, Any]
