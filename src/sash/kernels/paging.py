"""KV pages and page tables, without tensors. The kernels, the caches and the planner share them."""

from dataclasses import dataclass

from sash.window import Window

PAGE_SIZE = 64
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


@dataclass(eq=False, slots=True)
class Page:
    group: int
    slot: int = 0  # its index in the group's storage, which the pool may change at any time
    references: int = 1


@dataclass
class PageTable:
    """`pages[i]` holds the sequence's page number `first + i`."""

    first: int
    pages: list[Page]
    anchors: list[Page]  # from number 0: the pages of `first` keys that the window has moved past
    first_write: int  # the first position that any layer of the group writes
    first_complete: int  # the first page that every layer of the group fills
    exchanges: int = 0  # how often one of its pages gave way to a shared one

    @property
    def held(self) -> list[Page]:
        return self.anchors + self.pages

    @property
    def stop(self) -> int:
        """The position after its last page."""
        return (self.first + len(self.pages)) * PAGE_SIZE


def pages_of(start: int, stop: int) -> range:
    """The numbers of the pages that hold positions `start` to `stop`."""
    return range(start // PAGE_SIZE, -(-stop // PAGE_SIZE))


def anchor_pages(window: Window) -> range:
    """The pages of the window's `first` keys, which stay visible for ever."""
    return pages_of(0, window.first)


def dtype_name(dtype: object) -> str:
    """The bare name of a torch dtype, such as `bfloat16`. A name is returned unchanged."""
    return str(dtype).removeprefix("torch.")


def page_shape(key_heads: int, head_size: int, dtype: object) -> tuple[int, int, int]:
    """One layer's page, `[key heads, 2 (K, V), elements]`. The path chooses the element order.

    A head is padded to whole matrix tiles. In int8 it also has four bytes for its scale.
    """
    name = dtype_name(dtype)
    padded = head_size + -head_size % (32 if name == "bfloat16" else 16)
    return key_heads, 2, PAGE_SIZE * (padded + 4 * (name == "int8"))
