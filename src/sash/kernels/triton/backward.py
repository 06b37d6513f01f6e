"""The backward pass of banded attention: one kernel for dQ, and one for dK and dV.

Each recomputes the softmax weights from the log-sum-exp. Every output has one writer, so there are
no atomics and results are deterministic. Rows are ordered as in the forward kernel. The names
follow the formulas in `csrc/ops/backward.h`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.program import Scoring
from sash.kernels.tensors import Gradients, SavedForBackward
from sash.kernels.triton.attention import LOG2_E, tanh
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import block_width
from sash.kernels.triton.tiles import Regime, Tile, choose_tile

_SIZES = ["tiles", "count", "length", "key_heads", "group"]


def attend_backward(
    gpu: Gpu, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
) -> Gradients:
    queries, keys, values, out, log_sum_exp = (x.contiguous() for x in attended)
    grad, bounds = grad.contiguous(), bounds.to(torch.int32).contiguous()
    (sequences, count, heads, size), (_, length, key_heads, _) = queries.shape, keys.shape
    regimes: tuple[Regime, Regime] = ("dq", "dkv")
    if queries.dtype == torch.float32:
        regimes = ("float32 gradients", "float32 gradients")
    query_tile, key_tile = (choose_tile(regime, size, gpu.shared_bytes) for regime in regimes)
    group = heads // key_heads
    gradients = Gradients(*map(torch.empty_like, (queries, keys, values, log_sum_exp)))

    def launch(kernel: object, tile: Tile, tiles: int, *extra: Tensor) -> None:
        gpu.launch(
            kernel,
            (sequences * key_heads * tiles,),
            *(queries, keys, values, grad, log_sum_exp, gradients.products, bounds, *extra),
            *(tiles, count, length, key_heads, group),
            scoring.scale,
            scoring.scale / scoring.softcap if scoring.softcap else None,
            (scoring.softcap or scoring.scale) * LOG2_E.value,
            SIZE=size,
            WIDTH=block_width(size),
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    launch(
        _query_gradients, query_tile, -(-count * group // query_tile.rows), out, gradients.queries
    )
    # Queries [firsts, lasts) see each key tile: from the first whose bounds end after the tile's
    # start, up to the first whose bounds begin at or after the tile's end.
    starts = torch.arange(0, length, key_tile.keys, dtype=torch.int32, device=grad.device)
    starts = starts.repeat(sequences, 1)
    firsts = torch.searchsorted(bounds[..., 1].contiguous(), starts, right=True, out_int32=True)
    lasts = torch.searchsorted(bounds[..., 0].contiguous(), starts + key_tile.keys, out_int32=True)
    launch(
        _key_gradients, key_tile, starts.shape[1], firsts, lasts, gradients.keys, gradients.values
    )
    return gradients


@triton.jit
def _softmax_backward(
    scores: tl.tensor,
    weight_grads: tl.tensor,
    visible: tl.tensor,
    log_sum_exp: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    to_tanh: tl.tensor,
    to_exponent: tl.tensor,
    PRECISE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    weight_grads = (weight_grads - delta) * scale
    if to_tanh is not None:
        scores = tanh(scores * to_tanh, PRECISE)
        weight_grads *= 1 - scores * scores
    weights = tl.where(visible, tl.exp2(scores * to_exponent - log_sum_exp * LOG2_E), 0.0)
    return weights, weights * weight_grads


@triton.jit(do_not_specialize=_SIZES)
def _query_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    grads: tl.tensor,
    log_sum_exp: tl.tensor,
    deltas: tl.tensor,
    bounds: tl.tensor,
    outs: tl.tensor,
    query_grads: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    to_tanh: tl.tensor,
    to_exponent: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    key_head, sequence = program // tiles % key_heads, (program // tiles // key_heads).to(tl.int64)
    query = program % tiles * ROWS + tl.arange(0, ROWS)
    valid = query < count * group
    query = tl.minimum(query, count * group - 1)
    row = sequence * count + query // group
    slot = (row * key_heads + key_head) * group + query % group
    feature = tl.arange(0, WIDTH)[None, :]
    at = slot[:, None] * SIZE + feature
    q = tl.load(queries + at, feature < SIZE, other=0.0)
    grad = tl.load(grads + at, feature < SIZE, other=0.0)
    out = tl.load(outs + at, feature < SIZE, other=0.0)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(deltas + slot, delta, valid)
    lse = tl.load(log_sum_exp + slot)
    low, high = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)

    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(tl.min(low, 0), tl.max(high, 0), KEYS):
        key = start + tl.arange(0, KEYS)
        key_slot = (sequence * length + tl.minimum(key, length - 1)) * key_heads + key_head
        k = tl.load(keys + key_slot[:, None] * SIZE + feature, feature < SIZE, other=0.0)
        v = tl.load(values + key_slot[:, None] * SIZE + feature, feature < SIZE, other=0.0)
        _, score_grads = _softmax_backward(
            tl.dot(q, tl.trans(k), input_precision="ieee"),
            tl.dot(grad, tl.trans(v), input_precision="ieee"),
            (key[None, :] >= low[:, None]) & (key[None, :] < high[:, None]),
            lse[:, None],
            delta[:, None],
            scale,
            to_tanh,
            to_exponent,
            q.dtype == tl.float32,
        )
        acc = tl.dot(score_grads.to(k.dtype), k, acc, input_precision="ieee")
    tl.store(query_grads + at, acc, valid[:, None] & (feature < SIZE))


@triton.jit(do_not_specialize=_SIZES)
def _key_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    grads: tl.tensor,
    log_sum_exp: tl.tensor,
    deltas: tl.tensor,
    bounds: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    to_tanh: tl.tensor,
    to_exponent: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    key_head, sequence = program // tiles % key_heads, (program // tiles // key_heads).to(tl.int64)
    key = program % tiles * KEYS + tl.arange(0, KEYS)
    feature = tl.arange(0, WIDTH)[None, :]
    key_slot = (sequence * length + tl.minimum(key, length - 1)) * key_heads + key_head
    key_at = key_slot[:, None] * SIZE + feature
    k = tl.load(keys + key_at, feature < SIZE, other=0.0)
    v = tl.load(values + key_at, feature < SIZE, other=0.0)

    tile = sequence * tiles + program % tiles
    end = tl.load(lasts + tile) * group
    key_acc, value_acc = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, WIDTH], tl.float32)
    for start in range(tl.load(firsts + tile) * group, end, ROWS):
        query = start + tl.arange(0, ROWS)
        valid = query < end
        query = tl.minimum(query, end - 1)
        row = sequence * count + query // group
        slot = (row * key_heads + key_head) * group + query % group
        q = tl.load(queries + slot[:, None] * SIZE + feature, feature < SIZE, other=0.0)
        grad = tl.load(grads + slot[:, None] * SIZE + feature, feature < SIZE, other=0.0)
        low, high = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
        weights, score_grads = _softmax_backward(
            tl.dot(k, tl.trans(q), input_precision="ieee"),
            tl.dot(v, tl.trans(grad), input_precision="ieee"),
            valid[None, :] & (key[:, None] >= low[None, :]) & (key[:, None] < high[None, :]),
            tl.load(log_sum_exp + slot)[None, :],
            tl.load(deltas + slot)[None, :],
            scale,
            to_tanh,
            to_exponent,
            q.dtype == tl.float32,
        )
        key_acc = tl.dot(score_grads.to(q.dtype), q, key_acc, input_precision="ieee")
        value_acc = tl.dot(weights.to(q.dtype), grad, value_acc, input_precision="ieee")
    stored = (key < length)[:, None] & (feature < SIZE)
    tl.store(key_grads + key_at, key_acc, stored)
    tl.store(value_grads + key_at, value_acc, stored)
