"""The visibility rule. Every other part of Sash asks it what is alive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sash.errors import whole_number

if TYPE_CHECKING:
    import torch

_ENDLESS = 2**62


@dataclass(frozen=True)
class Window:
    """A causal window of `size` keys, the query's own among them.

    Query `i` sees keys `max(0, i - size + 1)` to `i`. Full attention is the window that no
    sequence outgrows, `Window.of(None)`.
    """

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", min(whole_number("window", self.size, 1), _ENDLESS))

    @staticmethod
    def of(window: Window | int | None) -> Window:
        if isinstance(window, Window):
            return window
        return Window(_ENDLESS if window is None else window)

    @property
    def is_global(self) -> bool:
        return self.size == _ENDLESS

    @property
    def back(self) -> int:
        """How many keys a query sees before its own."""
        return self.size - 1

    def visible(self, query: int) -> range:
        """The keys that `query` sees."""
        return range(max(0, query - self.back), query + 1)

    def live(self, length: int) -> range:
        """The keys among the first `length` that a later query can still see."""
        return range(self.visible(length).start, length)

    def pairs(self, length: int) -> int:
        """The visible (query, key) pairs among `length` tokens."""
        width = min(self.size, length)
        return length * width - width * (width - 1) // 2

    def mask(self, length: int) -> torch.Tensor:
        """Dense `[length, length]` booleans, true where the row's query sees the column's key."""
        import torch

        positions = torch.arange(length)
        return self.sees(positions[:, None], positions)

    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The rule on tensors of positions, which broadcast."""
        return (keys <= queries) & (keys >= queries - self.back)
