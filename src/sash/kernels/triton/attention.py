"""Banded attention over page tables, for prefill and decode alike.

Each program runs one query tile over the key tiles that overlap its band. When there are too few
programs to fill the GPU, the keys are split among several (split-KV, as in flash-decoding), and a
second kernel merges their results.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.interface import Scoring
from sash.kernels.merge import merge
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
    power_of_two,
)
from sash.kernels.triton.tiles import choose_tile

LOG2_E = tl.constexpr(math.log2(math.e))

_MAX_SPLITS = 64
_MIN_KEYS_PER_SPLIT = 128
_PROGRAMS_PER_SM = 2


def attend(
    gpu: Gpu,
    pages: Pages,
    batch: Batch,
    scoring: Scoring,
    queries_for: Callable[[Batch], Tensor],
    log_sum_exp: Tensor | None = None,
) -> Tensor:
    """`queries_for(batch)` applies that batch's RoPE, which differs for the anchors."""
    queries = queries_for(batch)
    if batch.anchors is None:
        return _launch(gpu, pages, batch, scoring, queries, log_sum_exp)
    lse, anchor_lse = queries.new_empty((2, *queries.shape[:2]), dtype=torch.float32)
    out = _launch(gpu, pages, batch, scoring, queries, lse)
    scoring, queries = scoring._replace(sinks=None), queries_for(batch.anchors)
    anchor_out = _launch(gpu, pages, batch.anchors, scoring, queries, anchor_lse)
    out, lse = merge(out, lse, anchor_out, anchor_lse)
    if log_sum_exp is not None:
        log_sum_exp.copy_(lse)
    return out.to(queries.dtype)


def _launch(
    gpu: Gpu,
    pages: Pages,
    batch: Batch,
    scoring: Scoring,
    queries: Tensor,
    log_sum_exp: Tensor | None = None,
) -> Tensor:
    rows, heads, size = queries.shape
    group = heads // pages.heads
    tile = choose_tile(queries.dtype, size, batch.window, batch.longest * group, gpu.shared_bytes)
    tiles = -(-batch.longest * group // tile.rows)
    programs = len(batch.records) * pages.heads * tiles
    splits = min(
        power_of_two(-(-_PROGRAMS_PER_SM * gpu.processors // programs)),
        power_of_two(-(-batch.max_keys // _MIN_KEYS_PER_SPLIT)),
        _MAX_SPLITS,
    )

    def floats(*shape: int) -> Tensor:
        return queries.new_empty((rows, heads, *shape), dtype=torch.float32)

    # `softmax` holds each row's online-softmax state: the maximum base-2 exponent, and the sum.
    out, softmax = queries.new_empty(queries.shape), None if log_sum_exp is None else floats(2)
    parts = (out, softmax) if splits == 1 else (floats(splits, size), floats(splits, 2))
    gpu.launch(
        _attend,
        (programs, splits),
        queries,
        *queries.stride()[:2],
        pages.storage,
        pages.storage.stride(0),
        batch.records,
        batch.records.stride(0),
        tiles,
        pages.heads,
        group,
        batch.max_keys - 1,
        batch.bounds,
        scoring.scale / scoring.softcap if scoring.softcap else None,
        (scoring.softcap or scoring.scale) * LOG2_E.value,
        None if scoring.sinks is None else scoring.sinks.detach().float().contiguous(),
        *parts,
        SIZE=size,
        PADDED=pages.padded_size,
        WIDTH=block_width(size),
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        block, width = _MAX_SPLITS // splits, min(64, block_width(size))
        grid = (-(-rows * heads // block), -(-size // width))
        shape = {"SIZE": size, "WIDTH": width, "ROWS": block, "SPLITS": splits}
        gpu.launch(_merge_splits, grid, *parts, out, softmax, rows * heads, **shape)
    if log_sum_exp is not None and softmax is not None:
        torch.add(softmax[..., 0] * math.log(2), softmax[..., 1].log(), out=log_sum_exp)
    return out


@triton.jit
def tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    y = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    if PRECISE:
        # The formula above cancels near 0, and a soft cap amplifies the error, so use a series.
        square = x * x
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        y = tl.where(square < 0.09, x + x * square * series, y)
    return y


@triton.jit
def _bounds_of(
    record: tl.tensor, bounds: tl.tensor, token: tl.tensor, back: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A token's visible keys `[low, high)`, relative to the page table's first page."""
    start = tl.load(record + START)
    if bounds is None:
        high = start.to(tl.int32) + token + 1
        low = tl.maximum(high - 1 - back, 0)
    else:
        pair = bounds + 2 * (tl.load(record + FIRST_ROW) + token)
        origin = tl.load(record + POSITION) - start
        low, high = (tl.load(pair) - origin).to(tl.int32), (tl.load(pair + 1) - origin).to(tl.int32)
    return low, high


@triton.jit(do_not_specialize=["record_size", "tiles", "key_heads", "group", "back"])
def _attend(
    queries: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    storage: tl.tensor,
    page_stride: tl.tensor,
    records: tl.tensor,
    record_size: tl.tensor,
    tiles: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    back: tl.tensor,
    bounds: tl.tensor,
    to_tanh: tl.tensor,
    to_exponent: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    softmax: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    # Reversed to start the slowest tiles first: in a global layer the last see the most keys.
    first = (tiles - 1 - program % tiles) * ROWS
    key_head = program // tiles % key_heads
    record = records + (program // tiles // key_heads).to(tl.int64) * record_size
    count = tl.load(record + COUNT).to(tl.int32) * group
    if first >= count:
        return

    # Rows past the last repeat it, and are not stored.
    query = first + tl.arange(0, ROWS)
    valid = query < count
    query = tl.minimum(query, count - 1)
    row = tl.load(record + FIRST_ROW) + query // group
    head = key_head * group + query % group
    feature = tl.arange(0, WIDTH)[None, :]
    offset = row * row_stride + head.to(tl.int64) * head_stride
    q = tl.load(queries + offset[:, None] + feature, feature < SIZE, other=0.0)

    # Each row sees keys `low` to `high`. Bounds never decrease, so the first and last rows tell
    # which keys some row sees, and which all do.
    last = (tl.minimum(first + ROWS, count) - 1) // group
    low, high = _bounds_of(record, bounds, query // group, back)
    first_low, first_high = _bounds_of(record, bounds, first // group, back)
    last_low, last_high = _bounds_of(record, bounds, last, back)
    begin = first_low // KEYS
    end = tl.where(last_high > first_low, (last_high + KEYS - 1) // KEYS, begin)
    share = (end - begin + splits - 1) // splits
    begin += split * share
    end = tl.minimum(end, begin + share)

    row_max = tl.full([ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        # A sink is a key with a logit and no value. It counts in the first split alone.
        row_max = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, row_max)
        row_sum += (split == 0).to(tl.float32)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    within = tl.arange(0, KEYS)[:, None] * PADDED + feature
    for tile in range(begin, end):
        at = tile * KEYS
        keys = storage + key_offset(record, at, key_head, page_stride, PADDED) + within
        k = tl.load(keys, feature < SIZE, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if to_tanh is not None:
            scores = tanh(scores * to_tanh, q.dtype == tl.float32)
        if (at < last_low) | (at + KEYS > first_high):
            key = (at + tl.arange(0, KEYS))[None, :]
            scores = tl.where((key >= low[:, None]) & (key < high[:, None]), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * to_exponent)
        base = tl.where(new_max == float("-inf"), 0.0, new_max)  # a row may have seen no key yet
        weights = tl.exp2(scores * to_exponent - base[:, None])
        rescale = tl.exp2(row_max - base)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        v = tl.load(keys + PAGE * PADDED, feature < SIZE, other=0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    slot = (row * (key_heads * group) + head) * splits + split
    result = acc * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    tl.store(out + slot[:, None] * SIZE + feature, result, valid[:, None] & (feature < SIZE))
    if softmax is not None:
        tl.store(softmax + 2 * slot, row_max, valid)
        tl.store(softmax + 2 * slot + 1, row_sum, valid)


@triton.jit(do_not_specialize=["count"])
def _merge_splits(
    parts: tl.tensor,
    part_softmax: tl.tensor,
    out: tl.tensor,
    softmax: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid = query < count
    slot = tl.minimum(query, count - 1)[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    exponents = tl.load(part_softmax + 2 * slot)
    row_max = tl.max(exponents, 1)
    base = tl.where(row_max == float("-inf"), 0.0, row_max)  # a row may see no key
    weights = tl.load(part_softmax + 2 * slot + 1) * tl.exp2(exponents - base[:, None])
    row_sum = tl.sum(weights, 1)

    feature = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    feature_3d = feature[None, None, :]
    values = tl.load(parts + slot[:, :, None] * SIZE + feature_3d, feature_3d < SIZE, other=0.0)
    result = tl.sum(
        values * (weights / tl.where(row_sum == 0, 1.0, row_sum)[:, None])[:, :, None], 1
    )
    stored = valid[:, None] & (feature < SIZE)[None, :]
    tl.store(out + query[:, None] * SIZE + feature[None, :], result, stored)
    if softmax is not None:
        valid &= tl.program_id(1) == 0
        tl.store(softmax + 2 * query, row_max, valid)
        tl.store(softmax + 2 * query + 1, row_sum, valid)
