"""Tile shapes for attention, by head size and window. Nothing is tuned at run time.

A tile's rows are the queries of one key head, position by position with the heads of its group
innermost, so `rows` of them span only `rows / group` positions. A narrow window takes few rows and
keys at a time, since its two masked edges are much of its work. Rows times head size is bounded by
the registers that hold the sums, and keys times stages by shared memory.
"""

from typing import Literal, NamedTuple

import torch

from sash.window import Window

Regime = Literal["decode", "narrow", "wide", "float32"]

NARROW_WINDOW = 256
DECODE_ROWS = 16
# What a block may have on Hopper. Ampere and the consumer cards have at least 99 KB.
LARGE_SHARED_BYTES = 227 << 10


class Tile(NamedTuple):
    rows: int
    keys: int  # divides a page
    warps: int
    stages: int


# By regime and largest head size: the tile for small shared memory, then for large.
TILES: dict[tuple[Regime, int], tuple[Tile, Tile]] = {
    ("decode", 64): (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3)),
    ("decode", 128): (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3)),
    ("decode", 256): (Tile(16, 32, 4, 3), Tile(16, 64, 4, 3)),
    ("decode", 512): (Tile(16, 16, 8, 3), Tile(16, 32, 8, 3)),
    ("narrow", 64): (Tile(128, 32, 4, 3), Tile(128, 32, 4, 3)),
    ("narrow", 128): (Tile(64, 32, 4, 3), Tile(64, 32, 4, 3)),
    ("narrow", 256): (Tile(64, 32, 8, 2), Tile(64, 32, 4, 3)),
    ("narrow", 512): (Tile(32, 16, 8, 2), Tile(32, 32, 8, 3)),
    ("wide", 64): (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3)),
    ("wide", 128): (Tile(128, 64, 8, 2), Tile(128, 64, 8, 3)),
    ("wide", 256): (Tile(64, 32, 8, 2), Tile(128, 64, 8, 3)),
    ("wide", 512): (Tile(32, 16, 8, 2), Tile(32, 32, 8, 3)),
    # Exact float32 does not use the tensor cores.
    ("float32", 64): (Tile(64, 32, 8, 2), Tile(64, 32, 8, 2)),
    ("float32", 128): (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
    ("float32", 256): (Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)),
    ("float32", 512): (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}


def choose_tile(
    dtype: torch.dtype, head_size: int, window: Window, rows: int, shared_bytes: int
) -> Tile:
    """`rows` is the most queries that one key head of one sequence has."""
    regime: Regime
    if dtype == torch.float32:
        regime = "float32"
    elif rows <= DECODE_ROWS:
        regime = "decode"
    else:
        regime = "narrow" if window.size <= NARROW_WINDOW else "wide"
    size = min(size for _, size in TILES if size >= head_size)
    return TILES[regime, size][shared_bytes >= LARGE_SHARED_BYTES]


def backward_tile(dtype: torch.dtype, head_size: int) -> Tile:
    """Small tiles, because the dK/dV kernel holds two accumulators and four operands."""
    width = max(64, head_size) * dtype.itemsize // 2
    side = 64 if width <= 64 else 32 if width <= 256 else 16
    return Tile(side, side, 8, 2 if width <= 256 else 1)
