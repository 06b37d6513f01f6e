"""Small runs of each kind of operation, on which a path must agree with the portable one.

No test suite meets every processor and compiler, so each run happens on the user's machine, before
the first operation of its kind. The sizes leave a remainder after every tile and vector.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sash.errors import SashError
from sash.kernels.arrays import Array, HostArray, to_float32
from sash.kernels.formats import FORMATS, is_quantized
from sash.kernels.interface import GROUP, AnyKernels, Draw, Span
from sash.kernels.paging import FLOAT_DTYPES, page_shape
from sash.kernels.program import (
    HEAD_BUFFERS,
    Attend,
    Embed,
    FeedForward,
    Head,
    Mixture,
    Norm,
    Normalize,
    Record,
    Routing,
    Scoring,
    StoreKeys,
    Zero,
)
from sash.kernels.step import LayerWork, Selection, Step
from sash.window import Window

# Takes the kernels, a dtype and perhaps more, and gives the results to compare.
Run = Callable[..., Sequence[Array]]

# Relative to a result's norm. In 16 bits a path may round what goes into each product, and in an
# int8 cache a value may round the other way.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "int8": 3e-2}
_WIDTH, _HEAD_SIZE = 96, 40
# A prompt across a page's end, and a decode step across a key segment's.
_SPANS = [Span(50, 19, 0, [0, 1]), Span(260, 1, 3, [2, 3])]
_ROWS, _PAGES, _WINDOW = 20, 4, Window(13)


def compare(kernels: AnyKernels, portable: AnyKernels, run: Run, dtype: str, *more: object) -> None:
    results = zip(run(kernels, dtype, *more), run(portable, dtype, *more), strict=True)
    for pair in results:
        actual, expected = (to_float32(kernels.arrays.to_host(x)) for x in pair)
        error = math.sqrt(np.square(actual - expected).sum() / np.square(expected).sum())
        if not error <= _TOLERANCES[dtype]:
            types = " and ".join(dict.fromkeys(x for x in (dtype, *more) if isinstance(x, str)))
            raise SashError(
                f"on this processor, the {kernels.name} kernels differ from the portable ones in "
                f"{run.__name__} with {types}: by {error:.2g}, where {_TOLERANCES[dtype]:.2g} is "
                "allowed. Please report it, and meanwhile set SASH_KERNEL to another path"
            )


def projections(kernels: AnyKernels, dtype: str, format: str, byte_inputs: bool) -> list[Array]:
    """Few rows read quantized weights in place, and many unpack them."""
    width = max(_WIDTH, FORMATS[format].block_size)
    matrix = _matrix(kernels, (75, width), dtype, format, byte_inputs)
    results = kernels.compile([Embed(matrix)])(Step([0, 17, 74]), ["x"])
    # Multiples of 1/128 up to 127, which every path rounds alike to any type of inputs.
    x = np.round(127 * _uniform((35, width))).astype(np.float32) / 128
    x[:, ::GROUP] = 127 / 128
    return results + [kernels.linear(matrix)(kernels.arrays.from_host(x[:n])) for n in (1, 7, 35)]


def feed_forward(kernels: AnyKernels, dtype: str) -> list[Array]:
    matrix, norm = _matrix(kernels, (_WIDTH, _WIDTH), dtype), _norm(kernels, _WIDTH)
    mlp = FeedForward(norm, matrix, matrix, "gelu_tanh", matrix, None, into="mlp")
    router = _matrix(kernels, (2, _WIDTH), dtype)
    mixture = Mixture(norm, router, Routing(2), None, norm, [mlp, mlp], None, into="experts")
    exact_gelu = replace(mlp, activation="gelu")
    records: list[Record] = [
        Zero("mlp"),
        mlp,
        exact_gelu,
        Normalize(norm, "mlp"),
        Zero("experts"),
        mixture,
    ]
    program = kernels.compile([*records, Head(norm, matrix, 9.0)])
    wanted, inputs = (
        ("mlp", "experts", *HEAD_BUFFERS),
        (noise(kernels, (n, _WIDTH)) for n in (1, 35)),
    )
    return [result for x in inputs for result in program(Step(), wanted, x=x)]


def attention(kernels: AnyKernels, dtype: str) -> list[Array]:
    """`dtype` is that of the pages."""
    shape = (_PAGES, *page_shape(1, _HEAD_SIZE, dtype))
    pages = kernels.pages(kernels.arrays.reserve(shape, dtype).array, _HEAD_SIZE)
    scoring, results = Scoring(0.3, 5.0, noise(kernels, (2,))), []
    if dtype != "int8":
        keys, values = noise(kernels, (2, _ROWS, 1, _HEAD_SIZE), dtype)
        kernels.write(pages, batch := kernels.batch(_SPANS, _WINDOW), keys, values)
        queries = noise(kernels, (_ROWS, 2, _HEAD_SIZE), dtype)
        results.append(kernels.attend(pages, batch, scoring, queries))
    batch = kernels.batch(_SPANS, _WINDOW, [0.7**pair for pair in range(_HEAD_SIZE // 2)])
    step = Step(layers=[LayerWork(rows := Selection(None, batch), rows)], pages=[pages])
    norm, head_norm = _norm(kernels, _WIDTH), _norm(kernels, _HEAD_SIZE)
    for weights_dtype in FLOAT_DTYPES if dtype == "int8" else [dtype]:
        key, query, output = (
            _matrix(kernels, shape, weights_dtype)
            for shape in ((_HEAD_SIZE, _WIDTH), (2 * _HEAD_SIZE, _WIDTH), (_WIDTH, 2 * _HEAD_SIZE))
        )
        attend = Attend(norm, query, head_norm, scoring, output, norm)
        program = kernels.compile([StoreKeys(norm, key, key, head_norm), attend])
        results += program(step, ["x"], x=noise(kernels, (_ROWS, _WIDTH)))
    return results


def sampling(kernels: AnyKernels, dtype: str, setting_names: Sequence[str]) -> list[Array]:
    settings = dict.fromkeys(setting_names, 0.01)
    settings |= {"temperature": 0.2, "top_k": 40, "top_p": 0.9}
    draws = [Draw(0, settings, seed) for seed in (1, 2, 3)]
    draws.append(Draw(0, settings | {"temperature": 0}, 0))
    return [kernels.arrays.integers(kernels.sample(noise(kernels, (1, 301), dtype), draws))]


def noise(kernels: AnyKernels, shape: Sequence[int], dtype: str = "float32") -> Array:
    """Fixed values from -1 to 1. Importing NumPy's generators takes longer than all the runs."""
    values = _uniform(shape).astype(np.float32)
    if dtype == "bfloat16":
        return kernels.arrays.from_host((values.view(np.uint32) >> 16).astype(np.uint16))
    return kernels.arrays.from_host(values.astype(dtype))


def _uniform(shape: Sequence[int]) -> HostArray:
    squares = np.arange(1, math.prod(shape) + 1, dtype=np.uint32) ** 2
    return (squares * np.uint32(2654435761) / 2**31 - 1).reshape(shape)  # Knuth's hash


def _norm(kernels: AnyKernels, size: int) -> Norm:
    return Norm(1 + noise(kernels, (size,)) / 4, None, 1e-5, False)


def _matrix(
    kernels: AnyKernels,
    shape: tuple[int, int],
    dtype: str,
    format: str | None = None,
    byte_inputs: bool = False,
) -> object:
    if format and is_quantized(format):
        # Any bytes are a block. With most bits of the odd ones fixed, each scale is moderate.
        rows = (128 * (_uniform((shape[0], FORMATS[format].bytes_of(shape[1]))) + 1)).astype("u1")
        rows[:, 1::2] = rows[:, 1::2] & 0x83 | 0x20
        if format.startswith("MXFP4"):
            rows[:, :: FORMATS[format].block_bytes] = 121
    else:
        rows = (_uniform(shape) / 4).astype(np.float32)
    slab = kernels.arrays.from_host(rows)
    return kernels.matrix(shape, dtype, [slab], None, format, byte_inputs)
