"""A page table that wraps, for a batch of sequences that move together."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from sash.errors import SashError, whole_number
from sash.kernels.interface import Span
from sash.kernels.paging import PAGE_SIZE, page_shape, pages_of
from sash.kernels.tensor_paths import choose_kernels
from sash.kernels.tensors import WRITING, AnyTensorKernels
from sash.kernels.torch_arrays import upload
from sash.window import Window


class Ring:
    """One layer's KV ring buffer. Tensors are `[sequences, tokens, heads, size]`.

    The first `fit` fixes every dimension but the tokens. Anchor pages, which hold the window's
    `first` keys, lie before the ring in the storage and are never overwritten.
    """

    def __init__(self, window: Window) -> None:
        self.window = window
        self.position = self.capacity = 0  # the capacity is in pages
        self.kernels: AnyTensorKernels
        self.storage = torch.empty(0, 0)  # [sequences, pages, *page_shape]
        self._anchor_pages = len(pages_of(0, window.first))
        self._oldest_page = self._head_size = 0

    @cached_property
    def pages(self) -> object:
        return self.kernels.pages(self.storage.flatten(0, 1), self._head_size)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "pages"}

    def fit(self, keys: Tensor, capacity: int) -> None:
        """Checks `keys` against earlier ones, and resizes the ring. The newest pages stay."""
        sequences, _, heads, size = keys.shape
        old, given = self.storage, (sequences, heads, size, keys.dtype, keys.device)
        if not self.capacity:
            self.kernels = choose_kernels(keys.device)
        elif given != (held := (len(old), old.shape[2], self._head_size, old.dtype, old.device)):
            raise SashError(
                f"this cache holds (batch, key heads, head size, dtype, device) = {held}, "
                f"not {given}"
            )
        if capacity == self.capacity:
            return
        end = pages_of(0, self.position).stop
        shape = (sequences, self._anchor_pages + capacity, *page_shape(heads, size, keys.dtype))
        storage = self.kernels.arrays.reserve(shape, keys.dtype).array
        oldest = max(self._oldest_page, end - capacity)
        for page in {*range(min(self._anchor_pages, end)), *range(oldest, end)}:
            storage[:, self._slot(page, capacity)] = old[:, self._slot(page, self.capacity)]
        self.capacity, self._oldest_page, self._head_size = capacity, oldest, size
        self._move_to(storage)

    def skip_to(self, position: int) -> None:
        """Starts an empty ring at `position`, a page boundary. Earlier keys are never written."""
        self.position, self._oldest_page = position, position // PAGE_SIZE

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Appends at `position`, overwriting the oldest pages once the ring is full."""
        start, stop = self.position, self.position + keys.shape[1]
        for page in range(pages_of(0, start).stop, pages_of(0, stop).stop):
            if page - self.capacity >= self._anchor_pages:
                self._oldest_page = max(self._oldest_page, page + 1 - self.capacity)
            self.storage[:, self._slot(page, self.capacity)].zero_()
        self._store(start, keys, values)
        self.position = stop

    def spans(self, start: int, count: int, oldest: int) -> list[Span]:
        """One span per sequence: `count` rows from `start`, with pages back to `oldest`."""
        page_range, width = pages_of(oldest, start + count), self.storage.shape[1]
        slots = [self._slot(page, self.capacity) for page in page_range]
        return [
            Span(
                start,
                count,
                page_range.start,
                [at + s for s in slots],
                range(at, at + self._anchor_pages),
            )
            for at in range(0, len(self.storage) * width, width)
        ]

    def rewind(self, tokens: int) -> None:
        tokens = whole_number("the tokens to take back", tokens, 0)
        oldest = self._oldest_page * PAGE_SIZE
        limit = self.position - (oldest + self.window.back if oldest else 0)
        if tokens > max(0, limit):
            raise SashError(
                f"cannot take back {tokens} tokens at position {self.position}: "
                f"the cache holds the keys for taking back at most {limit}"
            )
        self.position -= tokens
        # Zero the rest of the page: a stale NaN would survive masking, since 0 * NaN is NaN.
        if tokens and (rest := -self.position % PAGE_SIZE):
            sequences, _, heads, *_ = self.storage.shape
            zeros = self.storage.new_zeros(sequences, rest, heads, self._head_size)
            self._store(self.position, zeros, zeros)

    def select(self, rows: Sequence[int] | Tensor) -> None:
        chosen = rows.tolist() if isinstance(rows, Tensor) else rows
        chosen = [whole_number("a row", row, 0) for row in chosen]
        if not chosen or max(chosen) >= len(self.storage):
            raise SashError(f"cannot select rows {chosen} of a batch of {len(self.storage)}")
        old = self.storage
        storage = self.kernels.arrays.reserve((len(chosen), *old.shape[1:]), old.dtype).array
        self._move_to(torch.index_select(old, 0, upload(chosen, old.device), out=storage))

    def _move_to(self, storage: Tensor) -> None:
        self.storage = storage
        vars(self).pop("pages", None)

    def _store(self, start: int, keys: Tensor, values: Tensor) -> None:
        spans = self.spans(start, keys.shape[1], start)
        rows = self.kernels.rows
        self.kernels.write(self.pages, self.kernels.batch(spans, WRITING), rows(keys), rows(values))

    def _slot(self, page: int, capacity: int) -> int:
        return (
            page
            if page < self._anchor_pages
            else self._anchor_pages + (page - self._anchor_pages) % capacity
        )
