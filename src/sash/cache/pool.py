"""Who holds which page. No tensors: a page is a number within its kind."""

from collections.abc import Sequence


class PagePool:
    """Pages of several sizes under one budget in bytes."""

    def __init__(self, page_bytes: Sequence[int], budget: int) -> None:
        self.page_bytes = page_bytes
        self.budget = budget
        self.reset()

    def reset(self) -> None:
        """Takes every page back."""
        self._free: list[list[int]] = [[] for _ in self.page_bytes]
        self._held: list[set[int]] = [set() for _ in self.page_bytes]

    def capacity(self, kind: int) -> int:
        """Page numbers of this kind stay below this."""
        return self.budget // self.page_bytes[kind]

    @property
    def used_bytes(self) -> int:
        return sum(len(held) * size for held, size in zip(self._held, self.page_bytes, strict=True))

    def take(self, kind: int) -> int:
        """The page given back last, if any, since its memory is committed already."""
        if self.used_bytes + self.page_bytes[kind] > self.budget:
            raise RuntimeError("the page pool was asked for more than its budget")
        page = self._free[kind].pop() if self._free[kind] else len(self._held[kind])
        self._held[kind].add(page)
        return page

    def give_back(self, kind: int, page: int) -> None:
        self._held[kind].remove(page)
        self._free[kind].append(page)
