"""Paged attention in plain PyTorch: gather the keys, mask, softmax."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sash.kernels.interface import PAGE_SIZE, Scoring, Span
from sash.window import Window

# Queries go a slice at a time, which keeps memory linear in the length.
_SLICE = 256


@dataclass(frozen=True)
class Batch:
    spans: Sequence[Span]
    window: Window
    frequencies: Sequence[float]

    def slices(self) -> Iterator[tuple[Span, slice, Tensor]]:
        """Each slice's span, its rows in the batch and its positions."""
        row = 0
        for span in self.spans:
            for positions in torch.arange(span.position, span.position + span.length).split(_SLICE):
                yield span, slice(row, row + len(positions)), positions
                row += len(positions)


def view_pages(storage: Tensor, head_size: int) -> Tensor:
    """As `[pages, slots, keys or values, heads, head size]`."""
    return torch.unflatten(storage, 3, (PAGE_SIZE, -1))[..., :head_size].permute(0, 3, 2, 1, 4)


def write(pages: Tensor, batch: Batch, keys: Tensor, values: Tensor) -> None:
    entries = torch.stack([keys, values], dim=1).to(pages.dtype)
    for span, rows, positions in batch.slices():
        pages[_slots(span, positions)] = entries[rows]


def attend(pages: Tensor, batch: Batch, scoring: Scoring, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and each query's log-sum-exp, in float32."""
    outputs, sums = [], []
    for span, rows, positions in batch.slices():
        oldest = batch.window.visible(int(positions[0])).start
        key_positions = torch.arange(oldest, int(positions[-1]) + 1)
        entries = pages[_slots(span, key_positions)].float()
        group = queries.shape[1] // entries.shape[2]
        keys, values = entries.repeat_interleave(group, dim=2).unbind(1)

        scores = torch.einsum("qhd,khd->qhk", queries[rows].float(), keys) * scoring.scale
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        visible = batch.window.sees(positions[:, None, None], key_positions)
        scores = scores.masked_fill(~visible, -torch.inf)
        if scoring.sinks is not None:
            sinks = scoring.sinks.float()[None, :, None].expand(len(positions), -1, 1)
            scores = torch.cat([scores, sinks], dim=2)
        weights = scores.softmax(dim=2)[:, :, : len(key_positions)]
        outputs.append(torch.einsum("qhk,khd->qhd", weights, values))
        sums.append(scores.logsumexp(dim=2))
    return torch.cat(outputs), torch.cat(sums)


def _slots(span: Span, positions: Tensor) -> tuple[Tensor, Tensor]:
    table = torch.tensor(span.table)
    return table[positions // PAGE_SIZE - span.first_page], positions % PAGE_SIZE
