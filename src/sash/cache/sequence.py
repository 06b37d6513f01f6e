"""One running sequence's page tables."""

from collections.abc import Sequence

from sash.cache.groups import KVGroups
from sash.cache.plan import Plan
from sash.cache.prefix import CachedPrefix, PageId
from sash.kernels.paging import PAGE_SIZE, Page, PageTable, anchor_pages, pages_of


class SequencePages:
    """A sequence's position and page tables. Only `CacheManager` makes and changes one."""

    def __init__(
        self, groups: KVGroups, plan: Plan, prefill_length: int, blocks: Sequence[range]
    ) -> None:
        self._groups, self.plan, self.prefill_length = groups, plan, prefill_length
        self.start = self.position = min(plan.cone[0])  # rows before the cone are never computed
        self._longest_block = max(map(len, blocks), default=0)
        self.reused_tokens = self.peak_bytes = 0
        self.reserved = 0  # the length up to which it is sure to get its pages
        self.step_rows = 1  # rows in a decode step, with any drafted ones
        self.prefix: CachedPrefix | None = None
        self.forks = list(plan.forks)
        self.tables = [self._table(group) for group in range(len(groups.shapes))]

    @property
    def uncomputed(self) -> int:
        """The rows of its prompt that are still to be computed."""
        return max(0, self.prefill_length - self.position)

    def pages_needed(self, length: int, chunk_size: int) -> list[int]:
        """For each group, the most pages that it may hold from now until it has that length."""
        rows = max(chunk_size, self._longest_block) if self.uncomputed else self.step_rows
        needed = []
        for window, table in zip(self._groups.windows, self.tables, strict=True):
            # The worst case starts in the last slot of a page.
            sliding = pages_of(PAGE_SIZE - 1, PAGE_SIZE - 1 + window.back + rows)
            rest = pages_of(table.first * PAGE_SIZE, length)
            needed.append(
                min(len(sliding) + len(anchor_pages(window)), len(rest) + len(table.anchors))
            )
        return needed

    def complete_local_pages(self) -> dict[PageId, Page]:
        """The local pages that every layer has filled, which a snapshot may keep."""
        return {
            (group, number): page
            for group, table in ((group, self.tables[group]) for group in self._groups.locals)
            for number, page in (*enumerate(table.anchors), *enumerate(table.pages, table.first))
            if table.first_complete <= number < self.position // PAGE_SIZE
        }

    def _table(self, group: int) -> PageTable:
        """Makes the group's page table, starting with the cached pages that the cone reads."""
        groups, cone, window = self._groups, self.plan.cone, self._groups.windows[group]
        queries = [
            rows.queries for rows, g in zip(cone, groups.of_layer, strict=True) if g == group
        ]
        writes = [cone[layer].writes for layer in groups.writers[group]]
        oldest = min(*writes, window.visible(min(queries)).start)
        reused = range(oldest // PAGE_SIZE, min(writes) // PAGE_SIZE)

        def cached(numbers: range) -> list[Page]:
            pages = [self.plan.matched[number].pages[group] for number in numbers]
            assert None not in pages
            return list(filter(None, pages))

        anchors = cached(anchor_pages(window)[: reused.start])
        return PageTable(
            reused.start, cached(reused), anchors, min(writes), pages_of(0, max(writes)).stop
        )
