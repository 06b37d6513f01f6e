"""KV groups: the layers whose keys have one shape and one window, and so share a page table."""

import math
from collections.abc import Iterable

from sash.kernels.paging import (
    ELEMENT_BYTES,
    PAGE_SIZE,
    anchor_pages,
    dtype_name,
    page_shape,
    pages_of,
)
from sash.topology import Topology
from sash.window import Window


class KVGroups:
    """A page of a group holds 64 positions of all its layers."""

    def __init__(self, topology: Topology, dtype: object) -> None:
        self.topology = topology
        self.shapes = list(dict.fromkeys(topology.shapes))
        self.windows = [shape.window for shape in self.shapes]
        self.of_layer = [self.shapes.index(shape) for shape in topology.shapes]
        self.writers = [
            [layer for layer in topology.writers if topology.shapes[layer] == shape]
            for shape in self.shapes
        ]
        self.page_shapes = [
            (len(layers), *page_shape(shape.key_heads, shape.head_size, dtype))
            for shape, layers in zip(self.shapes, self.writers, strict=True)
        ]
        element_bytes = ELEMENT_BYTES[dtype_name(dtype)]
        self.page_bytes = [math.prod(shape) * element_bytes for shape in self.page_shapes]
        self.globals = [group for group, window in enumerate(self.windows) if window.is_global]
        self.locals = [group for group, window in enumerate(self.windows) if not window.is_global]

    def bytes_of(self, page_counts: Iterable[int]) -> int:
        return sum(count * size for count, size in zip(page_counts, self.page_bytes, strict=True))

    def full_attention_bytes(self, length: int) -> int:
        """What the same layers would hold with no window."""
        return len(pages_of(0, length)) * sum(self.page_bytes)

    def snapshot_pages(self, boundary: int) -> list[tuple[int, int]]:
        """The group and number of each local page that a query at the start of page `boundary`
        sees. With these and the global pages, a sequence can go on from there."""
        return [
            (group, number)
            for group in self.locals
            for number in sorted(
                {
                    *anchor_pages(self.windows[group])[:boundary],
                    *window_pages(self.windows[group], boundary),
                }
            )
        ]


def window_pages(window: Window, boundary: int) -> range:
    live = window.live(boundary * PAGE_SIZE)
    return pages_of(live.start, live.stop)
