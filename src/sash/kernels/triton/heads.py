"""Normalises and rotates heads, in one launch: queries, and keys on their way into the cache."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import (
    COUNT,
    FIRST_ROW,
    PAGE,
    POSITION,
    RECORD,
    START,
    TABLE,
    Batch,
    Pages,
    block_width,
)
from sash.kernels.triton.rows import ELEMENTS_PER_PROGRAM, Pending, norm_arguments, normalized

RADIANS_PER_STEP = tl.constexpr(math.tau / 2**64)


def prepare(
    gpu: Gpu,
    pages: Pages,
    batch: Batch,
    queries: Pending | None,
    keys: Pending | None = None,
    values: Pending | None = None,
) -> Tensor:
    """Stores the keys and values, and gives the queries. Each is `[rows, heads, size]`."""
    *_, key_heads, size = pages.keys.shape
    out = pages.keys.new_empty(queries.values.shape if queries else (0, 0, size))
    heads, width = out.shape[1], block_width(size)
    rows = ELEMENTS_PER_PROGRAM // width
    for records, spans, longest in batch.parts:
        query_tiles = -(-longest * heads // rows)
        tiles = query_tiles + (-(-longest * key_heads // rows) if keys else 0)
        gpu.launch(
            _prepare_heads,
            (spans * tiles,),
            *(argument for source in (queries, keys, values) for argument in _arguments(source)),
            *(out if queries else None, *pages, *pages.keys.stride()[:3]),
            *(records, batch.tables, query_tiles, tiles, heads, key_heads),
            batch.phase_steps,
            batch.last_position,
            batch.columns,
            SIZE=size,
            WIDTH=width,
            ROWS=rows,
        )
    return out


def _arguments(source: Pending | None) -> tuple[Any, ...]:
    if source is None:
        return None, None, None, None, *norm_arguments(None)
    return source.values, *source.values.stride()[:2], source.bias, *norm_arguments(source.norm)


@triton.jit
def _load(
    starts: tl.tensor,
    head: tl.tensor,
    feature: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    x = tl.load(starts + feature, feature < SIZE, other=0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + head * SIZE + feature, feature < SIZE, other=0.0)
    return normalized(x, feature, gain, shift, epsilon, CENTERED, SIZE)


@triton.jit
def _load_rotated(
    starts: tl.tensor,
    head: tl.tensor,
    feature: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
    position: tl.tensor,
    phase_steps: tl.tensor,
) -> tl.tensor:
    x = _load(starts, head, feature, bias, gain, shift, epsilon, CENTERED, SIZE)
    if phase_steps is not None:
        # NeoX-style RoPE: feature i is paired with feature i + SIZE / 2.
        other = tl.where(feature < SIZE, (feature + SIZE // 2) % SIZE, feature)
        partner = _load(starts, head, other, bias, gain, shift, epsilon, CENTERED, SIZE)
        phase = position * tl.load(phase_steps + feature % (SIZE // 2))
        angle = phase.to(tl.float32) * RADIANS_PER_STEP
        x = x * tl.cos(angle) + tl.where(feature < SIZE // 2, -partner, partner) * tl.sin(angle)
    return x


@triton.jit(
    do_not_specialize=["query_tiles", "tiles", "query_heads", "key_heads"],
    do_not_specialize_on_alignment=["records", "tables"],
)
def _prepare_heads(
    q: tl.tensor,
    q_row_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_bias: tl.tensor,
    q_gain: tl.tensor,
    q_shift: tl.tensor,
    q_epsilon: tl.tensor,
    Q_CENTERED: tl.constexpr,
    k: tl.tensor,
    k_row_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_bias: tl.tensor,
    k_gain: tl.tensor,
    k_shift: tl.tensor,
    k_epsilon: tl.tensor,
    K_CENTERED: tl.constexpr,
    v: tl.tensor,
    v_row_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_bias: tl.tensor,
    v_gain: tl.tensor,
    v_shift: tl.tensor,
    v_epsilon: tl.tensor,
    V_CENTERED: tl.constexpr,
    out: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    page_stride: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    records: tl.tensor,
    tables: tl.tensor,
    query_tiles: tl.tensor,
    tiles: tl.tensor,
    query_heads: tl.tensor,
    key_heads: tl.tensor,
    phase_steps: tl.tensor,
    last_position: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A span's first `query_tiles` programs take its queries, and the others keys and values."""
    record, tile = records + (tl.program_id(0) // tiles) * RECORD, tl.program_id(0) % tiles
    of_queries = tile < query_tiles
    heads = tl.where(of_queries, query_heads, key_heads)
    first = tl.where(of_queries, tile, tile - query_tiles) * ROWS
    count = tl.load(record + COUNT).to(tl.int32) * heads
    if first >= count:
        return
    index, feature = first + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    valid = (index < count) & (feature < SIZE)
    index = tl.minimum(index, count - 1)
    token, head = index // heads, (index % heads).to(tl.int64)
    row, position = tl.load(record + FIRST_ROW) + token, tl.load(record + POSITION) + token
    if last_position is not None:
        position = tl.minimum(position, last_position)
    if columns is not None:
        by_column = feature % (SIZE // 2) < SIZE // 4
        position = tl.where(by_column, position % columns, position // columns)

    # fmt: off
    if q is not None:  # noqa: SIM102 (the first test is made when it compiles)
        if of_queries:
            query = _load_rotated(
                q + row * q_row_stride + head * q_head_stride, head, feature,
                q_bias, q_gain, q_shift, q_epsilon, Q_CENTERED, SIZE, position, phase_steps,
            )
            tl.store(out + (row * heads + head) * SIZE + feature, query, valid)
    if k is not None:  # noqa: SIM102
        if tile >= query_tiles:
            key = _load_rotated(
                k + row * k_row_stride + head * k_head_stride, head, feature,
                k_bias, k_gain, k_shift, k_epsilon, K_CENTERED, SIZE, position, phase_steps,
            )
            value = _load(
                v + row * v_row_stride + head * v_head_stride, head, feature,
                v_bias, v_gain, v_shift, v_epsilon, V_CENTERED, SIZE,
            )
            at = tl.load(record + START).to(tl.int32) + token
            page = tl.load(tables + tl.load(record + TABLE) + at // PAGE)
            slot = page * page_stride + at % PAGE * row_stride + head * head_stride + feature
            tl.store(cached_keys + slot, key, valid)
            tl.store(cached_values + slot, value, valid)
    # fmt: on
