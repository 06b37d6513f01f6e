"""One running sequence's share of the cache: its page tables, and the trail that it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sash.cache.plan import Plan, prompt_ends, spaced_windows
from sash.cache.pool import Page
from sash.cache.trail import anchor_pages, text_of
from sash.paging import PAGE_SIZE, pages_of

if TYPE_CHECKING:
    from sash.cache.ledger import Ledger


@dataclass
class PageTable:
    """`pages[i]` holds the sequence's page number `first + i`."""

    first: int
    pages: list[Page]
    passed: list[Page]  # from number 0: those that the window has left, but its `first` keys need

    @property
    def held(self) -> list[Page]:
        return self.passed + self.pages


class Lease:
    """Holds nothing until it is opened. Each step is `grow`, the forward pass, then `advance`."""

    def __init__(self, cache: Ledger, plan: Plan, prompt_length: int, length: int) -> None:
        self._cache = cache
        self._found = plan.found or []
        self.prompt_length, self.length = prompt_length, length
        self.cone, self.trail, self._forks = plan.cone, plan.trail, list(plan.forks)
        self.start = self.position = min(plan.cone[0])  # rows before the cone are never read
        self.peak_bytes = 0
        self.tables: list[PageTable] = []
        self._first_writes: list[int] = []
        self._first_whole: list[int] = []  # the first page that every layer of the kind fills
        for kind, shape in enumerate(cache.kinds):
            rows = [self.cone[layer] for layer, own in enumerate(cache.kind_of) if own == kind]
            writes = [self.cone[layer].writes for layer in cache.writers[kind]]
            oldest = min(*writes, shape.window.visible(min(own.queries for own in rows)).start)
            reused = range(oldest // PAGE_SIZE, min(writes) // PAGE_SIZE)
            passed = anchor_pages(shape.window)[: reused.start]
            pages = ([self._found[kind][n] for n in numbers] for numbers in (reused, passed))
            self.tables.append(PageTable(reused.start, *pages))
            self._first_writes.append(min(writes))
            self._first_whole.append(pages_of(0, max(writes)).stop)

    @property
    def unread(self) -> int:
        """The rows of its prompt that are still to do."""
        return max(0, self.prompt_length - self.position)

    def pages_needed(self, chunk_size: int) -> list[int]:
        """For each kind, the most pages that the sequence may hold from now on."""
        rows = chunk_size if self.unread else 1
        needed = []
        for shape, table in zip(self._cache.kinds, self.tables, strict=True):
            # The worst case starts in the last slot of a page.
            sliding = pages_of(PAGE_SIZE - 1, PAGE_SIZE - 1 + shape.window.back + rows)
            rest = pages_of(table.first * PAGE_SIZE, self.length)
            needed.append(
                min(len(sliding) + len(anchor_pages(shape.window)), len(rest) + len(table.passed))
            )
        return needed

    def open(self) -> None:
        for table in self.tables:
            for page in table.held:
                self._cache.pool.share(page)
        if self.trail:
            self._cache.trails.all.append(self.trail)
            self._cache.trails.hold(self.trail, [pages.items() for pages in self._found])
        self._found = []

    def retain(self, boundary: int) -> None:
        """Asks for one more window, which is kept if the cone happens to fill it."""
        if self.trail and boundary not in self._forks:
            self._forks.append(boundary)

    def grow(self, stop: int) -> None:
        """Takes zeroed pages for the positions before `stop` that the cone writes."""
        for kind, (table, first) in enumerate(zip(self.tables, self._first_writes, strict=True)):
            while stop > max(first, (table.first + len(table.pages)) * PAGE_SIZE):
                table.pages.append(self._cache.new_page(kind))
        held = self._cache.pool.bytes_of(len(table.held) for table in self.tables)
        self.peak_bytes = max(self.peak_bytes, held)

    def advance(self, stop: int, tokens: Sequence[int]) -> None:
        """The rows before `stop` are done. Gives back each page that no later query can see."""
        filled, self.position = stop // PAGE_SIZE > self.position // PAGE_SIZE, stop
        if filled:
            self._extend_trail(tokens)
        for table, shape in zip(self.tables, self._cache.kinds, strict=True):
            dead = shape.window.live(stop).start // PAGE_SIZE - table.first
            if dead > 0:
                for number, page in enumerate(table.pages[:dead], table.first):
                    if number in anchor_pages(shape.window):
                        table.passed.append(page)
                    else:
                        self._cache.pool.give_back(page)
                table.first, table.pages = table.first + dead, table.pages[dead:]

    def close(self) -> None:
        for table in self.tables:
            while pages := table.pages or table.passed:
                self._cache.pool.give_back(pages.pop())
        if trail := self.trail:
            del trail.text[trail.length :]
            trail.tips = self._ends()
            trail.spares = [b for b in trail.spares if b not in self._forks] + self._forks
            for boundaries in (trail.tips, trail.spares):
                boundaries[:] = [b for b in boundaries if b <= len(trail.text)]
            self._cache.trails.hold(trail)
            self._cache.trails.retire(trail, replaces=not self.unread)

    def _ends(self) -> list[int]:
        """The newest boundary is among them, so that an interrupted prefill is not lost."""
        return [*prompt_ends(self.prompt_length), self.position // PAGE_SIZE]

    def _extend_trail(self, tokens: Sequence[int]) -> None:
        if not (trail := self.trail):
            return
        trails, end = self._cache.trails, self.position // PAGE_SIZE
        decoded = end > len(trail.text)
        trail.text += text_of(tokens[len(trail.text) * PAGE_SIZE : end * PAGE_SIZE])
        trail.tips = self._forks + self._ends()  # others may be waiting at a fork
        offered = [
            [
                (n, page)
                for n, page in (*enumerate(table.passed), *enumerate(table.pages, table.first))
                if whole <= n < end
            ]
            for table, whole in zip(self.tables, self._first_whole, strict=True)
        ]
        trails.hold(trail, offered)
        if decoded:
            held = [
                b for b in sorted({*trail.spares, end - 1}) if trails.has_window(trail.pages, b)
            ]
            trail.spares = spaced_windows(self._cache.topology, [*held, end], end)
            trails.hold(trail)
