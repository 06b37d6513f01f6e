"""A step: the tokens of any number of sequences as flat rows, and each layer's share of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sash.kernels.arrays import Array
from sash.kernels.paging import PageTable
from sash.topology import LayerRows
from sash.window import Window

# In place of a token that the last decode step drew, and that is still only on the device.
PENDING_TOKEN = -1


class ImageRows(NamedTuple):
    """An image's positions, and for each a float32 vector that replaces its token's embedding."""

    block: range
    vectors: Array


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, whose tables already cover them, and what is wanted."""

    tokens: Sequence[int]
    start: int
    cone: Sequence[LayerRows]
    tables: Sequence[PageTable]
    logit_rows: int = 0  # the logits of so many of its last rows
    targets: Sequence[int] = ()  # the log-probability of each, from the row of the same index
    top: int = 0  # and of so many of the likeliest tokens there
    image: ImageRows | None = None  # which the chunk holds to its end

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class LayerLayout(NamedTuple):
    """What a layer's attention batch depends on. Layers with equal layouts share one."""

    group: int
    window: Window
    frequencies: tuple[float, ...]
    sees_blocks: bool = False


class Selection(NamedTuple):
    """Some of the rows that reach a layer, and the attention batch for them."""

    rows: Sequence[int] | None  # ascending indices; None for all of them
    batch: Any


class LayerWork(NamedTuple):
    """The rows whose keys a layer stores, and the rows that attend. Either may be none."""

    writes: Selection | None
    queries: Selection | None


class Step(NamedTuple):
    """All that a program needs besides its weights. A CUDA graph gives tensors for the lists."""

    tokens: Sequence[int] | Array = ()
    positions: Sequence[int] | Array = ()
    layers: Sequence[LayerWork] = ()
    pages: Sequence[Any] = ()  # by layer
    types: Sequence[int] = ()  # which text of a pair each token belongs to
    inserted: Sequence[tuple[int, Array]] = ()  # for `Insert`: vectors, after their first row
