"""What the sweep and the race share: inputs, the check of an output, and the clock."""

import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from benchmarks.suites.attention import Shape
from sash import Window
from sash.kernels.interface import Span
from sash.kernels.paging import page_shape, pages_of
from sash.kernels.program import Scoring
from sash.kernels.tensor_paths import choose_kernels

SMALL = "--small" in sys.argv
DEVICE = "cpu" if SMALL else "cuda"
DTYPE = torch.float16 if SMALL else torch.bfloat16  # which Triton's interpreter gets wrong

Call = Callable[[], Tensor]


def heads(shape: Shape, dtype: torch.dtype = DTYPE) -> list[Tensor]:
    torch.manual_seed(0)
    return [
        torch.randn(1, count, shape.tokens, shape.size, dtype=dtype, device=DEVICE)
        for count in (shape.heads, shape.key_heads, shape.key_heads)
    ]


def check_row(row: Tensor, query: Tensor, keys: Tensor, values: Tensor) -> None:
    """Of one position's `[heads, size]`, against float32 over its `[key heads, keys, size]`."""
    grouped = query.float().unflatten(0, (len(keys), -1))
    weights = (grouped @ keys.float().mT * query.shape[1] ** -0.5).softmax(-1)
    check_close(row, (weights @ values.float()).flatten(0, 1))


def check_close(actual: Tensor, expected: Tensor, allowed: float = 0.02) -> None:
    """Relative to the norm, since a mean over thousands of values is itself small."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= allowed:
        raise AssertionError(f"the output is off by {error:.2g}, where {allowed} is allowed")


def check_prefill(out: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> None:
    for row in (0, q.shape[2] // 3, q.shape[2] - 1):
        seen = slice(Window.of(window).visible(row).start, row + 1)
        check_row(out[0, :, row], q[0, :, row], k[0, :, seen], v[0, :, seen])


def paged_decode(shape: Shape, sequences: int) -> tuple[Call, int]:
    """A checked call of one query a sequence, and the bytes of keys and values that it reads.

    It goes through enough layers that no key stays in the GPU's cache.
    """
    kernels, window = choose_kernels(DEVICE), Window.of(shape.window)
    visible, last = window.visible(shape.tokens - 1), shape.tokens - 1
    numbers = pages_of(visible.start, shape.tokens)
    layer_bytes = sequences * len(visible) * shape.key_heads * shape.size * 2 * DTYPE.itemsize
    layers, page = 1 if SMALL else -(-(1 << 29) // layer_bytes), page_shape(*shape[1:3], DTYPE)
    storage = torch.randn(sequences * len(numbers), layers, *page, dtype=DTYPE, device=DEVICE)
    pages = [kernels.pages(storage[:, layer], shape.size) for layer in range(layers)]
    tables = torch.randperm(len(storage)).view(sequences, -1).tolist()
    batch = kernels.batch([Span(last, 1, numbers.start, table) for table in tables], window)
    queries = torch.randn(sequences, shape.heads, shape.size, dtype=DTYPE, device=DEVICE)

    def step() -> Tensor:
        for layer in pages:
            out = kernels.attend(layer, batch, Scoring(shape.size**-0.5), queries)
        return out

    replay = kernels.gpu.graph_capture()(step)  # as the engine does
    offset = visible.start - 64 * numbers.start
    seen = (x[tables[-1]].flatten(0, 1)[offset : offset + len(visible)] for x in pages[-1])
    check_row(replay()[-1], queries[-1], *(x.transpose(0, 1) for x in seen))
    return lambda: (replay(), step)[0], layers * layer_bytes  # `step` keeps its tensors alive


def synchronize() -> None:
    if not SMALL:
        torch.cuda.synchronize()


def seconds(call: Callable[[], object], wait: Callable[[object], object] | None = None) -> float:
    """The median of five rounds of about 10 ms, with calls queued back to back as layers are."""

    def timed(count: int) -> float:
        synchronize()
        started = perf_counter()
        for _ in range(count):
            result = call()
        wait(result) if wait else synchronize()
        return (perf_counter() - started) / count

    if SMALL:
        return timed(1)
    count = min(200, max(1, round(0.01 / min(timed(1), timed(1)))))
    return median(timed(count) for _ in range(5))


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{c:,.1f}" if isinstance(c, float) else str(c) for c in cells), "|")


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
