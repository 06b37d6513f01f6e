"""What every kernel path provides. `reference/` is the plain statement of each operation."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

from sash.kernels.arrays import Array, Arrays
from sash.window import Window

MAX_HEAD_SIZE = 512

GROUP = 32  # the quantized inputs, or weights of `quantize`, that share a scale

# clamped_swiglu is g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1), with g = min(gate, 7).
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
GateFunction = Literal["sigmoid", "softplus"]

# Opaque handles: each path defines these types, and callers only pass them back to it.
MatrixT = TypeVar("MatrixT")
PagesT = TypeVar("PagesT")
BatchT = TypeVar("BatchT")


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


class Scoring(NamedTuple):
    """A score is `softcap * tanh(scale * q.k / softcap)`. A sink joins only the denominator."""

    scale: float
    softcap: float | None = None
    sinks: Array | None = None


class QueryGrowth(NamedTuple):
    """Queries are multiplied by `1 + rate * log(1 + position // period)`, ahead of any norm."""

    rate: float
    period: int


class Routing(NamedTuple):
    """A row takes its `top` experts by the router's logits, after any soft cap.

    Their weights are the softmax of those logits, or else their sigmoids.
    """

    top: int
    sigmoid: bool = False
    normalized: bool = True  # the sigmoids are divided by their sum
    softcap: float | None = None


class Draw(NamedTuple):
    """How to choose one row's token. The lists are `array`s: of int32, and `biases` of float32."""

    row: int  # of the logits
    settings: dict[str, float]  # the fields of SamplingParams that are for this kernel
    uniform: float  # from [0, 1)
    seen: Sequence[int] = array("i")  # the distinct tokens that the repetition penalty applies to
    repeated: Sequence[int] = array("i")  # tokens with a presence or frequency penalty
    repeats: Sequence[int] = array("i")  # how often each of `repeated` was generated
    biased: Sequence[int] = array("i")
    biases: Sequence[float] = array("f")
    suppressed: Sequence[int] = array("i")
    allowed: bytes = b""  # token bitmask, least significant bit first; empty allows all


@dataclass(frozen=True)
class Norm:
    gain: Array
    bias: Array | None
    epsilon: float
    centered: bool  # LayerNorm, not RMSNorm


@dataclass(frozen=True)
class KeyWeights(Generic[MatrixT]):
    before: Norm | None
    key: MatrixT
    value: MatrixT
    key_norm: Norm | None  # as wide as a head, or as all of them together
    value_norm: Norm | None = None


@dataclass(frozen=True)
class AttentionWeights(Generic[MatrixT]):
    before: Norm | None
    query: MatrixT
    query_norm: Norm | None  # as wide as a head, or as all of them together
    scoring: Scoring
    output: MatrixT
    after: Norm | None
    # From the queries' inputs to a factor for each head's result, or for each feature of it.
    gate: MatrixT | None = None
    gate_function: GateFunction = "sigmoid"
    growth: QueryGrowth | None = None


@dataclass(frozen=True)
class FeedForwardWeights(Generic[MatrixT]):
    before: Norm | None
    up: MatrixT
    gate: MatrixT | None
    activation: Activation
    down: MatrixT
    after: Norm | None


@dataclass(frozen=True)
class MixtureWeights(Generic[MatrixT]):
    before_router: Norm | None
    router: MatrixT
    routing: Routing
    gains: Array | None  # one for each expert
    before: Norm | None
    experts: Sequence[FeedForwardWeights[MatrixT]]  # without norms
    after: Norm | None
    selection_bias: Array | None = None  # added to the sigmoids, but only to choose the experts


class FeedForward(Protocol):
    def __call__(self, x: Array, into: Array, factors: Array | None = None, /) -> None:
        """Adds to `into`, which may be `x`. With no gate, `factors` multiply the hidden values."""


@dataclass(frozen=True)
class HeadWeights(Generic[MatrixT]):
    before: Norm | None
    output: MatrixT
    softcap: float | None


class PlainLayer(NamedTuple):
    """Operations of one kernel path, which a layer runs in this order, and all on the same rows."""

    store_keys: object
    add_attention: object
    add_feed_forward: object  # or the experts


class Kernels(ABC, Generic[MatrixT, PagesT, BatchT]):
    """One kernel path. Rows are a flat batch: the rows of the first span, then of the second.

    The residual stream `x` is contiguous float32, `[rows, hidden]`, whatever the weights' type.
    """

    name: str
    arrays: Arrays
    quantizes = True  # keeps weights in their format, and supports an int8 KV cache
    repeatable = False  # a row has the same bits alone as among others
    proven = True  # tested on real hardware; if not, the engine checks it against the reference
    has_graphs = False  # decode steps run as CUDA graphs
    max_stacked_rows = 64  # for `stack`, since Ctrl-C waits for a call to end

    def stack(
        self, layers: Sequence[PlainLayer]
    ) -> Callable[[Array, Sequence[PagesT], Sequence[BatchT]], None] | None:
        """One call that takes `x` through all the layers, given each one's pages and batch.

        None if the path has no such call, or if it did not make every operation.
        """
        return None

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
        self, spans: Sequence[Span], bounds: Array, width: int, frequencies: Sequence[float] = ()
    ) -> BatchT:
        """Like `batch`, but each row sees the keys `[begin, end)` given by its int64 `bounds`.

        Within a span the bounds never decrease. No row sees more than `width` keys; one that sees
        none has the output 0.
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
    ) -> MatrixT:
        """Takes an `[outputs, inputs]` weight a few rows at a time, so no whole copy is needed.

        It is kept in `format`, one of `FORMATS`, or else in `dtype`. Rows of bytes are blocks of
        that format. Rows of floats are converted; for Q8_0 and Q4_0, to `dtype` and then to codes.

        A quantized matrix's inputs are rounded to 8 bits in groups of 32 if `byte_inputs`, and
        otherwise to the precision of `dtype` at least.
        """

    @abstractmethod
    def embed(self, matrix: MatrixT, tokens: Array) -> Array:
        """The matrix's rows, as float32."""

    @abstractmethod
    def key_writer(self, weights: KeyWeights[MatrixT]) -> Callable[[Array, PagesT, BatchT], None]:
        """An operation that projects `x` to keys and values, rotates the keys and writes both."""

    @abstractmethod
    def attention(
        self, weights: AttentionWeights[MatrixT]
    ) -> Callable[[Array, PagesT, BatchT], None]:
        """An operation that projects `x` to queries, attends and adds the projection to `x`."""

    @abstractmethod
    def feed_forward(self, weights: FeedForwardWeights[MatrixT]) -> FeedForward:
        """An operation that adds the MLP's output."""

    @abstractmethod
    def mixture(self, weights: MixtureWeights[MatrixT]) -> Callable[[Array, Array], None]:
        """An operation that adds the experts' output for its first argument to its second."""

    @abstractmethod
    def linear(self, matrix: MatrixT) -> Callable[[Array], Array]:
        """An operation that only projects."""

    @abstractmethod
    def norm_adder(self, norm: Norm) -> Callable[[Array, Array], None]:
        """An operation that adds its first argument, normalised, to its second.

        It may overwrite the first.
        """

    @abstractmethod
    def head(self, weights: HeadWeights[MatrixT]) -> Callable[[Array], tuple[Array, Array]]:
        """An operation that gives the logits of `x` and each row's log-sum-exp."""

    @abstractmethod
    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        """Samples one token per draw, without modifying `logits`.

        It inverts the filtered distribution's CDF, in order of token id, at `draw.uniform`.
        """


AnyKernels = Kernels[Any, Any, Any]
