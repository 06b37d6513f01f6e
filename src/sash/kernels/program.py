"""A model as data: a list of these records, which `Kernels.compile` makes runnable.

Records read and write buffers by name. A buffer is float32 `[rows, width]`, lasts for one step, and
has as many rows as every other. `x` is the residual stream. Only `StoreKeys` keeps anything beyond
the step, and only `Attend` reads other positions than a row's own. A matrix is whatever the path's
`Kernels.matrix` returned.

`reference/program.py` says exactly what each record computes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from sash.kernels.arrays import Array
from sash.kernels.step import Step

type Matrix = Any
# clamped_swiglu is g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1), with g = min(gate, 7).
Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"]
GateFunction = Literal["sigmoid", "softplus"]


@dataclass(frozen=True)
class Norm:
    gain: Array
    bias: Array | None
    epsilon: float
    centered: bool  # LayerNorm, not RMSNorm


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


@dataclass(frozen=True)
class Embed:
    """Sets `into` to the table's row for each of the step's tokens, positions or types."""

    table: Matrix
    into: str = "x"
    by: Literal["tokens", "positions", "types"] = "tokens"


@dataclass(frozen=True)
class Insert:
    """Overwrites rows with the step's `inserted` vectors."""

    into: str = "x"


@dataclass(frozen=True)
class Zero:
    """Sets `into` to zeros of the same shape as `like`."""

    into: str
    like: str = "x"


@dataclass(frozen=True)
class Copy:
    """Sets `into` to the sources, side by side."""

    sources: tuple[str, ...]
    into: str


@dataclass(frozen=True)
class Scale:
    factor: float
    buffer: str = "x"


@dataclass(frozen=True)
class Normalize:
    """In place. A narrow norm is repeated along the row, here and in `Add`."""

    norm: Norm
    buffer: str = "x"


@dataclass(frozen=True)
class Add:
    """Adds `source` to `into`, and may overwrite it."""

    source: str
    into: str = "x"
    norm: Norm | None = None


@dataclass(frozen=True)
class Project:
    """Sets `into` to the product of `source` and the matrix."""

    matrix: Matrix
    source: str
    into: str


@dataclass(frozen=True)
class StoreKeys:
    """Projects `x` to keys and values, rotates the keys, and writes both to the layer's pages."""

    before: Norm | None
    key: Matrix
    value: Matrix
    key_norm: Norm | None  # as wide as a head, or as all of them together
    value_norm: Norm | None = None
    layer: int = 0


@dataclass(frozen=True)
class Attend:
    """Projects `x` to queries, attends, and adds the projected result to `x`.

    First every buffer drops the rows that are not the layer's queries: this is how the cone
    narrows. If no row is left, the program ends.
    """

    before: Norm | None
    query: Matrix
    query_norm: Norm | None  # as wide as a head, or as all of them together
    scoring: Scoring
    output: Matrix
    after: Norm | None
    # From the queries' inputs to a factor for each head's result, or for each feature of it.
    gate: Matrix | None = None
    gate_function: GateFunction = "sigmoid"
    growth: QueryGrowth | None = None
    layer: int = 0
    kv_source: int = 0  # the layer whose pages it reads


@dataclass(frozen=True)
class FeedForward:
    """Adds the MLP's output for `source` to `into`."""

    before: Norm | None
    up: Matrix
    gate: Matrix | None
    activation: Activation
    down: Matrix
    after: Norm | None
    source: str = "x"
    into: str = "x"
    # In place of a gate: a buffer and its first column, whose values multiply the hidden ones.
    factors: tuple[str, int] | None = None


@dataclass(frozen=True)
class Mixture:
    """Adds the weighted outputs of each row's experts for `source` to `into`."""

    before_router: Norm | None
    router: Matrix
    routing: Routing
    gains: Array | None  # one for each expert
    before: Norm | None
    experts: Sequence[FeedForward]  # of which only the matrices and the activation count
    after: Norm | None
    selection_bias: Array | None = None  # added to the sigmoids, but only to choose the experts
    source: str = "x"
    into: str = "x"


@dataclass(frozen=True)
class Head:
    """Sets `logits` from `x`, and `log_sum_exp` to a column. It runs only if either is wanted."""

    before: Norm | None
    output: Matrix
    softcap: float | None


Record = (
    Embed
    | Insert
    | Zero
    | Copy
    | Scale
    | Normalize
    | Add
    | Project
    | StoreKeys
    | Attend
    | FeedForward
    | Mixture
    | Head
)
HEAD_BUFFERS = ("logits", "log_sum_exp")
HEAD_INPUT_AND_OUTPUTS = ("x", *HEAD_BUFFERS)


class Program(Protocol):
    def __call__(self, step: Step, wanted: Sequence[str], /, **given: Array) -> list[Array]:
        """Runs the records, from the `given` buffers, which it may overwrite.

        Returns the `wanted` buffers, or an empty list if no row is left.
        """
