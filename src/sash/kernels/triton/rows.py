"""Row-wise kernels between the matrix products: norms, residual adds and activations.

Each also adds the bias of the product before it, which would otherwise take a launch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.program import Activation, Norm
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import block_width

ELEMENTS_PER_PROGRAM = 2048


class Pending(NamedTuple):
    """A product's result, whose reader is still to add the bias and then apply the norm."""

    values: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None


def norm_arguments(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return None, None, 0.0, False
    return norm.gain, norm.bias, norm.epsilon, norm.centered


def normalize(
    gpu: Gpu, x: Tensor, norm: Norm | None, dtype: torch.dtype, update: Pending | None = None
) -> Tensor:
    """After adding `update` to `x`, in place."""
    out = torch.empty_like(x, dtype=dtype)
    _run(gpu, x, update, norm, out)
    return out


def add(gpu: Gpu, x: Tensor, update: Pending) -> None:
    _run(gpu, x, update, None, None)


def activate(
    gpu: Gpu, x: Pending, activation: Activation, gated: bool, dtype: torch.dtype
) -> Tensor:
    """If `gated`, each row of `x` is the gate followed by what it multiplies."""
    count, size = len(x.values), x.values.shape[1] // (1 + gated)
    out = x.values.new_empty((count, size), dtype=dtype)
    grid = (-(-out.numel() // ELEMENTS_PER_PROGRAM),)
    shape = {"KIND": activation, "GATED": gated, "SIZE": size, "BLOCK": ELEMENTS_PER_PROGRAM}
    gpu.launch(_activate, grid, x.values, x.bias, out, count, **shape)
    return out


def _run(
    gpu: Gpu, x: Tensor, update: Pending | None, norm: Norm | None, out: Tensor | None
) -> None:
    count, size = x.shape
    width = block_width(size)
    rows = max(1, ELEMENTS_PER_PROGRAM // width)
    values, bias, update_norm = update or (None, None, None)
    gpu.launch(
        _add_and_normalize,
        (-(-count // rows),),
        *(x, count, values, bias, *norm_arguments(update_norm), out, *norm_arguments(norm)),
        SIZE=size,
        WIDTH=width,
        ROWS=rows,
        num_warps=8,
    )


@triton.jit
def normalized(
    x: tl.tensor,
    feature: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """`feature` has each column's index. Columns from `SIZE` on are padding, and hold zeros."""
    if gain is not None:
        if CENTERED:
            x = tl.where(feature < SIZE, x - (tl.sum(x, 1) / SIZE)[:, None], 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        x *= tl.load(gain + feature, feature < SIZE, other=0.0)
        if shift is not None:
            x += tl.load(shift + feature, feature < SIZE, other=0.0)
    return x


@triton.jit(do_not_specialize=["count"])
def _add_and_normalize(
    residual: tl.tensor,
    count: tl.tensor,
    update: tl.tensor,
    update_bias: tl.tensor,
    update_gain: tl.tensor,
    update_shift: tl.tensor,
    update_epsilon: tl.tensor,
    UPDATE_CENTERED: tl.constexpr,
    out: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    feature = tl.arange(0, WIDTH)[None, :]
    at, valid = row * SIZE + feature, (row < count) & (feature < SIZE)
    x = tl.load(residual + at, valid, other=0.0)
    if update is not None:
        y = tl.load(update + at, valid, other=0.0)
        if update_bias is not None:
            y += tl.load(update_bias + feature, feature < SIZE, other=0.0)
        x += normalized(
            y, feature, update_gain, update_shift, update_epsilon, UPDATE_CENTERED, SIZE
        )
        tl.store(residual + at, x, valid)
    if out is not None:
        tl.store(out + at, normalized(x, feature, gain, shift, epsilon, CENTERED, SIZE), valid)


@triton.jit(do_not_specialize=["count"])
def _activate(
    source: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = index < count.to(tl.int64) * SIZE
    origin = source + index
    if GATED:
        origin += index // SIZE * SIZE
    x = tl.load(origin, valid, other=0.0)
    other = tl.load(origin + SIZE, valid, other=0.0) if GATED else 1.0
    if bias is not None:
        x += tl.load(bias + index % SIZE)
        if GATED:
            other += tl.load(bias + SIZE + index % SIZE)
    # All but exact GELU are x * sigmoid(z).
    # For GELU's tanh form, z is 2 sqrt(2 / pi) (x + 0.044715 x^3).
    z = x
    if KIND == "gelu_tanh":
        z = 1.5957691216 * x * (1 + 0.044715 * x * x)
    elif KIND == "clamped_swiglu":
        x = tl.where(x > 7, 7.0, x)
        z, other = 1.702 * x, tl.where(other > 7, 7.0, tl.where(other < -7, -7.0, other)) + 1
    y = x * (0.5 + 0.5 * tl.erf(x * 0.7071067812)) if KIND == "gelu" else x / (1 + tl.exp(-z))
    tl.store(out + index, y * other, valid)
