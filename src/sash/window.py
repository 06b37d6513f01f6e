"""The sliding window: the one definition of which keys a query sees and a cache must keep."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sash.errors import whole_number
from sash.system.extras import require

if TYPE_CHECKING:
    import torch

UNBOUNDED = 2**62
NO_BLOCK = range(0)


class Pattern(ABC):
    """A rule for which keys a query sees."""

    @abstractmethod
    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The rule on tensors of positions, which broadcast."""

    def mask(self, length: int) -> torch.Tensor:
        """Dense `[length, length]` booleans, true where the row's query sees the column's key."""
        require("torch", "a mask")
        import torch

        positions = torch.arange(length)
        return self.sees(positions[:, None], positions)


@dataclass(frozen=True)
class Window(Pattern):
    """A window of `size` keys, the query's own among them.

    Query `i` sees keys `max(0, i - size + 1)` to `i`. Full attention is the window that no
    sequence outgrows, `Window.of(None)`.

    Args:
        ahead: how many later keys it sees too.
        dilation: the step from one of its keys to the next.
        first: how many keys at the start of the sequence (the anchors) stay visible after they
            leave the window.
    """

    size: int
    ahead: int = 0
    dilation: int = 1
    first: int = 0

    def __post_init__(self) -> None:
        for field, least in (("size", 1), ("ahead", 0), ("dilation", 1), ("first", 0)):
            value = getattr(self, field)
            if type(value) is not int or not least <= value <= UNBOUNDED:
                value = whole_number("window" if field == "size" else field, value, least)
                object.__setattr__(self, field, min(value, UNBOUNDED))

    @staticmethod
    def of(window: Window | int | None) -> Window:
        if isinstance(window, Window):
            return window
        return _GLOBAL if window is None else Window(window)

    @property
    def is_global(self) -> bool:
        return self.size == UNBOUNDED

    @property
    def rolls(self) -> bool:
        """Whether a cache can serve it: it looks only back, and at consecutive keys."""
        return not self.ahead and self.dilation == 1

    @property
    def back(self) -> int:
        """How many keys a query sees before its own."""
        return self.size - 1

    @property
    def reach(self) -> tuple[int, int]:
        """How far the window extends, back and ahead."""
        return min(self.back * self.dilation, UNBOUNDED), min(self.ahead * self.dilation, UNBOUNDED)

    def visible(self, query: int, block: range = NO_BLOCK) -> range:
        """The keys in the window of `query`, without anchors and not clipped to a length.

        A block, such as an image's tokens, looks both ways: a query inside it also sees the rest
        of it. It sees no further back than any other query, so a cache and a cone need no more.
        """
        step = self.dilation
        start = query - min(self.back, query // step) * step
        return range(start, block.stop if query in block else query + self.ahead * step + 1, step)

    def live(self, length: int) -> range:
        """The keys that a cache of `length` tokens must keep for later queries, without anchors."""
        return range(max(0, length - self.back * self.dilation), length)

    def pairs(self, length: int) -> int:
        """The visible (query, key) pairs among `length` tokens."""
        step, anchors = self.dilation, min(self.first, length)
        total = 0
        for steps, diagonal in ((self.back, 1), (self.ahead, 0)):
            count = max(0, min(steps, (length - 1) // step))
            total += (count + diagonal) * length - step * count * (count + 1) // 2
        for key in range(anchors):
            # Queries that see this anchor, minus those already counted through their window.
            in_window = (
                min(self.ahead, key // step) + 1 + min(self.back, (length - 1 - key) // step)
            )
            total += length - max(0, key - self.reach[1]) - in_window
        return total

    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        back, ahead = self.reach
        within = (keys >= queries - back) & ((queries - keys) % self.dilation == 0)
        return (keys <= queries + ahead) & (within | (keys < self.first))


_GLOBAL = Window(UNBOUNDED)


def chunk_stop(start: int, stop: int, block: range) -> int:
    """Where a chunk may end, since the rows of a block need the keys of all its later ones.

    It ends before a block that it would cut, or after it if that would leave no rows. It may
    start inside one, whose earlier keys are then cached.
    """
    if not block.start < stop < block.stop:
        return stop
    return block.start if start < block.start else block.stop
