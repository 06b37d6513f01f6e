"""Samples for a whole batch in one launch, with no sort and no word from the host.

Both top-k and top-p keep the tokens within some gap of the largest logit. A gap is never negative,
so its bits order as an integer does, and a search that tries eight gaps a pass finds it exactly.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from sash.kernels.interface import Draw
from sash.kernels.reference.sampling import MIN_TEMPERATURE
from sash.kernels.torch_arrays import upload, upload_array
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.paging import block_width

_FILTERS = itemgetter("temperature", "top_k", "top_p", "min_p")
SETTINGS = tl.constexpr(5)  # float64s for each row: those, and the seed
_WAYS = tl.constexpr(8)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_LEAST_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)


def settings_of(draws: Sequence[Draw]) -> NDArray[np.float64]:
    return np.array([(*_FILTERS(draw.settings), draw.seed) for draw in draws], np.float64)


def is_plain(draw: Draw) -> bool:
    """Whether it takes the logits as they are."""
    return not (draw.seen or draw.repeated or draw.biased or draw.suppressed or draw.allowed)


def sample(gpu: Gpu, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    settings = upload_array(settings_of(draws), logits.device)
    return choose(gpu, _adjusted(logits, draws), settings)


def choose(gpu: Gpu, logits: Tensor, settings: Tensor) -> Tensor:
    """A token for each row."""
    rows, size = logits.shape
    tokens, block = logits.new_empty(rows, dtype=torch.int64), min(2048, block_width(size))
    gpu.launch(_choose, (rows,), logits, settings, tokens, SIZE=size, BLOCK=block, num_warps=16)
    return tokens


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The draws' rows after the penalties, then the biases, then the masks. Each of those takes a
    few launches for the whole batch."""
    device, size = logits.device, logits.shape[1]
    rows = logits.index_select(0, upload((draw.row for draw in draws), device))
    flat = rows.view(-1)

    def places(lists: Iterable[Sequence[int]]) -> Tensor:
        parts = [np.asarray(tokens, np.int64) + row * size for row, tokens in enumerate(lists)]
        return upload_array(np.concatenate(parts), device)

    def floats(parts: Iterable[object]) -> Tensor:
        return upload_array(
            np.concatenate([np.asarray(part, np.float32) for part in parts]), device
        )

    if any(draw.seen for draw in draws):
        seen = places(draw.seen for draw in draws)
        penalties = floats([draw.settings["repetition_penalty"]] for draw in draws)
        values, penalty = flat[seen], penalties[seen // size]
        flat[seen] = torch.where(values > 0, values / penalty, values * penalty).nan_to_num()
    if any(draw.repeated for draw in draws):
        penalties = floats(
            d.settings["presence_penalty"] + d.settings["frequency_penalty"] * np.asarray(d.repeats)
            for d in draws
        )
        flat.index_add_(0, places(draw.repeated for draw in draws), -penalties)
    if any(draw.biased for draw in draws):
        flat.index_add_(0, places(d.biased for d in draws), floats(d.biases for d in draws))
    if any(draw.suppressed for draw in draws):
        flat.index_fill_(0, places(draw.suppressed for draw in draws), -torch.inf)
    if any(draw.allowed for draw in draws):
        width = -(-size // 8)
        masks = bytearray().join(draw.allowed[:width] or b"\xff" * width for draw in draws)
        packed = upload_array(np.frombuffer(masks, np.uint8), device).view(len(draws), width, 1)
        bits = packed >> torch.arange(8, dtype=torch.uint8, device=device) & 1
        rows.masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)
    return rows


@triton.jit
def _weights(
    row: tl.tensor, token: tl.tensor, largest: tl.tensor, coldness: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bits of the tokens' gaps, and their weights. The likeliest token has the weight 1."""
    gap = tl.abs(largest - tl.load(row + token, token < SIZE, other=float("-inf")))
    return gap.to(tl.int32, bitcast=True), tl.exp(-gap * coldness)


@triton.jit
def _within(
    row: tl.tensor,
    largest: tl.tensor,
    coldness: tl.tensor,
    gaps: tl.tensor,
    BY_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """For each of the gaps, the number of the tokens within it, or their mass."""
    sums = tl.zeros([_WAYS, BLOCK], tl.float32)
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        gap, weight = _weights(row, start + tl.arange(0, BLOCK), largest, coldness, SIZE)
        sums += tl.where(gap[None, :] <= gaps[:, None], weight[None, :] if BY_MASS else 1.0, 0.0)
    return tl.sum(sums, 1)


@triton.jit
def _least_gap(
    row: tl.tensor,
    largest: tl.tensor,
    coldness: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Up to `high`, a gap that keeps the fewest tokens whose number or mass reaches `target`."""
    low = tl.full([], -1, tl.int32)
    while high - low > 1:
        step = (high - low - 1) // _WAYS + 1
        gaps = tl.minimum(low + step * (1 + tl.arange(0, _WAYS)), high)
        sums = _within(row, largest, coldness, gaps, BY_MASS, SIZE, BLOCK)
        high = tl.min(tl.where(sums >= target, gaps, high), 0)
        low = tl.max(tl.where(sums == target, high - 1, tl.where(gaps < high, gaps, low)), 0)
    return high


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _waits(token: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """As in the reference. The short waits decide, and a series keeps their precision."""
    x = (_mixed(_mixed(token.to(tl.uint32) + seed) ^ seed).to(tl.float32) + 0.5) / 2**32
    return tl.where(x < 0.01, x * (1 + x * (0.5 + x / 3)), -tl.log(tl.maximum(1 - x, 1e-10)))


@triton.jit(do_not_specialize_on_alignment=["settings"])
def _choose(
    logits: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, lane = logits + tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, BLOCK)
    settings += tl.program_id(0) * SETTINGS
    best, best_token = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        x = tl.load(row + start + lane, start + lane < SIZE, other=float("-inf"))
        best, best_token = tl.where(x > best, x, best), tl.where(x > best, start + lane, best_token)
    largest = tl.max(best, 0)
    token = tl.min(tl.where(best == largest, best_token, SIZE - 1), 0)

    if tl.load(settings) > 0:
        coldness = 1 / tl.maximum(tl.load(settings).to(tl.float32), _LEAST_TEMPERATURE)
        top_k, top_p = tl.load(settings + 1).to(tl.float32), tl.load(settings + 2).to(tl.float32)
        min_p = tl.load(settings + 3).to(tl.float32)
        limit = tl.full([], _INFINITY_BITS, tl.int32)
        if top_k > 0:
            limit = _least_gap(row, largest, coldness, limit, top_k, False, SIZE, BLOCK)
        if top_p < 1:
            limits = tl.zeros([_WAYS], tl.int32) + limit
            mass = tl.max(_within(row, largest, coldness, limits, True, SIZE, BLOCK), 0)
            limit = _least_gap(row, largest, coldness, limit, top_p * mass, True, SIZE, BLOCK)

        seed, best = tl.load(settings + 4).to(tl.int64).to(tl.uint32), tl.zeros([BLOCK], tl.float32)
        for start in tl.range(0, SIZE, BLOCK, num_stages=3):
            gap, weight = _weights(row, start + lane, largest, coldness, SIZE)
            kept = (gap <= limit) & (weight >= min_p)
            speed = tl.where(kept, weight / _waits(start + lane, seed), 0.0)
            best_token = tl.where(speed > best, start + lane, best_token)
            best = tl.maximum(speed, best)
        token = tl.min(tl.where(best == tl.max(best, 0), best_token, SIZE - 1), 0)
    tl.store(tokens + tl.program_id(0), token)
