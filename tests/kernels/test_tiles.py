"""Every tile of the GPU's table, at its own head size."""

import pytest
import torch

import sash
from sash.kernels.program import Scoring
from sash.kernels.tensors import TensorKernels
from sash.kernels.triton.tiles import LARGE_SHARED_BYTES, TILES
from support import assert_exact, current_kernels, dense_attention, heads

CASES = [
    pytest.param(regime, size, large, id=f"{regime}-{size}-{'large' if large else 'small'}")
    for (regime, size), (small_tile, large_tile) in TILES.items()
    for large in ((True,) if small_tile == large_tile else (False, True))
]
FORWARD = ("decode", "narrow", "wide", "float32")


@pytest.fixture
def launched(triton_path, monkeypatch, large):
    gpu, tiles = current_kernels().gpu, set()
    if large and gpu.shared_bytes < LARGE_SHARED_BYTES:
        pytest.skip("this GPU has little shared memory")

    def launch(kernel, grid, *arguments, real=gpu.launch, **options):
        tiles.add((options.get("ROWS"), options.get("KEYS"), options.get("num_warps")))
        real(kernel, grid, *arguments, **options)

    monkeypatch.setattr(gpu, "shared_bytes", LARGE_SHARED_BYTES * large)
    monkeypatch.setattr(gpu, "launch", launch)
    return tiles


@pytest.mark.parametrize(("regime", "size", "large"), [c for c in CASES if c.values[0] in FORWARD])
def test_forward_in_place_and_over_pages(launched, regime, size, large):
    window, count = 300 if regime in ("wide", "decode") else 150, 1 if regime == "decode" else 45
    dtype = torch.float32 if regime == "float32" else torch.bfloat16
    q, k, v = heads(390, 3, 1, size, dtype=dtype)
    q, options = q[:, :, -count:], {"softcap": 20.0, "sinks": torch.randn(3)}
    assert_exact(sash.attention(q, k, v, window, **options), q, k, v, window, **options)

    kernels = current_kernels()
    bounds = torch.arange(391 - count, 391)[None, :, None] + torch.tensor([-window, 0])
    plain = tuple(x.transpose(1, 2) for x in (q, k, v))
    scoring = Scoring(size**-0.5, *options.values())
    paged = TensorKernels.attend_plain(kernels, plain, bounds, window, scoring, 0, None)
    assert_exact(paged.transpose(1, 2), q, k, v, window, **options)
    assert TILES[regime, size][large][:3] in launched


@pytest.mark.parametrize(
    ("regime", "size", "large"), [c for c in CASES if c.values[0] not in FORWARD]
)
def test_backward(launched, regime, size, large):
    dtype = torch.float32 if "float32" in regime else torch.bfloat16
    length = 40 + max(TILES[regime, size][large][:2])
    inputs, grad = heads(length, 2, 1, size, dtype=dtype), torch.randn(1, 2, length, size).to(dtype)

    def gradients(attend, **options):
        leaves = [x.clone().requires_grad_() for x in inputs]
        out = attend(*leaves, 37, **options)
        return torch.autograd.grad(out, leaves, grad.to(out.dtype))

    actual, plain = gradients(sash.attention), gradients(dense_attention, dtype=dtype)
    inputs = [x.double() for x in inputs]
    for ours, theirs, truth in zip(actual, plain, gradients(dense_attention), strict=True):
        allowed = 2 * (theirs - truth).abs().max() + torch.finfo(dtype).eps * truth.abs().max()
        assert (ours - truth).abs().max() <= (2e-5 if dtype == torch.float32 else allowed)
    assert TILES[regime, size][large][:3] in launched
