"""What every kernel path provides. `reference/` is the plain statement of each operation."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from sash.window import Window

CPU = torch.device("cpu")
MAX_HEAD_SIZE = 512
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

GROUP = 32  # quantized weights have a scale for each so many

# The last is min(gate, 7) * sigmoid(1.702 * that) * (clamp(up, -7, 7) + 1).
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
QuantType = Literal["int8", "int4", "mxfp4"]
QUANT_BITS: dict[QuantType, float] = {"int8": 8.5, "int4": 4.5, "mxfp4": 4.25}
# Takes a call that may safely run twice, and gives one that repeats its work on the same tensors.
Recorder = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

# Each path has its own forms of these three, which callers only pass back to it.
MatrixT = TypeVar("MatrixT")
PagesT = TypeVar("PagesT")
BatchT = TypeVar("BatchT")


class Span(NamedTuple):
    """`length` consecutive rows of one sequence, the first at `position`.

    `table[i]` is where the sequence's page number `first_page + i` lies in the storage. For a
    window with `first` keys, `anchors` is the table of their pages.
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
    sinks: Tensor | None = None


class Attended(NamedTuple):
    """What the backward pass needs of the forward one, as `[sequences, tokens, heads, ...]`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    out: Tensor
    log_sum_exp: Tensor


class Gradients(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    products: Tensor  # of each output with its gradient, from which that of a sink follows


class Draw(NamedTuple):
    """How to choose one row's token. The lists are `array`s: of int32, and `biases` of float32."""

    row: int  # of the logits
    settings: dict[str, float]  # the fields of SamplingParams that are for this kernel
    uniform: float  # from [0, 1)
    seen: Sequence[int] = array("i")  # the distinct tokens that the repetition penalty applies to
    repeated: Sequence[int] = array("i")  # those that the presence and frequency penalties do,
    repeats: Sequence[int] = array("i")  # and how often each has been drawn
    biased: Sequence[int] = array("i")
    biases: Sequence[float] = array("f")
    suppressed: Sequence[int] = array("i")
    allowed: bytes = b""  # a bit for each token, the lowest first; empty if all are


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    bias: Tensor | None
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
    query_norm: Norm | None  # likewise
    scoring: Scoring
    output: MatrixT
    after: Norm | None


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
    """A row takes the `top` experts by the router's logits, weighted by a softmax over those."""

    before_router: Norm | None
    router: MatrixT
    top: int
    gains: Tensor | None  # one for each expert
    before: Norm | None
    experts: Sequence[FeedForwardWeights[MatrixT]]  # without norms
    after: Norm | None


class FeedForward(Protocol):
    def __call__(self, x: Tensor, into: Tensor, factors: Tensor | None = None, /) -> None:
        """Adds to `into`, which may be `x`. With no gate, `factors` multiply the hidden values."""


@dataclass(frozen=True)
class HeadWeights(Generic[MatrixT]):
    before: Norm | None
    output: MatrixT
    softcap: float | None


class Kernels(ABC, Generic[MatrixT, PagesT, BatchT]):
    """One kernel path. Rows are a flat batch: the rows of the first span, then of the second.

    The residual stream `x` is contiguous float32, `[rows, hidden]`, whatever the weights' type.
    """

    name: str
    device = CPU
    quantizes = True  # whether it has quantized matrices and int8 pages
    proven = True  # on real hardware; if not, the engine checks it against the reference

    def recorder(self) -> Recorder | None:
        """For a path whose decode steps are worth replaying. Its batches have `longest`, the most
        rows in a span, and keep all else that changes from step to step in their `tensors`."""
        return None

    def __deepcopy__(self, _: object) -> Self:
        return self

    @abstractmethod
    def pages(self, storage: Tensor, head_size: int) -> PagesT:
        """Views `[pages, *page_shape]` as one layer's cache. Slots never written must be zero."""

    @abstractmethod
    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> BatchT:
        """Prepares rows for any number of layers. `frequencies` are rotary, in radians.

        For the window's `first` keys a query turns as if nothing lay between them and its window.
        """

    @abstractmethod
    def band(self, spans: Sequence[Span], bounds: Tensor, width: int) -> BatchT:
        """Rows to attend from, each of which sees the keys between its two int64 `bounds`.

        Within a span the bounds never decrease. No row sees more than `width` keys; one that sees
        none has the output 0.
        """

    @abstractmethod
    def write(self, pages: PagesT, batch: BatchT, keys: Tensor, values: Tensor) -> None:
        """Stores `[rows, key heads, head size]` at the rows' positions."""

    @abstractmethod
    def attend(
        self,
        pages: PagesT,
        batch: BatchT,
        scoring: Scoring,
        queries: Tensor,
        log_sum_exp: Tensor | None = None,
    ) -> Tensor:
        """Attends from `[rows, heads, head size]` to keys already written, the rows' own too.

        Fills `log_sum_exp`, float32 `[rows, heads]`, if it is given.
        """

    @abstractmethod
    def attend_backward(
        self, attended: Attended, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        """Through the keys in `bounds`, `[sequences, queries, 2]`. The forward pass may have had
        others besides, and sinks: its output and log-sum-exp tell all that matters of them."""

    @abstractmethod
    def matrix(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        slabs: Iterable[Tensor],
        bias: Tensor | None = None,
        quant_type: QuantType | None = None,
    ) -> MatrixT:
        """Takes an `[outputs, inputs]` weight a few rows at a time, so no whole copy is needed.

        It is quantised if there is a `quant_type`. MXFP4 comes as it is stored: for each group of a
        row, 16 bytes of codes and then the exponent.
        """

    @abstractmethod
    def embed(self, matrix: MatrixT, tokens: Tensor) -> Tensor:
        """The matrix's rows, as float32."""

    @abstractmethod
    def key_writer(self, weights: KeyWeights[MatrixT]) -> Callable[[Tensor, PagesT, BatchT], None]:
        """An operation that projects `x` to keys and values, rotates the keys and writes both."""

    @abstractmethod
    def attention(
        self, weights: AttentionWeights[MatrixT]
    ) -> Callable[[Tensor, PagesT, BatchT], None]:
        """An operation that projects `x` to queries, attends and adds the projection to `x`."""

    @abstractmethod
    def feed_forward(self, weights: FeedForwardWeights[MatrixT]) -> FeedForward:
        """An operation that adds the MLP's output."""

    @abstractmethod
    def mixture(self, weights: MixtureWeights[MatrixT]) -> Callable[[Tensor, Tensor], None]:
        """An operation that adds the experts' output for its first argument to its second."""

    @abstractmethod
    def linear(self, matrix: MatrixT) -> Callable[[Tensor], Tensor]:
        """An operation that only projects."""

    @abstractmethod
    def norm_adder(self, norm: Norm) -> Callable[[Tensor, Tensor], None]:
        """An operation that adds its first argument, normalised, to its second.

        It may overwrite the first.
        """

    @abstractmethod
    def head(self, weights: HeadWeights[MatrixT]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """An operation that gives the logits of `x` and each row's log-sum-exp."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """For each draw, the token at its quantile of the filtered distribution, in order of token
        id. It leaves the logits as they are."""


AnyKernels = Kernels[Any, Any, Any]
