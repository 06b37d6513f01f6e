"""The engine's cache: the ledger, and the memory behind it."""

import torch

from sash.cache.ledger import Ledger
from sash.cache.pool import Page
from sash.kernels.interface import AnyKernels
from sash.kernels.memory import Reservation
from sash.topology import Topology


class PagedCache(Ledger):
    def __init__(
        self, kernels: AnyKernels, topology: Topology, dtype: torch.dtype, budget: int
    ) -> None:
        super().__init__(topology, dtype, budget)
        # Each kind sees the whole of the memory as its pages; the pool keeps them apart.
        storage = self.storage = list[torch.Tensor]()

        def move(kind: int, source: int, target: int) -> None:
            storage[kind][target] = storage[kind][source]

        self.pool.move = move
        self._memory = Reservation((self.pool.budget,), torch.uint8, kernels.device)
        for kind, (size, shape) in enumerate(
            zip(self.pool.page_bytes, self.page_shapes, strict=True)
        ):
            own = self._memory.tensor[self.pool.offset(kind) :][: self.pool.capacity(kind) * size]
            with torch.inference_mode(False):
                storage.append(own.view(dtype).view(-1, *shape))
        self.layer_pages = [
            kernels.pages(
                storage[kind][:, self.writers[kind].index(source)], self.kinds[kind].head_size
            )
            for kind, source in zip(self.kind_of, topology.keys_from, strict=True)
        ]

    def new_page(self, kind: int) -> Page:
        """Zeroed."""
        page = super().new_page(kind)
        self.storage[kind][page.slot].zero_()
        return page

    def reset(self) -> None:
        """Forgets every page, whoever holds it, and gives the memory back to the system."""
        self.trails.all.clear()
        self.pool.reset()
        self._memory.release()
