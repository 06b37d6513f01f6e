"""Paged attention in plain PyTorch: gather the keys, mask, softmax."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sash.kernels.interface import Span
from sash.kernels.merge import merge
from sash.kernels.paging import PAGE_SIZE
from sash.kernels.program import Scoring
from sash.window import Window

# Queries go a slice at a time, which keeps memory linear in the length.
SLICE = 256


@dataclass(frozen=True)
class Batch:
    spans: Sequence[Span]
    bounds: Tensor
    angles: Tensor | None = None  # [rows, pairs]
    anchors: "Batch | None" = None  # the same rows, over the anchor keys

    def slices(self) -> Iterator[tuple[Span, slice, Tensor]]:
        """Each slice's span, its rows in the batch and its positions."""
        row = 0
        for span in self.spans:
            for positions in torch.arange(span.position, span.position + span.length).split(SLICE):
                yield span, slice(row, row + len(positions)), positions
                row += len(positions)


def window_batch(
    spans: Sequence[Span],
    window: Window,
    frequencies: Sequence[float],
    bounds: Tensor | None = None,
    columns: int = 0,
) -> Batch:
    """`bounds` take the place of the window's own."""

    def angles(positions: Tensor) -> Tensor | None:
        radians = torch.tensor(frequencies, dtype=torch.float64)
        positions = positions[:, None]
        if columns:
            by_column = torch.arange(len(radians)) < len(radians) // 2
            positions = torch.where(by_column, positions % columns, positions // columns)
        return positions * radians if frequencies else None

    positions = torch.cat([torch.arange(s.position, s.position + s.length) for s in spans])
    if bounds is None:
        bounds = torch.stack([(positions - window.back).clamp(min=0), positions + 1], dim=1)
    begins, anchors = bounds[:, 0], None
    if window.first:
        anchors = Batch(
            [span._replace(first_page=0, table=span.anchors) for span in spans],
            torch.stack([begins * 0, begins.clamp(max=window.first)], dim=1),
            angles(positions.clamp(max=window.first + window.back)),
        )
    return Batch(spans, bounds, angles(positions), anchors)


class Pages(NamedTuple):
    entries: Tensor  # [pages, slots, keys or values, heads, head size]
    scales: Tensor | None  # of int8 entries, with a last axis of 1


def view_pages(storage: Tensor, head_size: int) -> Pages:
    slots = torch.unflatten(storage, 3, (PAGE_SIZE, -1)).permute(0, 3, 2, 1, 4)
    scales = slots[..., -4:].view(torch.float32) if storage.dtype == torch.int8 else None
    return Pages(slots[..., :head_size], scales)


def write(pages: Pages, batch: Batch, keys: Tensor, values: Tensor) -> None:
    for span, rows, positions in batch.slices():
        entries, slots = torch.stack([keys[rows], values[rows]], dim=1), _slots(span, positions)
        if pages.scales is not None:
            pages.scales[slots] = scales = entries.abs().amax(-1, keepdim=True).clamp(1e-30) / 127
            entries = (entries / scales).round()
        pages.entries[slots] = entries.to(pages.entries.dtype)


def attend(
    pages: Pages, batch: Batch, scoring: Scoring, queries_for: Callable[[Batch], Tensor]
) -> tuple[Tensor, Tensor]:
    """The outputs and each query's log-sum-exp, in float32.

    `queries_for(batch)` applies that batch's RoPE, which differs between the window and anchors.
    """
    outputs, lses, queries = [], [], queries_for(batch)
    for span, rows, _ in batch.slices():
        key_positions, visible = visible_keys(batch.bounds[rows])
        entries = pages.entries[slots := _slots(span, key_positions)].float()
        if pages.scales is not None:
            entries *= pages.scales[slots]
        group = queries.shape[1] // entries.shape[2]
        keys, values = entries.repeat_interleave(group, dim=2).unbind(1)
        scores = scores_of(queries[rows].float(), keys, scoring).masked_fill(~visible, -torch.inf)
        if scoring.sinks is not None:
            sinks = scoring.sinks.float()[None, :, None].expand(len(scores), -1, 1)
            scores = torch.cat([scores, sinks], dim=2)
        weights = scores.softmax(dim=2)[:, :, : len(keys)].masked_fill(~visible, 0)
        outputs.append(torch.einsum("qhk,khd->qhd", weights, values))
        lses.append(scores.logsumexp(dim=2))
    out, log_sum_exp = torch.cat(outputs), torch.cat(lses)
    if batch.anchors is None:
        return out, log_sum_exp
    anchor_result = attend(pages, batch.anchors, scoring._replace(sinks=None), queries_for)
    return merge(out, log_sum_exp, *anchor_result)


def visible_keys(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the keys that any row sees, and their `[rows, 1, keys]` mask."""
    keys = torch.arange(int(bounds[0, 0]), int(bounds[-1, 1]))
    return keys, (bounds[:, :1, None] <= keys) & (keys < bounds[:, 1:, None])


def scores_of(queries: Tensor, keys: Tensor, scoring: Scoring) -> Tensor:
    scores = torch.einsum("qhd,khd->qhk", queries, keys) * scoring.scale
    if scoring.softcap is None:
        return scores
    return scoring.softcap * torch.tanh(scores / scoring.softcap)


def _slots(span: Span, positions: Tensor) -> tuple[Tensor, Tensor]:
    table = torch.tensor(span.table, dtype=torch.int64)
    return table[positions // PAGE_SIZE - span.first_page], positions % PAGE_SIZE
