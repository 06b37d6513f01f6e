"""The engine's cache as bookkeeping alone: which pages there are, and who may have how much."""

import math
from collections.abc import Sequence

from sash.cache.lease import Lease
from sash.cache.plan import Plan
from sash.cache.pool import Page, PagePool
from sash.cache.trail import Trails
from sash.errors import SashError
from sash.paging import ELEMENT_BYTES, dtype_name, page_shape, pages_of
from sash.topology import Topology


class Ledger:
    """Layers of one key shape form a kind. A page of a kind has 64 positions of all its layers."""

    def __init__(self, topology: Topology, dtype: object, budget: int) -> None:
        self.topology = topology
        self.kinds = list(dict.fromkeys(topology.shapes))
        self.kind_of = [self.kinds.index(shape) for shape in topology.shapes]
        self.writers = [
            [layer for layer in topology.writers if topology.shapes[layer] == kind]
            for kind in self.kinds
        ]
        self.page_shapes = [
            (len(layers), *page_shape(kind.key_heads, kind.head_size, dtype))
            for kind, layers in zip(self.kinds, self.writers, strict=True)
        ]
        page_bytes = [math.prod(own) * ELEMENT_BYTES[dtype_name(dtype)] for own in self.page_shapes]
        if budget < sum(page_bytes):
            raise SashError(
                f"kv_budget is {budget:,} bytes, and the shortest request needs {sum(page_bytes):,}"
            )
        self.budget = budget
        # Rounded, so that pages counted from the end are aligned as well as any.
        self.pool = PagePool(page_bytes, budget - budget % math.gcd(*page_bytes))
        self.trails = Trails(self.pool, [kind.window for kind in self.kinds])

    @property
    def used_bytes(self) -> int:
        """By running requests and by what is retained."""
        return self.pool.used_bytes

    def cold_lease(self, prompt_length: int, length: int, all_rows: bool = False) -> Lease:
        """For a sequence that reuses and retains nothing."""
        cone = self.topology.cone(prompt_length, 0 if all_rows else prompt_length - 1)
        return Lease(self, Plan(cone), prompt_length, length)

    def bytes_needed(self, leases: Sequence[Lease], chunk_size: int) -> int:
        """The most that these sequences may come to hold together, all eviction done."""
        total = sum(self.pool.bytes_of(lease.pages_needed(chunk_size)) for lease in leases)
        # Shared local pages soon give way to private ones, but global ones stay shared.
        for kind in self.trails.whole:
            pages = [page for lease in leases for page in lease.tables[kind].pages]
            total -= (len(pages) - len(set(pages))) * self.pool.page_bytes[kind]
        return total

    def full_attention_bytes(self, length: int) -> int:
        """What the same layers would hold with no window."""
        return len(pages_of(0, length)) * sum(self.pool.page_bytes)

    def new_page(self, kind: int) -> Page:
        """At the cost of what is retained, if need be."""
        if not self.pool.has_room(kind):
            self.trails.evict_until(lambda: self.pool.has_room(kind))
        return self.pool.take(kind)
