"""The engine's cache: the page pool, the memory behind it, and each request's share."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from sash.cache.pool import PagePool
from sash.cache.table import PageTable
from sash.errors import SashError
from sash.kernels.interface import PAGE_SIZE, AnyKernels, page_shape, pages_of
from sash.kernels.memory import Reservation
from sash.topology import LayerRows, Topology


class PagedCache:
    """Layers of one key shape form a kind. A page of a kind has 64 positions of all its layers."""

    def __init__(
        self, kernels: AnyKernels, topology: Topology, dtype: torch.dtype, budget: int
    ) -> None:
        self.kinds = list(dict.fromkeys(topology.shapes))
        self.kind_of = [self.kinds.index(shape) for shape in topology.shapes]
        self._writers = [
            [layer for layer in topology.writers if topology.shapes[layer] == kind]
            for kind in self.kinds
        ]
        shapes = [
            (len(layers), *page_shape(kind.key_heads, kind.head_size, dtype))
            for kind, layers in zip(self.kinds, self._writers, strict=True)
        ]
        page_bytes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        if budget < sum(page_bytes):
            raise SashError(
                f"kv_budget is {budget:,} bytes, and the shortest request needs {sum(page_bytes):,}"
            )
        self.budget = budget
        # Rounded, so that pages counted from the end are aligned as well as any.
        self.pool = PagePool(page_bytes, budget - budget % math.gcd(*page_bytes))
        self.memory = Reservation((self.pool.budget,), torch.uint8, kernels.device)
        # Each kind sees the whole of it as its pages; the pool keeps them apart.
        self.storage = [
            self.memory.tensor.narrow(0, self.pool.offset(kind), self.pool.capacity(kind) * size)
            .view(dtype)
            .view(-1, *shape)
            for kind, (size, shape) in enumerate(zip(page_bytes, shapes, strict=True))
        ]
        self.layer_pages = [
            kernels.pages(
                self.storage[kind][:, self._writers[kind].index(source)],
                self.kinds[kind].head_size,
            )
            for kind, source in zip(self.kind_of, topology.keys_from, strict=True)
        ]
        # Re-entrant, because the garbage collector may close a dropped stream at any moment.
        self.lock = threading.RLock()
        self._promised: dict[Lease, Sequence[int]] = {}

    def first_writes(self, cone: Sequence[LayerRows]) -> list[int]:
        """For each kind, the oldest position that any of its layers writes."""
        return [min(cone[layer].writes for layer in layers) for layers in self._writers]

    def pages_needed(self, cone: Sequence[LayerRows], length: int, chunk_size: int) -> list[int]:
        """For each kind, the most that a sequence can hold on its way to `length` positions."""
        pages = []
        for kind, first in zip(self.kinds, self.first_writes(cone), strict=True):
            # The worst case starts in the last slot of a page.
            sliding = pages_of(PAGE_SIZE - 1, PAGE_SIZE - 1 + kind.window.back + chunk_size)
            pages.append(min(len(sliding), len(pages_of(first, length))))
        return pages

    def full_attention_bytes(self, length: int) -> int:
        """What the same layers would hold with no window."""
        return len(pages_of(0, length)) * sum(self.pool.page_bytes)

    @contextmanager
    def lease(self, cone: Sequence[LayerRows], pages: Sequence[int]) -> Iterator["Lease"]:
        """Sets pages aside for one sequence, and takes them back however it ends."""
        lease = Lease(self, self.first_writes(cone))
        try:
            with self.lock:
                others = list(self._promised.values())
                if not self.pool.can_hold(list(map(sum, zip(pages, *others, strict=True)))):
                    raise SashError(
                        f"this request needs {self.pool.bytes_of(pages):,} bytes of cache, for "
                        "which unfinished requests leave no room: they hold "
                        f"{sum(map(self.pool.bytes_of, others)):,} of the kv_budget of "
                        f"{self.budget:,}"
                    )
                self._promised[lease] = pages
            yield lease
        finally:
            with self.lock:
                self._promised.pop(lease, None)
                for table in lease.tables:
                    table.clear()
                if not self._promised:
                    self.pool.reset()  # also mends bookkeeping that Ctrl-C cut short
                    self.memory.release()


class Lease:
    """One sequence's page tables, one for each kind."""

    def __init__(self, cache: PagedCache, first_writes: Sequence[int]) -> None:
        self._cache = cache
        self.tables = [PageTable(cache.pool, kind) for kind in range(len(cache.kinds))]
        self._first_writes = first_writes
        self.peak_bytes = 0

    def grow(self, stop: int) -> None:
        """Takes zeroed pages for the positions before `stop` that the cone writes."""
        with self._cache.lock:
            for table, first, storage in zip(
                self.tables, self._first_writes, self._cache.storage, strict=True
            ):
                if stop > first:
                    table.drop_before(first // PAGE_SIZE)
                    for page in table.extend_to(pages_of(0, stop).stop):
                        storage[page].zero_()
            self.peak_bytes = max(self.peak_bytes, sum(table.nbytes for table in self.tables))

    def shrink(self, length: int) -> None:
        """Gives back each page whose last key no query from `length` on can see."""
        with self._cache.lock:
            for table, kind in zip(self.tables, self._cache.kinds, strict=True):
                table.drop_before(kind.window.live(length).start // PAGE_SIZE)
