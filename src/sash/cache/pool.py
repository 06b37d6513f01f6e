"""Who holds which page, and where it lies. No tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush


@dataclass(eq=False, slots=True)
class Page:
    kind: int
    slot: int = 0  # its index in the kind's storage, which any `take` may change
    holders: int = 1


class PagePool:
    """Pages of one or two sizes in one stretch of `budget` bytes.

    The first kind grows from its start and the second from its end, so no share has to be fixed
    beforehand. Where they meet, pages move back into their kind's holes: `move(kind, from, to)`.
    """

    def __init__(
        self,
        page_bytes: Sequence[int],
        budget: int,
        move: Callable[[int, int, int], None] = lambda *_: None,
    ) -> None:
        if len(page_bytes) > 2:
            raise ValueError("the page pool holds at most two kinds of layer")
        self.page_bytes = page_bytes
        self.budget = budget
        self.move = move
        self.reset()

    def reset(self) -> None:
        """Takes every page back."""
        # For each kind, by distance from its own end, up to the furthest page in use.
        self._places: list[list[Page | None]] = [[] for _ in self.page_bytes]
        self._holes: list[list[int]] = [[] for _ in self.page_bytes]
        self.used_bytes = 0

    def capacity(self, kind: int) -> int:
        """The kind's slots stay below this."""
        return self.budget // self.page_bytes[kind]

    def offset(self, kind: int) -> int:
        """The byte at which the kind's slot 0 starts."""
        return self.budget % self.page_bytes[kind] if kind else 0

    def bytes_of(self, pages: Iterable[int]) -> int:
        return sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))

    def has_room(self, kind: int) -> bool:
        return self.used_bytes + self.page_bytes[kind] <= self.budget

    def take(self, kind: int) -> Page:
        if not self.has_room(kind):
            raise RuntimeError("the page pool was asked for more than its budget")
        self.used_bytes += self.page_bytes[kind]
        self._place(page := Page(kind))
        while self.bytes_of(map(len, self._places)) > self.budget:
            obstacle = self._places[1 - kind][-1]
            assert obstacle
            source = obstacle.slot
            self._vacate(obstacle)
            self._place(obstacle)
            self.move(obstacle.kind, source, obstacle.slot)
        return page

    def share(self, page: Page) -> Page:
        page.holders += 1
        return page

    def give_back(self, page: Page) -> None:
        page.holders -= 1
        if not page.holders:
            self._vacate(page)
            self.used_bytes -= self.page_bytes[page.kind]

    def _place(self, page: Page) -> None:
        places, holes = self._places[page.kind], self._holes[page.kind]
        if not holes or holes[0] >= len(places):
            holes[:] = [len(places)]
            places.append(None)
        distance = heappop(holes)
        places[distance] = page
        page.slot = self._mirrored(page.kind, distance)

    def _vacate(self, page: Page) -> None:
        places, distance = self._places[page.kind], self._mirrored(page.kind, page.slot)
        places[distance] = None
        heappush(self._holes[page.kind], distance)
        while places and places[-1] is None:
            places.pop()

    def _mirrored(self, kind: int, number: int) -> int:
        """From distance to slot, or back."""
        return self.capacity(kind) - 1 - number if kind else number
