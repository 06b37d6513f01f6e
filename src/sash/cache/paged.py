"""The engine's cache: the manager, and the memory behind it."""

import torch

from sash.cache.manager import CacheManager
from sash.cache.pool import Page
from sash.kernels.interface import AnyKernels
from sash.kernels.memory import Reservation
from sash.topology import Topology


class PagedCache(CacheManager):
    def __init__(
        self,
        kernels: AnyKernels,
        topology: Topology,
        dtype: torch.dtype,
        budget: int,
        chunk_size: int,
    ) -> None:
        super().__init__(topology, dtype, budget, chunk_size)
        groups, pool = self.groups, self.pool
        # Each group sees the whole of the memory as its pages; the pool keeps them apart.
        storage = self.storage = list[torch.Tensor]()

        def move(group: int, source: int, target: int) -> None:
            storage[group][target] = storage[group][source]

        pool.move = move
        self._memory = Reservation((pool.budget,), torch.uint8, kernels.device)
        for group, (size, shape) in enumerate(
            zip(groups.page_bytes, groups.page_shapes, strict=True)
        ):
            memory = self._memory.tensor[pool.offset(group) :][: pool.capacity(group) * size]
            with torch.inference_mode(False):
                storage.append(memory.view(dtype).view(-1, *shape))
        self.layer_pages = [
            kernels.pages(
                storage[group][:, groups.writers[group].index(source)],
                groups.shapes[group].head_size,
            )
            for group, source in zip(groups.of_layer, topology.kv_source, strict=True)
        ]

    def new_page(self, group: int) -> Page:
        """The page is zeroed."""
        page = super().new_page(group)
        self.storage[group][page.slot].zero_()
        return page

    def reset(self) -> None:
        """Also gives the memory back to the system."""
        super().reset()
        self._memory.release()
