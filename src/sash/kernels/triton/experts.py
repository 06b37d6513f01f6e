"""A product for all experts in one launch, which needs nothing from the host.

A pair is a row and one of its experts. Sorted by expert, each expert's pairs fill whole tiles, and
a program finds its tile from where each expert's pairs end. The grid allows for the worst case.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.reference.layer import Matrix
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import power_of_two


class Groups(NamedTuple):
    order: Tensor  # the pairs, sorted by expert
    ends: Tensor  # for each expert, where its pairs end in that order

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Groups":
        by_expert, order = chosen.flatten().sort()
        numbers = torch.arange(experts, device=chosen.device)
        return cls(order, torch.searchsorted(by_expert, numbers, right=True))


def grouped_product(
    gpu: Gpu, x: Tensor, matrices: Matrix, groups: Groups, shares: Tensor | None = None
) -> Tensor:
    """For each pair, its expert's projection times its share, in float32.

    `x` has a row for each pair, or for each run of pairs that belong to one row.
    """
    (experts, outputs, inputs), pairs = matrices.weight.shape, len(groups.order)
    # In decode it is bound by reading the weights, so it takes narrow tiles to fill the GPU.
    rows, columns, depth = (16, 64, 128) if pairs <= 16 * experts else (64, 128, 64)
    if x.dtype == torch.float32:
        rows, columns, depth = min(rows, 32), 64, 32
    out = x.new_empty((pairs, outputs), dtype=torch.float32)
    gpu.launch(
        _grouped_product,
        (pairs // rows + min(experts, pairs), -(-outputs // columns)),
        *(x, matrices.weight, matrices.bias, shares, out, *groups, pairs // len(x)),
        EXPERTS=experts,
        LANES=power_of_two(experts),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["pairs_per_row"])
def _grouped_product(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    pairs_per_row: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, lane = tl.program_id(0), tl.arange(0, LANES)
    end = tl.load(ends + lane, lane < EXPERTS, other=0)
    begin = tl.load(ends + lane - 1, (lane > 0) & (lane < EXPERTS), other=0)
    tiles = (end - begin + ROWS - 1) // ROWS
    tile_ends = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    first = tl.sum(tl.where(lane == expert, begin + (tile - tile_ends + tiles) * ROWS, 0), 0)
    place, stop = first + tl.arange(0, ROWS), tl.load(ends + expert)
    pair = tl.load(order + tl.minimum(place, stop - 1))

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    weight_row = expert * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
    x_rows, weight_rows = x + pair // pairs_per_row * INPUTS, weights + weight_row * INPUTS
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x_rows[:, None] + at, at < INPUTS, other=0.0)
        right = tl.load(weight_rows[:, None] + at, at < INPUTS, other=0.0)
        acc = tl.dot(left, tl.trans(right), acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + weight_row)[None, :]
    if shares is not None:
        acc *= tl.load(shares + pair)[:, None]
    valid = (place < stop)[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out + pair[:, None] * OUTPUTS + column[None, :], acc, valid)
