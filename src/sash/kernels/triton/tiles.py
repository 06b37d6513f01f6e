"""Tile shapes for attention, by head size and window. Nothing is tuned at run time.

A tile's rows are the queries of one key head, position by position with the heads of its group
innermost, so `rows` of them span only `rows / group` positions. A narrow window takes few rows and
keys at a time, since its two masked edges are much of its work. Rows times head size is bounded by
the registers that hold the sums, and keys times stages by shared memory. Hopper's fast products
(wgmma) need 64 rows, or in the keys' gradients 64 keys.

The sweep of `benchmarks/gpu_check.py` prints a new column for the table. The large 16-bit forward
tiles up to a head size of 256 were chosen by it on an H200, and the others are estimates.
"""

from typing import Literal, NamedTuple

import torch

from sash.window import Window

Regime = Literal["decode", "narrow", "wide", "float32", "dq", "dkv", "float32 gradients"]

NARROW_WINDOW = 256
DECODE_ROWS = 16
# What a block may have on Hopper. Ampere and the consumer cards have at least 99 KB.
LARGE_SHARED_BYTES = 227 << 10


class Tile(NamedTuple):
    rows: int
    keys: int  # in the forward pass, it divides a page
    warps: int
    stages: int  # of the pipeline, were there no page table


# By regime and largest head size: the tile for small shared memory, then for large.
TILES: dict[tuple[Regime, int], tuple[Tile, Tile]] = {
    ("decode", 64): (Tile(16, 64, 4, 3), Tile(16, 64, 4, 4)),
    ("decode", 128): (Tile(16, 64, 4, 3), Tile(16, 32, 4, 3)),
    ("decode", 256): (Tile(16, 32, 4, 3), Tile(16, 32, 4, 4)),
    ("decode", 512): (Tile(16, 16, 8, 3), Tile(16, 32, 8, 3)),
    ("narrow", 64): (Tile(128, 32, 4, 3), Tile(64, 32, 4, 2)),
    ("narrow", 128): (Tile(64, 32, 4, 3), Tile(64, 32, 4, 2)),
    ("narrow", 256): (Tile(64, 16, 8, 3), Tile(64, 32, 4, 2)),
    ("narrow", 512): (Tile(32, 16, 8, 2), Tile(32, 32, 8, 3)),
    ("wide", 64): (Tile(128, 64, 4, 3), Tile(128, 64, 4, 4)),
    ("wide", 128): (Tile(128, 32, 8, 3), Tile(64, 64, 4, 3)),
    ("wide", 256): (Tile(64, 16, 8, 3), Tile(128, 64, 8, 2)),
    ("wide", 512): (Tile(32, 16, 8, 2), Tile(32, 32, 8, 3)),
    # Exact float32 does not use the tensor cores.
    ("float32", 64): (Tile(64, 32, 8, 2), Tile(64, 32, 8, 2)),
    ("float32", 128): (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
    ("float32", 256): (Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)),
    ("float32", 512): (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
    # The gradients of the queries, and those of keys and values, which take two accumulators.
    ("dq", 64): (Tile(64, 64, 4, 2), Tile(128, 64, 8, 3)),
    ("dq", 128): (Tile(64, 32, 4, 2), Tile(128, 64, 8, 3)),
    ("dq", 256): (Tile(32, 32, 8, 2), Tile(128, 32, 8, 2)),
    ("dq", 512): (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
    ("dkv", 64): (Tile(32, 64, 4, 2), Tile(64, 128, 8, 3)),
    ("dkv", 128): (Tile(32, 32, 8, 2), Tile(32, 128, 8, 3)),
    ("dkv", 256): (Tile(32, 32, 8, 2), Tile(32, 64, 8, 2)),
    ("dkv", 512): (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
    ("float32 gradients", 64): (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
    ("float32 gradients", 128): (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
    ("float32 gradients", 256): (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
    ("float32 gradients", 512): (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}


def forward_regime(dtype: torch.dtype, window: Window, rows: int) -> Regime:
    """`rows` is the most queries that one key head of one sequence has."""
    if dtype == torch.float32:
        return "float32"
    if rows <= DECODE_ROWS:
        return "decode"
    return "narrow" if window.size <= NARROW_WINDOW else "wide"


def choose_tile(regime: Regime, head_size: int, shared_bytes: int) -> Tile:
    size = min(size for _, size in TILES if size >= head_size)
    return TILES[regime, size][shared_bytes >= LARGE_SHARED_BYTES]
