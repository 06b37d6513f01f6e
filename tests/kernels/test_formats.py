"""Every stored format, against the gguf package's values."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_files import QUANTIZED, TYPES, random_blocks
from sash.kernels.cpu import _native
from sash.kernels.formats import FORMATS
from sash.kernels.program import FeedForward, Head
from sash.kernels.reference import ReferenceKernels
from sash.kernels.reference.quantize import to_byte_precision
from sash.kernels.step import Step
from support import DTYPES, current_kernels, matrix_rows

each_format = pytest.mark.parametrize("kind", QUANTIZED)
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def packed(blocks, kind, dtype=torch.float32, byte_inputs=False, kernels=None):
    """The matrix, and the values that the gguf package gives it."""
    with np.errstate(all="ignore"):
        values = torch.tensor(gguf.dequantize(blocks, TYPES[kind]))
    slabs = torch.tensor(blocks).split(7)
    kernels = kernels or current_kernels()
    return kernels.matrix(values.shape, dtype, slabs, None, kind, byte_inputs), values


@each_format
@settings(max_examples=6)
@given(rng=seeds, rows=st.integers(1, 40), blocks=st.integers(1, 3))
def test_any_bytes_have_exactly_the_package_s_values(path, kind, rng, rows, blocks):
    stored = rng.integers(256, size=(rows, blocks * FORMATS[kind].block_bytes), dtype=np.uint8)
    matrix, values = packed(stored, kind)
    found = matrix_rows(matrix, rows)
    torch.testing.assert_close(found, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [*QUANTIZED, "float32", "bfloat16", "float16"])
def test_a_shortlist_has_the_head_s_own_logits(native_path, kind):
    rng, kernels, reference = np.random.default_rng(0), current_kernels(), ReferenceKernels()
    if kind in QUANTIZED:
        matrix, weight = packed(random_blocks(kind, 100, 512, rng), kind)
    else:
        weight = torch.tensor(rng.standard_normal((100, 512))).to(getattr(torch, kind))
        matrix = kernels.matrix(weight.shape, weight.dtype, [weight])
    x = torch.tensor(rng.standard_normal((3, 512))).bfloat16().float()
    (whole,) = kernels.compile([Head(None, matrix, 30.0)])(Step(), ["logits"], x=x)
    plain = reference.matrix(weight.shape, weight.dtype, [weight])
    ours = kernels.shortlist(Head(None, matrix, 30.0), 21, 40)
    theirs = reference.shortlist(Head(None, plain, 30.0), 21, 40)
    for tokens in np.split(rng.permutation(np.arange(21, 100))[:40], [0, 1, 18]):
        ours.add(tokens.tolist())
        theirs.add(tokens.tolist())
        (found, totals), (expected, _) = ours.logits(x), theirs.logits(x)
        assert torch.equal(found, torch.where(expected == -torch.inf, expected, whole))
        assert totals == pytest.approx(found.logsumexp(1).tolist())
    with pytest.raises(ValueError, match="full"):
        ours.add([99])


@each_format
def test_memory_is_the_file_s_size(kind):
    size, width = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    padding = 2 if kind == "IQ4_XS" else 0  # its factors fill a word and a half
    assert (FORMATS[kind].block_size, FORMATS[kind].block_bytes) == (size, width)
    assert _native.matrix_bytes(64, 512, _native.Format[kind]) == 64 * 512 // size * (
        width + padding
    )


@each_format
@settings(max_examples=12)
@given(
    rng=seeds,
    dtype=st.sampled_from(DTYPES),
    byte_inputs=st.booleans(),
    rows=st.integers(1, 14) | st.integers(30, 40),
    outputs=st.integers(1, 140),
    depth=st.integers(1, 640),
)
def test_products_and_their_bits(native_path, kind, rng, dtype, byte_inputs, rows, outputs, depth):
    depth += -depth % FORMATS[kind].block_size
    matrix, weight = packed(random_blocks(kind, outputs, depth, rng), kind, dtype, byte_inputs)
    x = torch.tensor(rng.standard_normal((rows, depth))).to(dtype).float()
    x[:, 0] *= 64  # models have such features
    project = current_kernels().linear(matrix)
    exact = (to_byte_precision(x) if byte_inputs else x).double() @ weight.double().T
    # What is left is float32's rounding, or that of inputs to 16 bits.
    step = 2**-22 if byte_inputs or dtype == torch.float32 else 2**-15
    allowed = x.abs().amax(1, keepdim=True) * step * weight.abs().sum(1)
    assert ((project(x) - exact).abs() <= allowed).all()
    whole = project(x)
    for count in (1, 2, 3, 4, 5, 7):
        assert torch.equal(project(x[-count:]), whole[-count:])
    x[0, -1] = torch.nan
    assert project(x)[0].isnan().all()


@each_format
@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x77])
@pytest.mark.parametrize("rows", [1, 7, 34])
def test_the_largest_codes_and_inputs_do_not_overflow(native_path, kind, byte, rows):
    blocks = random_blocks(kind, 16, 256, np.random.default_rng(0)).reshape(
        16, -1, FORMATS[kind].block_bytes
    )
    first, last = {"Q2_K": (16, -4), "Q3_K": (0, -14), "Q6_K": (0, -18)}.get(kind, (4, None))
    blocks[..., 2 if kind in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4") else first : last] = byte
    for sign, byte_inputs in ((1, True), (-1, True), (1, False)):
        matrix, weight = packed(blocks.reshape(16, -1), kind, byte_inputs=byte_inputs)
        found = current_kernels().linear(matrix)(torch.full((rows, 256), float(sign)))
        assert ((found - sign * weight.sum(1)).abs() <= 1e-5 * weight.abs().sum(1)).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=8)
@given(
    rng=seeds,
    kinds=st.lists(
        st.sampled_from([*QUANTIZED, "float32", "bfloat16", "float16"]), min_size=3, max_size=3
    ),
    rows=st.sampled_from([1, 3, 9, 40]),
)
def test_the_matrices_of_one_operation_may_differ_in_format(native_path, dtype, rng, kinds, rows):
    floats, x = (torch.tensor(rng.standard_normal((n, 256))).float() for n in (256, rows))
    blocks = {
        kind: random_blocks(kind, 256, 256, rng, 1 / 16) for kind in kinds if kind in QUANTIZED
    }

    def run(kernels):
        up, gate, down = (
            packed(blocks[kind], kind, dtype, kernels=kernels)[0]
            if kind in blocks
            else kernels.matrix((256, 256), dtype, [floats / 16], None, kind)
            for kind in kinds
        )
        weights = FeedForward(None, up, gate, "silu", down, None, into="out")
        return kernels.compile([weights])(Step(), ["out"], x=x, out=torch.zeros_like(x))[0]

    expected = run(ReferenceKernels())
    unit = 2 * torch.finfo(torch.bfloat16 if "bfloat16" in kinds else dtype).eps
    assert (run(current_kernels()) - expected).abs().max() <= max(unit, 1e-5) * expected.abs().max()
