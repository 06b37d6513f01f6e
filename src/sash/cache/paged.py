"""The engine's cache: the page pool, the memory behind it, and who may have how much."""

import math
from collections.abc import Sequence

import torch

from sash.cache.lease import Lease
from sash.cache.pool import Page, PagePool
from sash.cache.trail import Trails
from sash.errors import SashError
from sash.kernels.interface import AnyKernels, page_shape, pages_of
from sash.kernels.memory import Reservation
from sash.topology import Topology


class PagedCache:
    """Layers of one key shape form a kind. A page of a kind has 64 positions of all its layers."""

    def __init__(
        self, kernels: AnyKernels, topology: Topology, dtype: torch.dtype, budget: int
    ) -> None:
        self.topology = topology
        self.kinds = list(dict.fromkeys(topology.shapes))
        self.kind_of = [self.kinds.index(shape) for shape in topology.shapes]
        self.writers = [
            [layer for layer in topology.writers if topology.shapes[layer] == kind]
            for kind in self.kinds
        ]
        shapes = [
            (len(layers), *page_shape(kind.key_heads, kind.head_size, dtype))
            for kind, layers in zip(self.kinds, self.writers, strict=True)
        ]
        page_bytes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        if budget < sum(page_bytes):
            raise SashError(
                f"kv_budget is {budget:,} bytes, and the shortest request needs {sum(page_bytes):,}"
            )
        self.budget = budget
        # Each kind sees the whole of the memory as its pages; the pool keeps them apart.
        storage = self.storage = list[torch.Tensor]()

        def move(kind: int, source: int, target: int) -> None:
            storage[kind][target] = storage[kind][source]

        # Rounded, so that pages counted from the end are aligned as well as any.
        self.pool = PagePool(page_bytes, budget - budget % math.gcd(*page_bytes), move)
        self._memory = Reservation((self.pool.budget,), torch.uint8, kernels.device)
        for kind, (size, shape) in enumerate(zip(page_bytes, shapes, strict=True)):
            own = self._memory.tensor[self.pool.offset(kind) :][: self.pool.capacity(kind) * size]
            with torch.inference_mode(False):
                storage.append(own.view(dtype).view(-1, *shape))
        self.layer_pages = [
            kernels.pages(
                storage[kind][:, self.writers[kind].index(source)], self.kinds[kind].head_size
            )
            for kind, source in zip(self.kind_of, topology.keys_from, strict=True)
        ]
        self.trails = Trails(self.pool, [kind.window for kind in self.kinds])

    @property
    def used_bytes(self) -> int:
        """By running requests and by what is retained."""
        return self.pool.used_bytes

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
        """Zeroed, and at the cost of what is retained if need be."""
        if not self.pool.has_room(kind):
            self.trails.evict_until(lambda: self.pool.has_room(kind))
        page = self.pool.take(kind)
        self.storage[kind][page.slot].zero_()
        return page

    def reset(self) -> None:
        """Forgets every page, whoever holds it, and gives the memory back to the system."""
        self.trails.all.clear()
        self.pool.reset()
        self._memory.release()
