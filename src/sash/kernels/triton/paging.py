"""Pages and batches as the kernels see them.

For each head, a page holds its 64 keys and then its 64 values, each as a row of features. A batch
has a record of integers for each span, which points to the span's page table. Kernels count
positions from the table's first page, so all but addresses and angles fit 32 bits.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sash.kernels.interface import Span
from sash.kernels.paging import PAGE_SIZE
from sash.kernels.torch_arrays import upload
from sash.window import Window

PAGE = tl.constexpr(PAGE_SIZE)
# The fields of a span's record, and their number. TABLE is an index into the batch's `tables`.
FIRST_ROW, COUNT, START, POSITION, TABLE, RECORD = map(tl.constexpr, range(6))


class Pages(NamedTuple):
    """Both are `[pages, 64, heads, size]`. Plain tensors, with a sequence as a page, fit too."""

    keys: Tensor
    values: Tensor

    @classmethod
    def of(cls, storage: Tensor, head_size: int) -> "Pages":
        entries = storage.unflatten(3, (PAGE_SIZE, -1))[..., :head_size]
        return cls(*entries.permute(2, 0, 3, 1, 4))


class Part(NamedTuple):
    """Spans that share a launch, and so a tile."""

    records: Tensor | None  # None for sequences of plain tensors, each with `longest` rows
    spans: int
    longest: int  # the most rows in one


@dataclass(frozen=True, eq=False)
class Batch:
    parts: Sequence[Part]
    tables: Tensor | None
    window: Window  # with `bounds`, only a limit on the keys that a query sees
    max_keys: int  # an upper bound on those, which also holds when a graph is replayed
    phase_steps: Tensor | None = None  # each frequency in 2^-64 turns; None without rotation
    bounds: Tensor | None = None  # [rows, 2] absolute positions, in place of the window
    last_position: int | None = None  # caps the RoPE position, for anchors
    anchors: "Batch | None" = None  # the same rows, over the anchor keys
    columns: int | None = None  # of a grid, by whose two axes RoPE turns

    def positions(self, rows: int) -> Tensor:
        records = torch.cat([part.records for part in self.parts if part.records is not None])
        records = records.index_select(0, records[:, FIRST_ROW.value].argsort())
        first_row, count, position = (records[:, f.value] for f in (FIRST_ROW, COUNT, POSITION))
        origins = (position - first_row).repeat_interleave(count, output_size=rows)
        return origins + torch.arange(rows, device=origins.device)

    def with_anchors(self, parts: Sequence[Part], tables: Tensor, bounds: Tensor) -> "Batch":
        first, last = self.window.first, self.window.first + self.window.back
        anchors = Batch(parts, tables, Window(first), first, self.phase_steps, bounds, last)
        return replace(self, anchors=anchors)


def make_batch(
    spans: Sequence[Span],
    window: Window,
    frequencies: Sequence[float],
    device: torch.device,
    bounds: Tensor | None = None,
    columns: int = 0,
) -> Batch:
    max_keys = min(window.size + window.ahead, PAGE_SIZE * max(len(span.table) for span in spans))
    steps = phase_steps(tuple(frequencies), device)
    batch = Batch(
        *_uploaded(spans, device), window, max_keys, steps, bounds, columns=columns or None
    )
    if not window.first:
        return batch
    anchor_spans = [span._replace(first_page=0, table=span.anchors) for span in spans]
    if bounds is None:
        positions = (p for span in spans for p in range(span.position, span.position + span.length))
        bounds = upload(chain.from_iterable(anchor_bounds(window, p) for p in positions), device)
    else:
        bounds = torch.stack([bounds[:, 0] * 0, bounds[:, 0].clamp(max=window.first)], dim=1)
    return batch.with_anchors(*_uploaded(anchor_spans, device), bounds.view(-1, 2))


def anchor_bounds(window: Window, position: int) -> tuple[int, int]:
    """The anchors that are not in the window too."""
    return 0, min(window.first, window.visible(position).start)


def _uploaded(spans: Sequence[Span], device: torch.device) -> tuple[list[Part], Tensor]:
    """Spans of one row are a part of their own, so that they keep the decode tile."""
    rows = accumulate((span.length for span in spans), initial=0)
    records, tables = {False: array("q"), True: array("q")}, array("q")
    for (position, length, first_page, table, _), row in zip(spans, rows, strict=False):
        start = position - first_page * PAGE_SIZE
        records[length > 1].extend((row, length, start, position, len(tables)))
        tables.extend(table)
    words = upload(records[False] + records[True] + tables, device)
    *halves, on_device = words.split([*map(len, records.values()), len(tables)])
    parts = [
        Part(half.view(-1, RECORD.value), len(half) // RECORD.value, longest)
        for half, longest in zip(halves, (1, max(span.length for span in spans)), strict=True)
        if len(half)
    ]
    return parts, on_device


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def block_width(size: int) -> int:
    """A block's sides are powers of two, and a matrix product's are at least 16."""
    return max(16, power_of_two(size))


@cache
def phase_steps(frequencies: tuple[float, ...], device: torch.device) -> Tensor | None:
    """Frequencies in 64-bit fixed point. Products wrap at a full turn, so angles do not drift."""
    steps = [(round(f / math.tau * 2**64) + 2**63) % 2**64 - 2**63 for f in frequencies]
    return torch.tensor(steps, device=device) if steps else None
