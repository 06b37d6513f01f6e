"""Weight quantization and dequantization in plain PyTorch."""

import torch
from torch import Tensor

from sash.kernels.interface import GROUP, QuantType

_FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def effective_weights(rows: Tensor, dtype: torch.dtype, quant_type: QuantType | None) -> Tensor:
    """The effective weights: `rows` after conversion to `dtype` and any quantization."""
    if quant_type == "mxfp4":
        return _from_mxfp4(rows).to(dtype)
    return (
        rows.to(dtype) if quant_type is None else _fake_quantize(rows.to(dtype).float(), quant_type)
    )


def _from_mxfp4(rows: Tensor) -> Tensor:
    groups = rows.unflatten(1, (-1, GROUP // 2 + 1)).int()
    codes = torch.stack([groups[..., :-1] & 15, groups[..., :-1] >> 4], dim=3).flatten(2)
    values = torch.tensor([*_FP4, *(-value for value in _FP4)], device=rows.device)
    return torch.ldexp(values[codes], groups[..., -1:] - 127).flatten(1)


def _fake_quantize(rows: Tensor, quant_type: QuantType) -> Tensor:
    """Quantizes, then dequantizes.

    For each group, tries nine step sizes near the one that maps the largest magnitude to the most
    negative code, refits each scale by least squares weighted by |weight|, and keeps the best.
    """
    groups = torch.nn.functional.pad(rows, (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    top, bottom = groups.amax(dim=2, keepdim=True), groups.amin(dim=2, keepdim=True)
    peak = torch.where(top > -bottom, top, bottom.clamp(max=-1e-30))
    levels = 128 if quant_type == "int8" else 8
    best_error, magnitudes = torch.full_like(peak, torch.inf), groups.abs()
    best: Tensor = groups
    for trial in range(9):
        steps = levels - trial if quant_type == "int8" else levels + 1 - trial / 4
        codes = (groups * (-steps / peak)).round().clamp(-levels, levels - 1)
        product = (magnitudes * codes * groups).sum(dim=2, keepdim=True)
        scale = product / (magnitudes * codes**2).sum(dim=2, keepdim=True).clamp(min=1e-30)
        error = (magnitudes * (groups - codes * scale) ** 2).sum(dim=2, keepdim=True)
        best, best_error = (
            torch.where(error < best_error, codes * scale.half(), best),
            best_error.minimum(error),
        )
    return best.flatten(1)[:, : rows.shape[1]]
