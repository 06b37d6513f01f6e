"""`sash.RollingCache`: a fixed-size KV ring buffer. Long appends are processed in chunks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sash.cache.ring import Ring
from sash.errors import SashError
from sash.kernels.checks import autocast, check_heads, check_no_gradients, checked_scoring
from sash.kernels.paging import PAGE_SIZE, pages_of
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
        if not self.window.rolls:
            raise SashError(
                f"no cache serves {window}, which looks ahead or is dilated; use sash.attention"
            )
        self._ring = Ring(self.window)

    @property
    def position(self) -> int:
        """How many tokens the cache has taken, which is the position of the next one."""
        return self._ring.position

    @property
    def nbytes(self) -> int:
        return self._ring.storage.nbytes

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
        q, k, v = autocast(q, k, v)
        check_heads(q, k, v)
        scoring = checked_scoring(q, scale, softcap, sinks)
        check_no_gradients(q=q, k=k, v=v, sinks=sinks)
        if k.numel() == 0:
            return q.new_empty(q.shape)
        ring, window = self._ring, self.window
        queries, keys, values = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        start, stop = ring.position, ring.position + k.shape[2]
        ring.fit(keys, self._capacity(stop))

        first_query, outputs = stop - q.shape[2], []
        while (begin := ring.position) < stop:
            # Keys are written first, so end the chunk before it overwrites a page that it reads.
            end = min(stop, (window.visible(begin).start // PAGE_SIZE + ring.capacity) * PAGE_SIZE)
            ring.write(*[_tokens(x, begin - start, end - start) for x in (keys, values)])
            if end > (begin := max(begin, first_query)):
                spans = ring.spans(begin, end - begin, window.visible(begin).start)
                chunk = _tokens(queries, begin - first_query, end - first_query)
                batch = ring.kernels.batch(spans, window)
                out = ring.kernels.attend(ring.pages, batch, scoring, ring.kernels.rows(chunk))
                outputs.append(out.view_as(chunk).transpose(1, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs or [q.detach()], dim=2)

    def rewind(self, tokens: int) -> None:
        """Takes back the last `tokens`, or raises if keys that are then needed are gone.

        Going back 64 tokens from the furthest position reached always works.
        """
        self._ring.rewind(tokens)

    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Keeps these rows of the batch, in this order. A row may repeat, as in beam search."""
        self._ring.select(rows)

    def _capacity(self, length: int) -> int:
        if not self.window.is_global:
            return len(pages_of(0, self.window.back)) + _SPARE_PAGES
        needed, capacity = len(pages_of(0, length)), self._ring.capacity
        return capacity if needed <= capacity else max(needed, 2 * capacity)


def _tokens(x: Tensor, start: int, stop: int) -> Tensor:
    """A slice takes as long as a short call's arithmetic, so the whole takes none."""
    return x if stop - start == x.shape[1] else x[:, start:stop]
