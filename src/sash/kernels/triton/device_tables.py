"""Page tables that stay on the GPU from one decode step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from sash.kernels.paging import PAGE_SIZE, PageTable, anchor_pages
from sash.kernels.step import Chunk
from sash.kernels.torch_arrays import upload_array
from sash.window import Window


@dataclass(slots=True)
class Seat:
    """One sequence's place among the tables."""

    start: int  # in `entries`
    tables: Sequence[PageTable]
    sent: object = None  # stands for what was last uploaded
    row: int = 0  # the sequence's, in the last step


class DeviceTables:
    """A seat holds, for each KV group, the table of its anchors and then that of its window.

    It is sent again only when the sequence's pages have changed, or when any have moved.
    """

    def __init__(
        self,
        windows: Sequence[Window],
        capacities: Sequence[int],
        seats: int,
        max_length: int | None,
        device: torch.device,
    ) -> None:
        self.windows = windows
        # A window's two ends may each lie in a page, and a draft model's rows take one more.
        self.widths = [
            min(capacity, min(window.back, max_length or window.back) // PAGE_SIZE + 3)
            for capacity, window in zip(capacities, windows, strict=True)
        ]
        self._anchors = [len(anchor_pages(window)) for window in windows]
        sizes = (size for pair in zip(self._anchors, self.widths, strict=True) for size in pair)
        *starts, seat_size = accumulate(sizes, initial=0)
        self.anchor_offsets, self.offsets = starts[::2], starts[1::2]  # in a seat, by group
        with torch.inference_mode(False):
            self.entries = torch.zeros(seats * seat_size, dtype=torch.int64, device=device)
        self._starts, self._seats = range(0, seats * seat_size, seat_size), dict[int, Seat]()

    def seat(self, chunks: Sequence[Chunk], moves: int) -> list[Seat]:
        """Brings their tables up to date. Sequences that are not among them lose their seats.

        `moves` is how often the pool has moved a page.
        """
        old = self._seats
        if old.keys() != (wanted := {id(chunk.tables): chunk.tables for chunk in chunks}).keys():
            free = {*self._starts} - {seat.start for key, seat in old.items() if key in wanted}
            self._seats = {key: old.get(key) or Seat(free.pop(), t) for key, t in wanted.items()}
        seats, changed = [self._seats[key] for key in wanted], []
        places, slots = list[int](), list[int]()
        for seat in seats:
            state = moves, *[(t.first, t.pages[-1], t.exchanges) for t in seat.tables]
            if state != seat.sent:
                changed.append((seat, state))
                for group, table in enumerate(seat.tables):
                    assert len(table.pages) <= self.widths[group]
                    for offset, pages in (
                        (self.anchor_offsets[group], table.held[: self._anchors[group]]),
                        (self.offsets[group], table.pages),
                    ):
                        places += range(seat.start + offset, seat.start + offset + len(pages))
                        slots += [page.slot for page in pages]
        if changed:
            changes = upload_array(np.array([places, slots], np.int64), self.entries.device)
            self.entries.index_copy_(0, *changes)
        for seat, state in changed:
            seat.sent = state
        return seats
