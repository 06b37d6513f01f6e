"""Allocates pages and counts their references. No tensors."""

from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush

from sash.kernels.paging import Page


class PagePool:
    """Pages of one or two sizes in one stretch of `budget` bytes.

    The first KV group grows from its start and the second from its end, so no share has to be fixed
    beforehand. Where they meet, pages move back into their group's holes: `move(group, from, to)`.
    """

    def __init__(
        self,
        page_bytes: Sequence[int],
        budget: int,
        move: Callable[[int, int, int], None] = lambda *_: None,
    ) -> None:
        if len(page_bytes) > 2:
            raise ValueError("the page pool holds at most two KV groups")
        self.page_bytes = page_bytes
        self.budget = budget
        self.move, self.moves = move, 0
        self.reset()

    def reset(self) -> None:
        """Takes every page back."""
        # For each group, by distance from its own end, up to the furthest page in use.
        self._places: list[list[Page | None]] = [[] for _ in self.page_bytes]
        self._holes: list[list[int]] = [[] for _ in self.page_bytes]
        self.used_bytes = 0

    def capacity(self, group: int) -> int:
        """The number of slots that the group can have."""
        return self.budget // self.page_bytes[group]

    def offset(self, group: int) -> int:
        """The byte at which the group's slot 0 starts."""
        return self.budget % self.page_bytes[group] if group else 0

    def _bytes_of(self, pages: Iterable[int]) -> int:
        return sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))

    def has_room(self, group: int) -> bool:
        return self.used_bytes + self.page_bytes[group] <= self.budget

    def take(self, group: int) -> Page:
        if not self.has_room(group):
            raise RuntimeError("the page pool was asked for more than its budget")
        self.used_bytes += self.page_bytes[group]
        self._place(page := Page(group))
        while self._bytes_of(map(len, self._places)) > self.budget:
            obstacle = self._places[1 - group][-1]
            assert obstacle
            source = obstacle.slot
            self._vacate(obstacle)
            self._place(obstacle)
            self.moves += 1
            self.move(obstacle.group, source, obstacle.slot)
        return page

    def retain(self, page: Page) -> Page:
        page.references += 1
        return page

    def release(self, page: Page) -> None:
        page.references -= 1
        if not page.references:
            self._vacate(page)
            self.used_bytes -= self.page_bytes[page.group]

    def _place(self, page: Page) -> None:
        places, holes = self._places[page.group], self._holes[page.group]
        if not holes or holes[0] >= len(places):
            holes[:] = [len(places)]
            places.append(None)
        distance = heappop(holes)
        places[distance] = page
        page.slot = self._mirrored(page.group, distance)

    def _vacate(self, page: Page) -> None:
        places, distance = self._places[page.group], self._mirrored(page.group, page.slot)
        places[distance] = None
        heappush(self._holes[page.group], distance)
        while places and places[-1] is None:
            places.pop()

    def _mirrored(self, group: int, number: int) -> int:
        """Converts a distance from the group's own end to a slot, or the reverse."""
        return self.capacity(group) - 1 - number if group else number
