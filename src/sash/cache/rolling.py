"""`sash.RollingCache`: a page table that wraps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sash.errors import SashError, whole_number
from sash.kernels.attention import from_rows, to_rows
from sash.kernels.checks import check_heads, checked_scoring
from sash.kernels.interface import PAGE_SIZE, AnyKernels, Span, page_shape, pages_of
from sash.kernels.memory import Reservation, upload
from sash.kernels.paths import choose_kernels
from sash.window import Window

# One page for a window that straddles page ends, and one so that a write or rewind has room.
_SPARE_PAGES = 2


class RollingCache:
    """One layer's keys and values, in memory that stops growing once the window is full.

    Position `t` lives in slot `t % capacity`. A window of 100 has a ring of four pages of 64
    slots. With 300 tokens written, the next query sees keys 201 to 300:

        page of the ring     0          1         2          3
        positions held    256-299    64-127    128-191    192-255

    So up to 137 tokens can be taken back, to where the next query sees key 64; and a write that
    reaches position 320 clears the second page and takes it over.

    The first call fixes the batch size, key heads, head size, dtype and device. With `window=None`
    the cache keeps everything, and doubles as it fills.
    """

    def __init__(self, window: Window | int | None) -> None:
        self.window = Window.of(window)
        self._kernels: AnyKernels  # for the device of the first call
        self._position = 0
        self._oldest_page = 0
        self._head_size = 0
        self._storage = torch.empty(0, 0)  # [batch, pages of the ring, *page_shape]

    @property
    def position(self) -> int:
        """How many tokens the cache has taken, which is the position of the next one."""
        return self._position

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Appends any number of tokens and attends from them, as `sash.attention` would."""
        check_heads(q, k, v)
        scoring = checked_scoring(q, scale, softcap, sinks)
        if k.numel() == 0:
            return q.new_empty(q.shape)
        self._fit(k)

        sequences, _, count, _ = k.shape
        pages = self._kernels.pages(self._storage.flatten(0, 1), self._head_size)
        start, stop = self._position, self._position + count
        first_query = stop - q.shape[2]
        outputs = []
        while self._position < stop:
            # Write, then attend: a piece may fill the ring up to the page of its oldest key.
            begin = self._position
            oldest_page = self.window.visible(begin).start // PAGE_SIZE
            end = min(stop, (oldest_page + self._ring) * PAGE_SIZE)
            self._enter_pages(begin, end)
            keys, values = (to_rows(x[:, :, begin - start : end - start]) for x in (k, v))
            batch = self._batch(begin, end)
            self._kernels.write(pages, batch, keys, values)
            if end > first_query:
                if begin < first_query:
                    batch = self._batch(first_query, end)
                queries = to_rows(q[:, :, max(0, begin - first_query) : end - first_query])
                out = self._kernels.attend(pages, batch, scoring, queries)
                outputs.append(from_rows(out, sequences))
            self._position = end
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs or [q.detach()], dim=2)

    def rewind(self, tokens: int) -> None:
        """Takes back the last `tokens`, or raises if keys that are then needed are gone.

        Going back 64 tokens from the furthest position reached always works.
        """
        tokens = whole_number("the tokens to take back", tokens, 0)
        oldest = self._oldest_page * PAGE_SIZE
        limit = self._position - (oldest + self.window.back if oldest else 0)
        if tokens > limit:
            raise SashError(
                f"cannot take back {tokens} tokens at position {self._position}: "
                f"the cache holds the keys for taking back at most {limit}"
            )
        self._position -= tokens
        # The rest of the page must not keep a NaN, which a zero weight would not mask.
        if tokens and (rest := -self._position % PAGE_SIZE):
            sequences, _, key_heads, *_ = self._storage.shape
            zeros = self._storage.new_zeros(sequences * rest, key_heads, self._head_size)
            pages = self._kernels.pages(self._storage.flatten(0, 1), self._head_size)
            batch = self._batch(self._position, self._position + rest)
            self._kernels.write(pages, batch, zeros, zeros)

    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Keeps these rows of the batch, in this order. A row may repeat, as in beam search."""
        chosen = rows.tolist() if isinstance(rows, Tensor) else rows
        chosen = [whole_number("a row", row, 0) for row in chosen]
        if not chosen or max(chosen) >= len(self._storage):
            raise SashError(f"cannot select rows {chosen} of a batch of {len(self._storage)}")
        old = self._storage
        storage = Reservation((len(chosen), *old.shape[1:]), old.dtype, old.device).tensor
        self._storage = torch.index_select(old, 0, upload(chosen, old.device), out=storage)

    @property
    def _ring(self) -> int:
        return self._storage.shape[1]

    def _fit(self, k: Tensor) -> None:
        """Checks `k` against earlier calls, and makes the ring large enough."""
        sequences, key_heads, count, head_size = k.shape
        old = self._storage
        if self._ring:
            held = (len(old), old.shape[2], self._head_size, old.dtype, old.device)
            if held != (given := (sequences, key_heads, head_size, k.dtype, k.device)):
                raise SashError(
                    f"this cache holds (batch, key heads, head size, dtype, device) = {held}, "
                    f"not {given}"
                )
        else:
            self._kernels = choose_kernels(k.device)
        if not self.window.is_global:
            ring = len(pages_of(0, self.window.back)) + _SPARE_PAGES
        elif (ring := len(pages_of(0, self._position + count))) > self._ring:
            ring = max(ring, 2 * self._ring)
        if ring > self._ring:
            shape = (sequences, ring, *page_shape(key_heads, head_size, k.dtype))
            storage = Reservation(shape, k.dtype, k.device).tensor
            if self._ring:
                storage[:, : self._ring] = old
            self._storage, self._head_size = storage, head_size

    def _enter_pages(self, begin: int, end: int) -> None:
        for number in range(pages_of(0, begin).stop, pages_of(0, end).stop):
            self._oldest_page = max(self._oldest_page, number + 1 - self._ring)
            self._storage[:, number % self._ring].zero_()

    def _batch(self, begin: int, end: int) -> object:
        numbers = pages_of(self.window.visible(begin).start, end)
        ring = self._ring
        spans = [
            Span(begin, end - begin, numbers.start, [row * ring + n % ring for n in numbers])
            for row in range(len(self._storage))
        ]
        return self._kernels.batch(spans, self.window)
