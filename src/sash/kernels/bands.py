"""Splits a pattern into bands for the attention kernel. No (query, key) pair is in two bands.

In a band, each query sees a run of consecutive keys, and the runs never move backwards. Taking only
some of the queries and keys, and putting them in another order, makes that true of every pattern
here: a dilated window is a plain one once positions are sorted by their remainder.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sash.errors import SashError
from sash.patterns import Chunked, Fixed, Longformer, Strided
from sash.window import Pattern, Window


class Band(NamedTuple):
    bounds: Tensor  # [sequences or 1, queries, 2]: where each query's keys begin and end
    width: int  # a limit on the keys that a query sees
    queries: Tensor | None = None  # indices to gather; None for all, in order
    keys: Tensor | None = None


def first_needed(pattern: Pattern, query: int) -> int:
    """The earliest key that `query`, or any later query, can see."""
    if isinstance(pattern, Window) and not pattern.first:
        return max(0, query - pattern.reach[0])
    return query - query % pattern.size if isinstance(pattern, Chunked) else 0


def bands_of(pattern: Pattern, count: int, length: int, device: torch.device) -> list[Band]:
    """Bands for the last `count` of `length` positions. Keys are indexed from `first_needed`."""
    start = length - count
    origin = first_needed(pattern, start)
    if isinstance(pattern, Window) and pattern.dilation == 1 and not pattern.first:
        return [_plain_band(pattern, start - origin, length - origin, device)]
    queries = torch.arange(start, length, device=device)
    keys = torch.arange(origin, length, device=device)

    def window_band(window: Window, rows: Tensor | None, columns: Tensor | None) -> Band:
        (back, ahead), width = window.reach, window.size + window.ahead
        positions = queries if rows is None else queries[rows]
        return band(rows, columns, positions - back, positions + ahead, width, window.dilation)

    def band(
        rows: Tensor | None,
        columns: Tensor | None,
        low: Tensor,
        high: Tensor,
        width: int,
        step: int = 1,
    ) -> Band:
        """Each row sees the columns in `[low, high]` whose distance is a multiple of `step`."""
        positions = queries if rows is None else queries[rows]
        ranks = keys if columns is None else keys[columns]
        edges = torch.stack([low, high + 1], dim=1).clamp(0, length)
        if step > 1:
            order = (positions % step).argsort(stable=True)
            rows, edges = (
                _reordered(rows, order),
                (edges + (positions % step * length)[:, None])[order],
            )
            ranks, order = (ranks + ranks % step * length).sort()
            columns = _reordered(columns, order)
        return Band(torch.searchsorted(ranks, edges)[None], min(width, length), rows, columns)

    none, every = torch.zeros_like(queries), torch.full_like(queries, length)
    if isinstance(pattern, Window):
        anchors = min(pattern.first, length)
        bands = [
            window_band(
                pattern, None, keys[max(anchors, start - pattern.reach[0]) :] if anchors else None
            )
        ]
        if anchors:
            bands.append(band(None, keys[:anchors], none, queries + pattern.reach[1], anchors))
    elif isinstance(pattern, Chunked):
        bands = [band(None, None, queries - queries % pattern.size, queries, pattern.size)]
    elif isinstance(pattern, Strided):
        stride = pattern.stride
        far = band(None, None, none, queries - stride, 1 + length // stride, stride)
        bands = [window_band(Window(stride), None, None), far]
    elif isinstance(pattern, Fixed):
        stride, block_starts = pattern.stride, queries - queries % pattern.stride
        blocks = keys[: length - length % stride].view(length // stride, stride)
        summaries = blocks[:, stride - pattern.summary :].flatten()
        bands = [
            band(None, None, block_starts, queries, stride),
            band(None, summaries, none, block_starts - 1, length),
        ]
    elif isinstance(pattern, Longformer):
        tokens = pattern.global_tokens
        if tokens and tokens[-1] >= length:
            raise SashError(f"the global token {tokens[-1]} is past the {length} keys")
        global_queries = len([token for token in tokens if token >= start])
        # Sort global tokens to the front: boolean indexing would give torch.compile a
        # data-dependent shape.
        rows, columns = (
            (~pattern.is_global(x)).byte().argsort(stable=True) for x in (queries, keys)
        )
        local_rows, global_rows = rows[global_queries:], rows[:global_queries]
        bands = [
            window_band(pattern.window, local_rows, columns[len(tokens) :]),
            band(
                local_rows,
                columns[: len(tokens)],
                none[global_queries:],
                every[global_queries:],
                len(tokens),
            ),
            band(global_rows, None, none[:global_queries], every[:global_queries], length),
        ]
    else:
        raise SashError(f"Sash has no kernel for the pattern {type(pattern).__name__}")
    return [b for b in bands if b.bounds.numel() and (b.keys is None or len(b.keys))]


def _plain_band(window: Window, start: int, length: int, device: torch.device) -> Band:
    """In few operations, since they would be most of a short call's time."""
    back, ahead = (min(reach, length) for reach in window.reach)
    edges = torch.arange(start - back, length + ahead + 1, device=device).clamp_(0, length)
    bounds = edges.as_strided((1, length - start, 2), (0, 1, back + ahead + 1))
    return Band(bounds.contiguous(), min(window.size + window.ahead, length))


def _reordered(chosen: Tensor | None, order: Tensor) -> Tensor:
    return order if chosen is None else chosen[order]
