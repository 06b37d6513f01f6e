"""Cuts a pattern into bands, which have disjoint pairs and which the one kernel can take.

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
    queries: Tensor | None = None  # which rows, in which order; None for all as they are
    keys: Tensor | None = None


def first_needed(pattern: Pattern, query: int) -> int:
    """No query from this one on sees an earlier key."""
    if isinstance(pattern, Window) and not pattern.first:
        return max(0, query - pattern.reach[0])
    return query - query % pattern.size if isinstance(pattern, Chunked) else 0


def bands_of(pattern: Pattern, count: int, length: int, device: torch.device) -> list[Band]:
    """For the last `count` of `length` positions. Keys count from the first that is needed."""
    start = length - count
    origin = first_needed(pattern, start)
    queries = torch.arange(start, length, device=device)
    keys = torch.arange(origin, length, device=device)

    def window_band(window: Window, rows: Tensor | None, columns: Tensor | None) -> Band:
        (back, ahead), width = window.reach, window.size + window.ahead
        own = queries if rows is None else queries[rows]
        return band(rows, columns, own - back, own + ahead, width, window.dilation)

    def band(
        rows: Tensor | None,
        columns: Tensor | None,
        low: Tensor,
        high: Tensor,
        width: int,
        step: int = 1,
    ) -> Band:
        """Each row sees those of the columns from `low` to `high` that are whole steps from it."""
        own = queries if rows is None else queries[rows]
        ranks = keys if columns is None else keys[columns]
        edges = torch.stack([low, high + 1], dim=1).clamp(0, length)
        if step > 1:
            order = (own % step).argsort(stable=True)
            rows, edges = _picked(rows, order), (edges + (own % step * length)[:, None])[order]
            ranks, order = (ranks + ranks % step * length).sort()
            columns = _picked(columns, order)
        return Band(torch.searchsorted(ranks, edges)[None], min(width, length), rows, columns)

    none, every = torch.zeros_like(queries), torch.full_like(queries, length)
    if isinstance(pattern, Window):
        first = min(pattern.first, length)
        bands = [
            window_band(
                pattern, None, keys[max(first, start - pattern.reach[0]) :] if first else None
            )
        ]
        if first:
            bands.append(band(None, keys[:first], none, queries + pattern.reach[1], first))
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
        asking = len([token for token in tokens if token >= start])
        # Sorted to the front, since a selection would have a shape that torch.compile cannot know.
        rows, columns = (
            (~pattern.is_global(own)).byte().argsort(stable=True) for own in (queries, keys)
        )
        local_rows, global_rows = rows[asking:], rows[:asking]
        bands = [
            window_band(pattern.window, local_rows, columns[len(tokens) :]),
            band(local_rows, columns[: len(tokens)], none[asking:], every[asking:], len(tokens)),
            band(global_rows, None, none[:asking], every[:asking], length),
        ]
    else:
        raise SashError(f"Sash has no kernel for the pattern {type(pattern).__name__}")
    return [own for own in bands if own.bounds.numel() and (own.keys is None or len(own.keys))]


def _picked(chosen: Tensor | None, order: Tensor) -> Tensor:
    return order if chosen is None else chosen[order]
