"""The engine's cache as bookkeeping alone: which pages there are, and who may have how many.

A sequence's life is `match`, `reserve`, then for each step `allocate` and `commit`, and `free`.
Rows past the committed position are scratch, so a rejected draft is taken back by committing fewer.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import Protocol

from sash.cache.groups import KVGroups
from sash.cache.plan import Plan, plan_reuse, prompt_ends, spaced_snapshots
from sash.cache.pool import PagePool
from sash.cache.prefix import PageKeys, PrefixCache
from sash.cache.sequence import SequencePages
from sash.errors import SashError
from sash.kernels.paging import PAGE_SIZE, Page, anchor_pages
from sash.topology import Topology

# Where no layer is global, a reply is cached up to this length. Its tokens alone would otherwise
# make an endless one grow.
MAX_CACHED_REPLY = 1 << 16

KeyReader = Callable[[int, int], PageKeys]  # a sequence's keys from one boundary to another


class Tier(Protocol):
    """A slower and larger store behind the prefix cache."""

    def save(self, sequence: SequencePages, boundaries: Iterable[int]) -> None:
        """Stores the sequence's full global pages, and the local pages of these snapshots."""

    def restore(self, owner: object, keys: PageKeys, salt: str) -> bool:
        """Moves stored pages that this prompt can use into the prefix cache.

        It never blocks. Until it gives True, ask again for the same owner.
        """

    def wait(self) -> None:
        """Blocks until `restore` can get further, but only for a moment."""


class CacheManager:
    """`chunk_size` is the most prompt rows that a sequence computes in one step, unless one of its
    images has more."""

    def __init__(self, topology: Topology, dtype: object, budget: int, chunk_size: int) -> None:
        self.topology, self.budget, self.chunk_size = topology, budget, chunk_size
        self.groups = KVGroups(topology, dtype)
        page_bytes = self.groups.page_bytes
        if budget < sum(page_bytes):
            raise SashError(
                f"kv_budget is {budget:,} bytes, and the shortest request needs {sum(page_bytes):,}"
            )
        # Rounded, so that pages counted from the end are aligned as well as any.
        self.pool = PagePool(page_bytes, budget - budget % math.gcd(*page_bytes))
        self.prefixes = PrefixCache(self.pool, self.groups)
        self.disk: Tier | None = None
        # Each sequence's peak bytes from now on, or None where that must be computed again.
        self.running: dict[SequencePages, int | None] = {}
        # Bytes kept free for requests whose prefixes the disk is reading. `match` adds to it, and
        # the scheduler clears it after each pass over those that wait.
        self.restoring_bytes = 0

    @property
    def used_bytes(self) -> int:
        """The bytes that running sequences and the prefix cache hold."""
        return self.pool.used_bytes

    @property
    def unreserved_bytes(self) -> int:
        claimed = sum(map(self._claim, self.running))
        return self.budget - claimed + self._shared_bytes(self.running)

    def cold(
        self, prefill_length: int, all_rows: bool = False, blocks: Sequence[range] = ()
    ) -> SequencePages:
        """A sequence that reuses and caches nothing. `all_rows` wants every row's output."""
        cone = self.topology.cone(prefill_length, 0 if all_rows else prefill_length - 1)
        return SequencePages(self.groups, Plan(cone), prefill_length, blocks)

    def match(
        self,
        keys: PageKeys,
        prefill_length: int,
        length: int,
        salt: str,
        upcoming: Iterable[PageKeys],
        owner: object = None,
        blocks: Sequence[range] = (),
    ) -> SequencePages | None:
        """Plans a sequence that starts from the longest cached prefix, and may grow to `length`.

        Returns None if the request `owner` should wait: a running sequence is about to compute more
        of its prompt, or the disk is still reading that. `upcoming` are the prompts that wait
        behind it, and `blocks` the positions of its images. The sequence holds no pages yet, and is
        stale once the cache has changed.
        """
        usable = keys[: (prefill_length - 1) // PAGE_SIZE]
        if self._wait_for_leader(usable, salt):
            return None
        cold = self.cold(prefill_length, blocks=blocks)
        # Only once it fits, or its pages could be evicted while it waits.
        if self.disk and self.fits(cold, length) and not self.disk.restore(owner, usable, salt):
            self.restoring_bytes += self.bytes_needed(cold, length)
            return None
        plan = plan_reuse(
            self.topology, self.prefixes, keys, prefill_length, upcoming, salt, blocks
        )
        warm = SequencePages(self.groups, plan, prefill_length, blocks)
        warm.reused_tokens = max(0, warm.start - cold.start)
        # Snapshots widen the cone, and only the bare one is known to fit.
        return warm if self.bytes_needed(warm, length) <= self.budget else cold

    def bytes_needed(self, sequence: SequencePages, length: int) -> int:
        """The most bytes that the sequence holds at once while it grows to that length."""
        return self.groups.bytes_of(sequence.pages_needed(length, self.chunk_size))

    def fits(
        self, sequence: SequencePages, length: int, without: Collection[SequencePages] = ()
    ) -> bool:
        """Whether the sequence can reach that length beside the others, if the cache is evicted."""
        others = [s for s in self.running if s is not sequence and s not in without]
        claimed = sum(map(self._claim, others)) + self.restoring_bytes
        excess = claimed + self.bytes_needed(sequence, length) - self.budget
        return excess <= 0 or excess <= self._shared_bytes([*others, sequence])

    def reserve(self, sequence: SequencePages, length: int) -> bool:
        """Reserves the pages for that length, if they fit. The first call starts the sequence."""
        if not self.fits(sequence, length):
            return False
        sequence.reserved = length
        if sequence not in self.running:
            self._start(sequence)
        self.running[sequence] = None
        return True

    def allocate(self, sequence: SequencePages, stop: int) -> None:
        """Takes zeroed pages for the positions before `stop`. They are scratch until committed."""
        for group, table in enumerate(sequence.tables):
            while stop > max(table.first_write, table.stop):
                table.pages.append(self.new_page(group))
                held = self.groups.bytes_of(len(t.anchors) + len(t.pages) for t in sequence.tables)
                sequence.peak_bytes = max(sequence.peak_bytes, held)

    def extend(self, sequence: SequencePages, stop: int) -> int:
        """Allocates pages for drafted rows, and returns the position up to which they fit.

        They take only room that nobody was promised, and only until the next commit.
        """
        allocated = min(max(table.first_write, table.stop) for table in sequence.tables)
        if (stop := min(stop, sequence.reserved)) > allocated:
            rows, sequence.step_rows = sequence.step_rows, stop - sequence.position
            if not self.fits(sequence, sequence.reserved):
                sequence.step_rows, stop = rows, max(allocated, sequence.position + 1)
            self.running[sequence] = None
            self.allocate(sequence, stop)
        return stop

    def commit(self, sequence: SequencePages, stop: int, keys: KeyReader) -> None:
        """Makes the rows before `stop` final, and releases pages that no later query can see."""
        pages_before, sequence.position = sequence.position // PAGE_SIZE, stop
        self.running[sequence], sequence.step_rows = None, 1
        for table in sequence.tables:
            while table.pages and table.stop - PAGE_SIZE >= max(stop, table.first_write):
                self.pool.release(table.pages.pop())
        if sequence.prefix and stop // PAGE_SIZE > pages_before:
            self._cache_new_pages(sequence, pages_before, keys)
            if not self.groups.globals and stop - sequence.prefill_length >= MAX_CACHED_REPLY:
                self._retire(sequence)
        for table, window in zip(sequence.tables, self.groups.windows, strict=True):
            if (dead := window.live(stop).start // PAGE_SIZE - table.first) > 0:
                for number, page in enumerate(table.pages[:dead], table.first):
                    if number in anchor_pages(window):
                        table.anchors.append(page)
                    else:
                        self.pool.release(page)
                table.first, table.pages = table.first + dead, table.pages[dead:]

    def free(self, sequence: SequencePages) -> None:
        """Releases the sequence's pages. If it came from `match`, the prefix cache keeps them."""
        self.running.pop(sequence, None)
        for table in sequence.tables:
            while pages := table.pages or table.anchors:
                self.pool.release(pages.pop())
        self._retire(sequence)
        if not self.used_bytes and not self.running:
            self.reset()

    def new_page(self, group: int) -> Page:
        """Takes a page from the pool, and evicts from the prefix cache if there is no room."""
        if not self.pool.has_room(group):
            self.prefixes.evict_until(lambda: self.pool.has_room(group))
        return self.pool.take(group)

    def clear_prefixes(self) -> None:
        self.prefixes.evict_until(lambda: False)
        if not self.running:
            self.reset()

    def reset(self) -> None:
        """Forgets every page, whoever holds it."""
        self.running.clear()
        self.restoring_bytes = 0
        self.prefixes.clear()
        self.pool.reset()

    def _claim(self, sequence: SequencePages) -> int:
        if (claim := self.running[sequence]) is None:
            claim = self.running[sequence] = self.bytes_needed(sequence, sequence.reserved)
        return claim

    def _shared_bytes(self, sequences: Collection[SequencePages]) -> int:
        """The bytes that their peaks count more than once. Only global pages stay shared."""
        total = 0
        for group in self.groups.globals:
            pages = list(chain.from_iterable(s.tables[group].pages for s in sequences))
            total += (len(pages) - len(set(pages))) * self.groups.page_bytes[group]
        return total

    def _wait_for_leader(self, keys: PageKeys, salt: str) -> bool:
        """Whether a running sequence is about to compute more of these pages.

        If so, it is asked to keep a snapshot where the two prompts part.
        """
        path = self.prefixes.lookup(keys, salt)
        for other in self.running:
            if other.uncomputed and other.prefix:
                shared = other.position // PAGE_SIZE
                limit = min(len(path), len(other.prefix.path))
                while shared < limit and path[shared] is other.prefix.path[shared]:
                    shared += 1
                if shared * PAGE_SIZE > other.position:
                    # Snapshot the window there, if its prefill computes that anyway.
                    if shared not in other.forks:
                        other.forks.append(shared)
                    return True
        return False

    def _start(self, sequence: SequencePages) -> None:
        self.running[sequence] = None
        for table in sequence.tables:
            for page in table.held:
                self.pool.retain(page)
        sequence.peak_bytes = self.groups.bytes_of(len(table.held) for table in sequence.tables)
        if (plan := sequence.plan).keys is not None:
            prefix = sequence.prefix = self.prefixes.start(plan.keys, plan.salt)
            prefix.end_snapshots, prefix.extra_snapshots = list(plan.ends), list(plan.spaced)
            self.prefixes.pin(prefix)

    def _cache_new_pages(self, sequence: SequencePages, first: int, keys: KeyReader) -> None:
        prefixes, prefix, end = self.prefixes, sequence.prefix, sequence.position // PAGE_SIZE
        assert prefix
        if in_reply := end > len(prefix.path):
            prefixes.extend(prefix, keys(len(prefix.path), end))
        for group in self.groups.globals:
            pages = (table := sequence.tables[group]).pages
            for number in range(first, end):
                # Another sequence may have computed the same page. Then the two share that one.
                cached = self.pool.retain(prefixes.store(prefix.path[number], pages[number]))
                self.pool.release(pages[number])
                table.exchanges += cached is not pages[number]
                pages[number] = cached
        prefix.end_snapshots = sequence.forks + _ends(sequence)  # others may wait at a fork
        prefixes.pin(prefix, sequence.complete_local_pages())
        if self.disk:  # not the newest boundary, whose window moves on with every page
            ends = prompt_ends(sequence.prefill_length)
            self.disk.save(sequence, [*sequence.plan.spaced, *sequence.forks, *ends])
        if in_reply:
            earlier = sorted({*prefix.extra_snapshots, end - 1})
            held = [b for b in earlier if prefixes.has_snapshot(prefix.path, b)]
            prefix.extra_snapshots = spaced_snapshots(self.topology, [*held, end], end)
            prefixes.pin(prefix)

    def _retire(self, sequence: SequencePages) -> None:
        if prefix := sequence.prefix:
            forks = sequence.forks
            prefix.end_snapshots = _ends(sequence)
            prefix.extra_snapshots = [b for b in prefix.extra_snapshots if b not in forks]
            prefix.extra_snapshots += forks
            length = sequence.position // PAGE_SIZE
            if self.disk:
                self.disk.save(sequence, prefix.end_snapshots + prefix.extra_snapshots)
            sequence.prefix = None
            # An unfinished prefill replaces no earlier prefix, whose snapshots it may still lack.
            self.prefixes.retire(prefix, length, replaces_from=length if sequence.uncomputed else 0)


def _ends(sequence: SequencePages) -> list[int]:
    """The snapshots at a prompt's end, and at the newest page in case a prefill is aborted."""
    return [*prompt_ends(sequence.prefill_length), sequence.position // PAGE_SIZE]
