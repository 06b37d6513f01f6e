"""Pages and batches as the kernels see them.

For each head, a page holds its 64 keys and then its 64 values, each as a row of features. A batch
is one row of integers for each span. Kernels count positions from the table's first page, so all
but addresses and angles fit 32 bits.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.interface import Span
from sash.kernels.tensors import upload
from sash.paging import PAGE_SIZE
from sash.window import Window

PAGE = tl.constexpr(PAGE_SIZE)
# The fields of a span's record. Its table follows them.
FIRST_ROW, COUNT, START, POSITION, TABLE = map(tl.constexpr, range(5))


class Pages(NamedTuple):
    storage: Tensor
    head_size: int

    @property
    def heads(self) -> int:
        return self.storage.shape[1]

    @property
    def padded_size(self) -> int:
        return self.storage.shape[3] // PAGE_SIZE


@dataclass(frozen=True, eq=False)
class Batch:
    records: Tensor
    longest: int  # the most rows in a span
    window: Window  # with `bounds`, only a limit on the keys that a query sees
    phase_steps: Tensor | None  # each frequency in 2^-64 turns; None without rotary positions
    bounds: Tensor | None = None  # [rows, 2] absolute positions, in place of the window
    last_position: int | None = None  # caps the RoPE position, for anchors
    anchors: "Batch | None" = None  # the same rows, over the anchor keys

    @property
    def max_keys(self) -> int:
        """An upper bound on a query's keys. It uses only shapes, so it holds for graph replays."""
        return min(self.window.size, (self.records.shape[1] - int(TABLE.value)) * PAGE_SIZE)

    def positions(self, rows: int) -> Tensor:
        first_row, count, position = (
            self.records[:, f.value] for f in (FIRST_ROW, COUNT, POSITION)
        )
        origins = (position - first_row).repeat_interleave(count, output_size=rows)
        return origins + torch.arange(rows, device=origins.device)

    @property
    def tensors(self) -> list[Tensor]:
        tensors = [self.records] if self.bounds is None else [self.records, self.bounds]
        return tensors + (self.anchors.tensors if self.anchors else [])


def make_batch(
    spans: Sequence[Span], window: Window, frequencies: Sequence[float], device: torch.device
) -> Batch:
    # Page tables are padded to a power of two, so a growing sequence seldom needs a new CUDA graph.
    width = power_of_two(max(len(span.table) for span in spans))
    records, row = array("q"), 0
    for position, length, first_page, table, _ in spans:
        records.extend((row, length, position - first_page * PAGE_SIZE, position, *table))
        records.frombytes(bytes(records.itemsize * (width - len(table))))
        row += length
    return Batch(
        upload(records, device).view(len(spans), -1),
        max(span.length for span in spans),
        window,
        _phase_steps(tuple(frequencies), device) if frequencies else None,
        anchors=_anchor_batch(spans, window, frequencies, device) if window.first else None,
    )


def _anchor_batch(
    spans: Sequence[Span], window: Window, frequencies: Sequence[float], device: torch.device
) -> Batch:
    anchor_spans = [span._replace(first_page=0, table=span.anchors) for span in spans]
    positions = (p for span in spans for p in range(span.position, span.position + span.length))
    pairs = ((0, min(window.first, window.visible(position).start)) for position in positions)
    return replace(
        make_batch(anchor_spans, Window(window.first), frequencies, device),
        bounds=upload(chain.from_iterable(pairs), device).view(-1, 2),
        last_position=window.first + window.back,
    )


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def block_width(size: int) -> int:
    """A block's sides are powers of two, and a matrix product's are at least 16."""
    return max(16, power_of_two(size))


@cache
def _phase_steps(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    """Frequencies in 64-bit fixed point. Products wrap at a full turn, so angles do not drift."""
    steps = (round(frequency / math.tau * 2**64) for frequency in frequencies)
    return torch.tensor([(step + 2**63) % 2**64 - 2**63 for step in steps], device=device)


@triton.jit
def key_offset(
    record: tl.tensor, at: tl.tensor, head: tl.tensor, page_stride: tl.tensor, PADDED: tl.constexpr
) -> tl.tensor:
    """Where a key starts in the storage. Its value is `PAGE * PADDED` further on."""
    page = tl.load(record + TABLE + at // PAGE)
    return page * page_stride + (head * 2 * PAGE + at % PAGE) * PADDED
