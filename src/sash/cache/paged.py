"""The engine's cache: the manager, and the memory behind it."""

import numpy as np

from sash.cache.images import ImageCache
from sash.cache.manager import CacheManager
from sash.kernels.arrays import Array, HostArray, numpy_dtype
from sash.kernels.interface import AnyKernels
from sash.kernels.paging import Page
from sash.topology import Topology


class PagedCache(CacheManager):
    def __init__(
        self,
        kernels: AnyKernels,
        topology: Topology,
        dtype: str,
        budget: int,
        chunk_size: int,
    ) -> None:
        super().__init__(topology, dtype, budget, chunk_size)
        self.arrays, self._dtype = kernels.arrays, dtype
        self.images = ImageCache()
        groups, pool = self.groups, self.pool
        # Each group sees the whole of the memory as its pages; the pool keeps them apart.
        storage = self.storage = list[Array]()

        def move(group: int, source: int, target: int) -> None:
            storage[group][target] = storage[group][source]

        pool.move = move
        self._memory = self.arrays.reserve((pool.budget,), "uint8")
        for group, (size, shape) in enumerate(
            zip(groups.page_bytes, groups.page_shapes, strict=True)
        ):
            memory = self._memory.array[pool.offset(group) :][: pool.capacity(group) * size]
            storage.append(self.arrays.view(memory, dtype, (-1, *shape)))
        self.layer_pages = [
            kernels.pages(
                storage[group][:, groups.writers[group].index(source)],
                groups.shapes[group].head_size,
            )
            for group, source in zip(groups.of_layer, topology.kv_source, strict=True)
        ]

    def new_page(self, group: int) -> Page:
        """Takes a page, and zeroes it."""
        page = super().new_page(group)
        self.storage[group][page.slot] = 0
        return page

    def page_with(self, group: int, contents: bytes | HostArray) -> Page:
        """A new page, from what `contents` once gave."""
        page, shape = super().new_page(group), self.groups.page_shapes[group]
        values = np.frombuffer(contents, numpy_dtype(self._dtype)).reshape(shape)
        self.storage[group][page.slot] = self.arrays.from_host(values)
        return page

    def contents(self, page: Page) -> HostArray:
        """The page's keys and values. They may be a view, valid only until the next new page."""
        return self.arrays.to_host(self.storage[page.group][page.slot])

    def clear_prefixes(self) -> None:
        super().clear_prefixes()
        self.images.in_memory.clear()

    def reset(self) -> None:
        """Forgets every page, and gives the memory back to the system."""
        super().reset()
        self._memory.release()
