"""Row-wise kernels between the matrix products: norms, residual adds and activations."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sash.kernels.interface import Activation, Norm
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import block_width

ELEMENTS_PER_PROGRAM = 2048


def norm_arguments(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return None, None, 0.0, False
    return norm.gain, norm.bias, norm.epsilon, norm.centered


def normalize(gpu: Gpu, x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    _run_norm(gpu, x, norm, out, add=False)
    return out


def add_normalized(gpu: Gpu, x: Tensor, norm: Norm | None, total: Tensor) -> None:
    _run_norm(gpu, x, norm, total, add=True)


def activate(
    gpu: Gpu, x: Tensor, activation: Activation, gated: bool, dtype: torch.dtype
) -> Tensor:
    """If `gated`, each row of `x` is the gate followed by what it multiplies."""
    size = x.shape[1] // (1 + gated)
    out = x.new_empty((len(x), size), dtype=dtype)
    grid = (-(-out.numel() // ELEMENTS_PER_PROGRAM),)
    shape = {"SIZE": size, "BLOCK": ELEMENTS_PER_PROGRAM}
    gpu.launch(_activate, grid, x, out, len(x), KIND=activation, GATED=gated, **shape)
    return out


def _run_norm(gpu: Gpu, x: Tensor, norm: Norm | None, out: Tensor, add: bool) -> None:
    count, size = x.shape
    width = block_width(size)
    rows = max(1, ELEMENTS_PER_PROGRAM // width)
    shape = {"SIZE": size, "WIDTH": width, "ROWS": rows, "num_warps": 8}
    arguments = (x, out, count, *norm_arguments(norm))
    gpu.launch(_normalize, (-(-count // rows),), *arguments, ADD=add, **shape)


@triton.jit
def load_normalized(
    starts: tl.tensor,
    feature_order: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Loads normalised float32 rows in `feature_order`, where indices >= `SIZE` are padding."""
    inside = feature_order < SIZE
    x = tl.load(starts[:, None] + feature_order, inside, other=0.0).to(tl.float32)
    if gain is not None:
        if CENTERED:
            x = tl.where(inside, x - (tl.sum(x, 1) / SIZE)[:, None], 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        x *= tl.load(gain + feature_order, inside, other=0.0)
        if bias is not None:
            x += tl.load(bias + feature_order, inside, other=0.0)
    return x


@triton.jit(do_not_specialize=["count"])
def _normalize(
    source: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    ADD: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    feature = tl.arange(0, WIDTH)[None, :]
    starts = source + tl.minimum(row, count - 1) * SIZE
    x = load_normalized(starts, feature, gain, bias, epsilon, CENTERED, SIZE)
    target, valid = out + row[:, None] * SIZE + feature, (row < count)[:, None] & (feature < SIZE)
    if ADD:
        x += tl.load(target, valid, other=0.0)
    tl.store(target, x, valid)


@triton.jit(do_not_specialize=["count"])
def _activate(
    source: tl.tensor,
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
    # All are x * sigmoid(z); for GELU z is 2 sqrt(2 / pi) (x + 0.044715 x^3).
    z = x
    if KIND == "gelu_tanh":
        z = 1.5957691216 * x * (1 + 0.044715 * x * x)
    elif KIND == "clamped_swiglu":
        x = tl.where(x > 7, 7.0, x)
        z, other = 1.702 * x, tl.where(other > 7, 7.0, tl.where(other < -7, -7.0, other)) + 1
    tl.store(out + index, x / (1 + tl.exp(-z)) * other, valid)
