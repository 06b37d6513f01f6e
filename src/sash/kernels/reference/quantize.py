"""The rounding of weights and of inputs to integer codes, in plain PyTorch."""

import torch
from torch import Tensor

from sash.kernels.formats import is_quantized
from sash.kernels.interface import GROUP
from sash.kernels.reference.dequantize import dequantize
from sash.kernels.torch_arrays import torch_dtype


def effective_weights(rows: Tensor, dtype: str | torch.dtype, format: str | None) -> Tensor:
    """The values that a matrix of `Kernels.matrix` stands for."""
    if format is None or not is_quantized(format):
        return rows.to(torch_dtype(format or dtype))
    if rows.dtype == torch.uint8:
        return dequantize(rows, format)
    return _fake_quantize(rows.to(torch_dtype(dtype)).float(), format)


def to_byte_precision(x: Tensor) -> Tensor:
    groups = _groups(x)
    peak = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-25)
    rounded: Tensor = (groups * torch.div(127, peak)).round() * (peak / 127)
    return rounded.flatten(1)[:, : x.shape[1]]


def _groups(rows: Tensor) -> Tensor:
    return torch.unflatten(
        torch.nn.functional.pad(rows, (0, -rows.shape[1] % GROUP)), 1, (-1, GROUP)
    )


def _fake_quantize(rows: Tensor, format: str) -> Tensor:
    """Quantizes, then dequantizes.

    For each group, tries nine step sizes near the one that maps the largest magnitude to the most
    negative code, refits each scale by least squares weighted by |weight|, and keeps the best.
    """
    groups = _groups(rows)
    top, bottom = groups.amax(dim=2, keepdim=True), groups.amin(dim=2, keepdim=True)
    peak = torch.where(top > -bottom, top, bottom.clamp(max=-1e-30))
    levels = 128 if format == "Q8_0" else 8
    best_error, magnitudes = torch.full_like(peak, torch.inf), groups.abs()
    best: Tensor = groups
    for trial in range(9):
        steps = levels - trial if format == "Q8_0" else levels + 1 - trial / 4
        codes = (groups * (-steps / peak)).round().clamp(-levels, levels - 1)
        product = (magnitudes * codes * groups).sum(dim=2, keepdim=True)
        scale = product / (magnitudes * codes**2).sum(dim=2, keepdim=True).clamp(min=1e-30)
        error = (magnitudes * (groups - codes * scale) ** 2).sum(dim=2, keepdim=True)
        best, best_error = (
            torch.where(error < best_error, codes * scale.half(), best),
            best_error.minimum(error),
        )
    return best.flatten(1)[:, : rows.shape[1]]
