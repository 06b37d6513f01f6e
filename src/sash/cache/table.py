"""One sequence's live pages of one kind."""

from sash.cache.pool import PagePool


class PageTable:
    """`pages[i]` holds the sequence's page number `first + i`."""

    def __init__(self, pool: PagePool, kind: int) -> None:
        self._pool = pool
        self._kind = kind
        self.first = 0
        self.pages: list[int] = []

    @property
    def nbytes(self) -> int:
        return len(self.pages) * self._pool.page_bytes[self._kind]

    def drop_before(self, number: int) -> None:
        while self.pages and self.first < number:
            self._pool.give_back(self._kind, self.pages.pop(0))
            self.first += 1
        self.first = max(self.first, number)

    def extend_to(self, number: int) -> list[int]:
        """Takes pages for the numbers below `number`, and returns the new ones."""
        known = len(self.pages)
        while self.first + len(self.pages) < number:
            self.pages.append(self._pool.take(self._kind))
        return self.pages[known:]

    def clear(self) -> None:
        while self.pages:
            self._pool.give_back(self._kind, self.pages.pop())
