"""Normalises and rotates heads: keys on their way into the cache, and queries."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.interface import Norm
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import (
    COUNT,
    FIRST_ROW,
    PAGE,
    POSITION,
    START,
    Batch,
    Pages,
    block_width,
    key_offset,
)
from sash.kernels.triton.rows import ELEMENTS_PER_PROGRAM, load_normalized, norm_arguments

RADIANS_PER_STEP = tl.constexpr(math.tau / 2**64)


def write(
    gpu: Gpu, pages: Pages, batch: Batch, keys: Tensor, norm: Norm | None, values: Tensor
) -> None:
    storage = pages.storage
    paging = (values, *values.stride()[:2], storage.stride(0), pages.padded_size)
    _run(gpu, batch, keys, norm, storage, paging)


def prepare_queries(
    gpu: Gpu, batch: Batch, queries: Tensor, norm: Norm | None, dtype: torch.dtype
) -> Tensor:
    out = queries.new_empty(queries.shape, dtype=dtype)
    _run(gpu, batch, queries, norm, out, (None,) * 5)
    return out


def _run(
    gpu: Gpu, batch: Batch, x: Tensor, norm: Norm | None, out: Tensor, paging: tuple[object, ...]
) -> None:
    _, heads, size = x.shape
    width = block_width(size)
    rows = ELEMENTS_PER_PROGRAM // width
    tiles = -(-batch.longest * heads // rows)
    gpu.launch(
        _norm_rope_store,
        (len(batch.records) * tiles,),
        x,
        *x.stride()[:2],
        out,
        batch.records,
        batch.records.stride(0),
        tiles,
        heads,
        batch.phase_steps,
        batch.last_position,
        *norm_arguments(norm),
        *paging,
        SIZE=size,
        WIDTH=width,
        ROWS=rows,
    )


@triton.jit(do_not_specialize=["record_size", "tiles", "heads"])
def _norm_rope_store(
    source: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    record_size: tl.tensor,
    tiles: tl.tensor,
    heads: tl.tensor,
    phase_steps: tl.tensor,
    last_position: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    values: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    page_stride: tl.tensor,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `values`, writes keys and values to the pages in `out`; without, `out` is dense."""
    record = records + (tl.program_id(0) // tiles).to(tl.int64) * record_size
    count = tl.load(record + COUNT).to(tl.int32) * heads
    index = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    feature = tl.arange(0, WIDTH)[None, :]
    valid = (index < count)[:, None] & (feature < SIZE)
    index = tl.minimum(index, count - 1)
    token, head = index // heads, (index % heads).to(tl.int64)
    row = tl.load(record + FIRST_ROW) + token

    starts = source + row * row_stride + head * head_stride
    x = load_normalized(starts, feature, gain, bias, epsilon, CENTERED, SIZE)
    if phase_steps is not None:
        # NeoX-style RoPE: feature i is paired with feature i + SIZE / 2.
        other = tl.where(feature < SIZE, (feature + SIZE // 2) % SIZE, feature)
        partner = load_normalized(starts, other, gain, bias, epsilon, CENTERED, SIZE)
        position = tl.load(record + POSITION) + token
        if last_position is not None:
            position = tl.minimum(position, last_position)
        phase = position[:, None] * tl.load(phase_steps + feature % (SIZE // 2))
        angle = phase.to(tl.float32) * RADIANS_PER_STEP
        x = x * tl.cos(angle) + tl.where(feature < SIZE // 2, -partner, partner) * tl.sin(angle)

    if values is None:
        tl.store(out + (row * heads + head)[:, None] * SIZE + feature, x, valid)
    else:
        at = tl.load(record + START).to(tl.int32) + token
        keys = out + key_offset(record, at, head, page_stride, PADDED)[:, None] + feature
        tl.store(keys, x, valid)
        value = values + (row * value_row_stride + head * value_head_stride)[:, None] + feature
        tl.store(keys + PAGE * PADDED, tl.load(value, valid), valid)
