"""Times other tiles for each 16-bit row of the tile table, and prints a table of the fastest."""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from time import monotonic

import torch
from torch.nn.functional import scaled_dot_product_attention

import sash
from benchmarks.gpu import cases
from benchmarks.gpu.cases import SMALL
from benchmarks.suites.attention import Shape
from sash.kernels.program import Scoring
from sash.kernels.tensor_paths import choose_kernels
from sash.kernels.tensors import Packed
from sash.kernels.triton.tiles import LARGE_SHARED_BYTES, TILES, Regime, Tile

Row = tuple[Regime, int]

_SECONDS = 420
_LEAST_GAIN = 1.03  # below it, a tile may be ahead by chance
_HEADS = {64: (64, 8), 128: (32, 8), 256: (8, 4), 512: (8, 1)}  # as published models have them
_SUMS_PER_THREAD = 256  # the registers that there are


def main() -> None:
    deadline = monotonic() + _SECONDS
    column = choose_kernels(cases.DEVICE).gpu.shared_bytes >= LARGE_SHARED_BYTES
    # The commonest head sizes first, in case the time runs out.
    rows = sorted((row for row in TILES if "float32" not in row[0]), key=lambda r: r[1] == 512)
    rows = [row for row in rows if row[1] == 64] if SMALL else rows
    work = [(row, tile) for row in rows for tile in _candidates(row, TILES[row][column])]
    if not SMALL:
        # Other processes fill Triton's cache, and are gone before anything is timed.
        workers = max(1, min(10, len(os.sched_getaffinity(0)) - 1))
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            pool.starmap_async(_compile, work, chunksize=1).wait(0.55 * _SECONDS)

    cases.print_heading(
        "Tiles, in microseconds", "Row", "Now", "Time", "Fastest", "Time", "Too large"
    )
    table, wrong = dict(TILES), []
    for row in rows:
        now, times, failed = table[row][column], dict[Tile, float](), 0
        for tile in _candidates(row, now):
            if monotonic() < deadline:
                try:
                    times[tile] = 1e6 * cases.seconds(_checked_call(row, tile, short=SMALL))
                except sash.SashError:  # it does not fit
                    failed += 1
                except AssertionError as error:
                    wrong.append(f"{row} with {tile}: {error}")
        TILES[row] = table[row]
        if times:
            best = min(times, key=times.__getitem__)
            cases.print_row(row, tuple(now), times.get(now), tuple(best), times[best], failed)
            if times[best] * _LEAST_GAIN < times.get(now, float("inf")):
                table[row] = (table[row][0], best) if column else (best, table[row][1])
    print("\nFor TILES in src/sash/kernels/triton/tiles.py:\n")
    for (regime, size), (small, large) in table.items():
        print(f'    ("{regime}", {size}): (Tile{tuple(small)}, Tile{tuple(large)}),')
    if wrong:
        raise SystemExit("\n".join(["These gave wrong results:", *wrong]))


def _candidates(row: Row, now: Tile) -> list[Tile]:
    """The present tile first, and then those that differ from it in one or two numbers."""
    regime, size = row
    options = product(
        (16,) if regime == "decode" else (32, 64, 128),
        (32, 64, 128) if regime == "dkv" else (32, 64),
        (4, 8),
        (2, 3, 4),
    )

    def changes(tile: Tile) -> int:
        return sum(ours != theirs for ours, theirs in zip(tile, now, strict=True))

    def sums(tile: Tile) -> int:
        return size * (2 * tile.keys if regime == "dkv" else tile.rows) // (32 * tile.warps)

    others = [
        t for t in map(Tile._make, options) if 0 < changes(t) <= 2 and sums(t) < _SUMS_PER_THREAD
    ]
    return [now, *sorted(others, key=changes)][: 2 if SMALL else None]


def _compile(row: Row, tile: Tile) -> None:
    before = TILES[row]
    with suppress(sash.SashError):
        _checked_call(row, tile, short=True)
    TILES[row] = before  # since the two gradients run together
    torch.cuda.empty_cache()


def _checked_call(row: Row, tile: Tile, short: bool) -> Callable[[], object]:
    """A `short` case takes the same kernels, and little memory."""
    regime, size = row
    TILES[row] = tile, tile
    window = 128 if regime == "narrow" else 4096
    shape = Shape(*_HEADS[size], size, window, 4096 if short else 16_384)
    shape = shape._replace(heads=2, key_heads=1, tokens=300) if SMALL else shape
    if regime == "decode":
        return cases.paged_decode(shape, 2 if SMALL else 64)[0]
    q, k, v = cases.heads(shape)
    if regime in ("dq", "dkv"):
        return _backward(q, k, v, window)

    # Over pages, as the engine runs it. The keys are packed once, outside the time.
    kernels, scoring = choose_kernels(cases.DEVICE), Scoring(size**-0.5)
    packed = Packed(kernels, k.transpose(1, 2), v.transpose(1, 2))
    batch, queries = packed.last_rows(shape.tokens, window), q[0].transpose(0, 1)
    call = partial(kernels.attend, packed.pages, batch, scoring, queries)
    cases.check_prefill(call().transpose(0, 1)[None], q, k, v, window)
    return call


def _backward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int
) -> Callable[[], object]:
    def graph(attend: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Callable[[], object]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = attend(*leaves)
        return lambda: torch.autograd.grad(out, leaves, inputs[0], retain_graph=True)

    def ours(*leaves: torch.Tensor) -> torch.Tensor:
        return sash.attention(*leaves, window)

    start = [x[:, :, :512].contiguous() for x in (q, k, v)]  # in which the window is no limit
    causal = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    expected = graph(causal, *(x.float() for x in start))()
    for actual, truth in zip(graph(ours, *start)(), expected, strict=True):
        cases.check_close(actual, truth)
    return graph(ours, q, k, v)


if __name__ == "__main__":
    main()
