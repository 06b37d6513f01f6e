"""Banded attention over page tables or plain tensors, for prefill and decode alike.

Each program runs one query tile over the key tiles that overlap its band: first those that all its
rows see whole, and then, with a mask, those at the two edges. When there are too few programs to
fill the GPU, the keys are split among several (split-KV, as in flash-decoding), and a second kernel
merges their results.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.merge import merge
from sash.kernels.program import Scoring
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
    Part,
    block_width,
    power_of_two,
)
from sash.kernels.triton.tiles import choose_tile, forward_regime

LOG2_E = tl.constexpr(math.log2(math.e))

_MAX_SPLITS = 64
_MIN_KEYS_PER_SPLIT = 128
_PROGRAMS_PER_SM = 2


def attend(
    gpu: Gpu,
    pages: Pages,
    batch: Batch,
    scoring: Scoring,
    queries: Tensor,
    anchor_queries: Callable[[Batch], Tensor],
    log_sum_exp: Tensor | None = None,
) -> Tensor:
    """Queries are `[rows, heads, size]`. `anchor_queries` gives them with the anchors' rotation."""
    if batch.anchors is None:
        return attend_band(gpu, pages, batch, scoring, queries[None], log_sum_exp)[0]
    lse, anchor_lse = (queries.new_empty(queries.shape[:2], dtype=torch.float32) for _ in range(2))
    out = attend_band(gpu, pages, batch, scoring, queries[None], lse)
    scoring, queries = scoring._replace(sinks=None), anchor_queries(batch.anchors)
    anchor_out = attend_band(gpu, pages, batch.anchors, scoring, queries[None], anchor_lse)
    out, lse = merge(out[0], lse, anchor_out[0], anchor_lse)
    if log_sum_exp is not None:
        log_sum_exp.copy_(lse)
    return out.to(queries.dtype)


def attend_band(
    gpu: Gpu,
    pages: Pages,
    batch: Batch,
    scoring: Scoring,
    queries: Tensor,
    log_sum_exp: Tensor | None,
) -> Tensor:
    """Queries are `[sequences, rows, heads, size]`. A paged batch counts as one sequence."""
    out = queries.new_empty(queries.shape)
    for part in batch.parts:
        _launch(gpu, pages, batch, part, scoring, queries, out, log_sum_exp)
    return out


def _launch(
    gpu: Gpu,
    pages: Pages,
    batch: Batch,
    part: Part,
    scoring: Scoring,
    queries: Tensor,
    out: Tensor,
    log_sum_exp: Tensor | None,
) -> None:
    (*_, heads, size), (_, length, key_heads, _) = queries.shape, pages.keys.shape
    group, paged = heads // key_heads, part.records is not None
    regime = forward_regime(queries.dtype, batch.window, part.longest * group)
    tile = choose_tile(regime, size, gpu.shared_bytes)
    tiles = -(-part.longest * group // tile.rows)
    programs, count = part.spans * key_heads * tiles, part.spans * part.longest * heads
    splits = min(
        power_of_two(-(-_PROGRAMS_PER_SM * gpu.processors // programs)),
        power_of_two(-(-batch.max_keys // _MIN_KEYS_PER_SPLIT)),
        _MAX_SPLITS,
    )
    # `softmax` holds each row's online-softmax state: the maximum base-2 exponent, and the sum.
    partials, softmax = (
        queries.new_empty((count, splits, n), dtype=torch.float32) if splits > 1 else None
        for n in (size, 2)
    )
    gpu.launch(
        _attend,
        (programs, splits),
        *(argument for x in (queries, *pages) for argument in (x, *x.stride()[:3])),
        part.records,
        batch.tables,
        batch.bounds,
        0 if paged or batch.bounds is None else batch.bounds.stride(0),
        *(part.longest, length, tiles, key_heads, group, batch.max_keys - 1),
        scoring.scale / scoring.softcap if scoring.softcap else None,
        (scoring.softcap or scoring.scale) * LOG2_E.value,
        None if scoring.sinks is None else scoring.sinks.detach().float().contiguous(),
        *((out, log_sum_exp, None) if splits == 1 else (partials, None, softmax)),
        SIZE=size,
        WIDTH=block_width(size),
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.warps,
        # Triton divides the stages between the load of a page's number and that of its keys.
        num_stages=2 * tile.stages - 1 if paged else tile.stages,
    )
    if splits > 1:
        block, width = _MAX_SPLITS // splits, min(64, block_width(size))
        gpu.launch(
            _merge_splits,
            (-(-count // block), -(-size // width)),
            *(partials, softmax, out, log_sum_exp, part.records, count, part.longest, heads),
            SIZE=size,
            WIDTH=width,
            ROWS=block,
            SPLITS=splits,
        )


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
    bounds: tl.tensor, token: tl.tensor, start: tl.tensor, origin: tl.tensor, back: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A token's visible keys `[low, high)`, relative to `origin`, where its keys start."""
    if bounds is None:
        high = start + token + 1
        low = tl.maximum(high - 1 - back, 0)
    else:
        low = (tl.load(bounds + 2 * token) - origin).to(tl.int32)
        high = (tl.load(bounds + 2 * token + 1) - origin).to(tl.int32)
    return low, high


@triton.jit
def _store_log_sum_exp(
    target: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, valid: tl.tensor
) -> None:
    tl.store(target, row_max / LOG2_E + tl.log(row_sum), valid)


@triton.jit(
    do_not_specialize=["bounds_stride", "longest", "length", "tiles", "key_heads", "group", "back"],
    do_not_specialize_on_alignment=["records", "tables", "bounds"],
)
def _attend(
    queries: tl.tensor,
    query_span_stride: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    keys: tl.tensor,
    key_page_stride: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    values: tl.tensor,
    value_page_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    records: tl.tensor,
    tables: tl.tensor,
    bounds: tl.tensor,
    bounds_stride: tl.tensor,
    longest: tl.tensor,
    length: tl.tensor,
    tiles: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    back: tl.tensor,
    to_tanh: tl.tensor,
    to_exponent: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_sum_exp: tl.tensor,
    softmax: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With `softmax`, the keys are split, and `out` takes each split's result."""
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    # Reversed to start the slowest tiles first: in a global layer the last see the most keys.
    first = (tiles - 1 - program % tiles) * ROWS
    key_head = (program // tiles % key_heads).to(tl.int64)
    span = (program // tiles // key_heads).to(tl.int64)
    if records is None:
        first_row, count, start, origin = span * longest, longest * group, length - longest, 0
        queries += span * query_span_stride
        if bounds is not None:
            bounds += span * bounds_stride
    else:
        record = records + span * RECORD
        first_row, count = tl.load(record + FIRST_ROW), tl.load(record + COUNT).to(tl.int32) * group
        start = tl.load(record + START).to(tl.int32)
        origin = tl.load(record + POSITION) - start
        queries += first_row * query_row_stride
        tables += tl.load(record + TABLE)
        if bounds is not None:
            bounds += 2 * first_row
    if first >= count:
        return

    # Rows past the last repeat it, and are not stored.
    query = first + tl.arange(0, ROWS)
    valid = query < count
    query = tl.minimum(query, count - 1)
    token, head = query // group, key_head * group + query % group
    feature = tl.arange(0, WIDTH)[None, :]
    offset = token.to(tl.int64) * query_row_stride + head * query_head_stride
    q = tl.load(queries + offset[:, None] + feature, feature < SIZE, other=0.0)

    # Each row sees keys `low` to `high`. Bounds never decrease, so the first and last rows tell
    # which keys some row sees, and which all do.
    last = (tl.minimum(first + ROWS, count) - 1) // group
    low, high = _bounds_of(bounds, token, start, origin, back)
    first_low, first_high = _bounds_of(bounds, first // group, start, origin, back)
    last_low, last_high = _bounds_of(bounds, last, start, origin, back)
    begin = first_low // KEYS
    end = tl.where(last_high > first_low, (last_high + KEYS - 1) // KEYS, begin)
    share = (end - begin + splits - 1) // splits
    begin = tl.minimum(end, begin + split * share)
    end = tl.minimum(end, begin + share)
    inner_begin = tl.minimum(tl.maximum((last_low + KEYS - 1) // KEYS, begin), end)
    inner = tl.minimum(tl.maximum(first_high // KEYS, inner_begin), end) - inner_begin

    row_max = tl.full([ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        # A sink is a key with a logit and no value. It counts in the first split alone.
        row_max = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, row_max)
        row_sum += (split == 0).to(tl.float32)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    within = tl.arange(0, KEYS)
    keys += key_head * key_head_stride
    values += key_head * value_head_stride
    for edges in tl.static_range(2):
        for index in range(end - begin - inner if edges else inner):
            if edges:
                at = (begin + index + tl.where(begin + index < inner_begin, 0, inner)) * KEYS
            else:
                at = (inner_begin + index) * KEYS
            readable = feature < SIZE
            if records is None:
                page, row = span, (at + within)[:, None].to(tl.int64)
                if edges:
                    readable &= row < length
            else:
                page, row = tl.load(tables + at // PAGE), (at % PAGE + within)[:, None]
            k_start = keys + page * key_page_stride
            k = tl.load(k_start + (row * key_row_stride + feature), readable, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if to_tanh is not None:
                scores = tanh(scores * to_tanh, q.dtype == tl.float32)
            if edges:
                key = (at + within)[None, :]
                visible = (key >= low[:, None]) & (key < high[:, None])
                scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * to_exponent)
            base = tl.where(new_max == float("-inf"), 0.0, new_max)  # it may have seen no key yet
            weights = tl.exp2(scores * to_exponent - base[:, None])
            rescale = tl.exp2(row_max - base)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
            v_start = values + page * value_page_stride
            v = tl.load(v_start + (row * value_row_stride + feature), readable, other=0.0)
            acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    if softmax is None:
        slot = (first_row + token) * (key_heads * group) + head
    else:
        slot = ((span * longest + token) * (key_heads * group) + head) * splits + split
        tl.store(softmax + 2 * slot, row_max, valid)
        tl.store(softmax + 2 * slot + 1, row_sum, valid)
    result = acc * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    tl.store(out + slot[:, None] * SIZE + feature, result, valid[:, None] & (feature < SIZE))
    if log_sum_exp is not None:
        _store_log_sum_exp(log_sum_exp + slot, row_max, row_sum, valid)


@triton.jit(
    do_not_specialize=["count", "longest", "heads"], do_not_specialize_on_alignment=["records"]
)
def _merge_splits(
    partials: tl.tensor,
    softmax: tl.tensor,
    out: tl.tensor,
    log_sum_exp: tl.tensor,
    records: tl.tensor,
    count: tl.tensor,
    longest: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid = query < count
    query = tl.minimum(query, count - 1)
    target = query
    if records is not None:  # a span may be shorter than the room that it has in `partials`
        record, within = records + query // (longest * heads) * RECORD, query % (longest * heads)
        valid &= within < tl.load(record + COUNT) * heads
        target = tl.load(record + FIRST_ROW) * heads + within
    slot = query[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    exponents = tl.load(softmax + 2 * slot)
    row_max = tl.max(exponents, 1)
    base = tl.where(row_max == float("-inf"), 0.0, row_max)  # a row may see no key
    weights = tl.load(softmax + 2 * slot + 1) * tl.exp2(exponents - base[:, None])
    row_sum = tl.sum(weights, 1)

    feature = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    feature_3d = feature[None, None, :]
    values = tl.load(partials + slot[:, :, None] * SIZE + feature_3d, feature_3d < SIZE, other=0.0)
    result = tl.sum(
        values * (weights / tl.where(row_sum == 0, 1.0, row_sum)[:, None])[:, :, None], 1
    )
    stored = valid[:, None] & (feature < SIZE)[None, :]
    tl.store(out + target[:, None] * SIZE + feature[None, :], result, stored)
    if log_sum_exp is not None:  # each of a row's programs stores the same
        _store_log_sum_exp(log_sum_exp + target, row_max, row_sum, valid)
