"""Single calls of `sash.attention` and `RollingCache`, from tiny to large, beside SDPA."""

from collections.abc import Callable
from statistics import median

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sash
from benchmarks.contenders.clock import seconds
from benchmarks.race import Race
from benchmarks.suites.attention import Shape

Call = Callable[[], object]

# With the batch size.
PREFILL = [
    (1, Shape(4, 1, 64, 8, 16)),
    (1, Shape(8, 2, 64, 64, 128)),
    (32, Shape(8, 8, 32, 16, 64)),
    (1, Shape(12, 12, 64, 256, 512)),
    (8, Shape(8, 2, 128, 256, 1024)),
]
ROLLING = [(1, Shape(4, 1, 64, 128)), (16, Shape(8, 2, 64, 512)), (1, Shape(32, 8, 128, 4096))]


def run(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for name, cases, calls in (
        ("attention", PREFILL, _prefill),
        ("RollingCache", ROLLING, _rolling),
    ):
        for batch, shape in cases:
            tokens = shape.tokens if calls is _prefill else 1
            rows.append({"Call": name, "Tokens": f"{batch} x {tokens}", "Shape": str(shape)})
            for dtype in ("float32", "bfloat16"):
                ours, theirs = calls(batch, shape, getattr(torch, dtype))
                turns = [(seconds(ours), seconds(theirs)) for _ in range(15)]
                rows[-1][dtype] = 1e6 * median(own for own, _ in turns)
                rows[-1][f"Lead, {dtype}"] = median(peer / own for own, peer in turns)
    race.table("Microseconds a call, and the lead over SDPA", rows)


def _heads(batch: int, shape: Shape, tokens: int, dtype: torch.dtype) -> list[torch.Tensor]:
    counts = (shape.heads, shape.key_heads, shape.key_heads)
    return [torch.randn(batch, count, tokens, shape.size, dtype=dtype) for count in counts]


def _prefill(batch: int, shape: Shape, dtype: torch.dtype) -> tuple[Call, Call]:
    heads = _heads(batch, shape, shape.tokens, dtype)
    mask = sash.Window.of(shape.window).mask(shape.tokens)
    return lambda: sash.attention(*heads, shape.window), lambda: sdpa(*heads, mask, enable_gqa=True)


def _rolling(batch: int, shape: Shape, dtype: torch.dtype) -> tuple[Call, Call]:
    """The peer writes into a full ring, and folds each group of heads into rows of queries."""
    assert shape.window
    q, k, v = _heads(batch, shape, 1, dtype)
    _, keys, values = _heads(batch, shape, shape.window, dtype)
    cache = sash.RollingCache(shape.window)
    cache.attend(q, keys, values)

    def peer() -> object:
        keys[:, :, :1], values[:, :, :1] = k, v
        return sdpa(q.view(batch, shape.key_heads, -1, shape.size), keys, values)

    return lambda: cache.attend(q, k, v), peer
