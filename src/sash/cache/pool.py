"""Who holds which page. No tensors: a page is a number within its kind."""

from collections.abc import Sequence
from heapq import heappop, heappush


class PagePool:
    """Pages of one or two sizes in one stretch of `budget` bytes.

    The first kind grows from its start and the second from its end, so no share has to be fixed
    beforehand. Each takes the free page nearest its own end; that distance is the page's rank.
    """

    def __init__(self, page_bytes: Sequence[int], budget: int) -> None:
        if len(page_bytes) > 2:
            raise ValueError("the page pool holds at most two kinds of layer")
        self.page_bytes = page_bytes
        self.budget = budget
        self.reset()

    def reset(self) -> None:
        """Takes every page back."""
        self._free: list[list[int]] = [[] for _ in self.page_bytes]
        self._held: list[set[int]] = [set() for _ in self.page_bytes]
        self._reach = [0] * len(self.page_bytes)  # past the highest rank held

    def capacity(self, kind: int) -> int:
        """Page numbers of this kind stay below this."""
        return self.budget // self.page_bytes[kind]

    def offset(self, kind: int) -> int:
        """The byte at which the kind's page 0 starts."""
        return self.budget % self.page_bytes[kind] if kind else 0

    def bytes_of(self, pages: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))

    @property
    def used_bytes(self) -> int:
        return self.bytes_of([len(held) for held in self._held])

    def can_hold(self, pages: Sequence[int]) -> bool:
        """Whether `take` will succeed for as long as each kind holds at most so many pages."""
        return self.bytes_of(list(map(max, pages, self._reach))) <= self.budget

    def take(self, kind: int) -> int:
        free, held = self._free[kind], self._held[kind]
        reach = self._reach.copy()
        reach[kind] = max(reach[kind], 1 + (free[0] if free else len(held)))
        if self.bytes_of(reach) > self.budget:
            raise RuntimeError("the page pool was asked for more than its budget")
        rank = heappop(free) if free else len(held)
        held.add(rank)
        self._reach = reach
        return self._mirrored(kind, rank)

    def give_back(self, kind: int, page: int) -> None:
        rank = self._mirrored(kind, page)
        self._held[kind].remove(rank)
        heappush(self._free[kind], rank)
        while self._reach[kind] and self._reach[kind] - 1 not in self._held[kind]:
            self._reach[kind] -= 1

    def _mirrored(self, kind: int, number: int) -> int:
        """From rank to page number, or back."""
        return self.capacity(kind) - 1 - number if kind else number
