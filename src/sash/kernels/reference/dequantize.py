"""The values of quantized blocks as files store them, in plain PyTorch."""

import torch
from torch import Tensor

from sash.kernels.formats import FORMATS

_IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_FP4_TIMES_TWO = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


def dequantize(rows: Tensor, format: str) -> Tensor:
    """From `[rows, bytes]` to float32 `[rows, elements]`."""
    blocks = rows.reshape(-1, FORMATS[format].block_bytes)
    values = _small(blocks, format) if FORMATS[format].block_size == 32 else _large(blocks, format)
    return values.reshape(len(rows), -1)


def _small(block: Tensor, format: str) -> Tensor:
    """A scale, perhaps a minimum, perhaps the codes' fifth bits, and the codes."""
    if format == "Q8_0":
        return _half(block, 0) * block[:, 2:].view(torch.int8)
    codes = _fields(block[:, -16:], 4, run=1 if format == "MXFP4_PAIRED" else 16)
    if format.startswith("MXFP4"):
        scale = torch.exp2(block[:, :1].double() - 128).float()
        return scale * _look_up(_FP4_TIMES_TWO, codes)
    if format == "IQ4_NL":
        return _half(block, 0) * _look_up(_IQ4, codes)
    if format.startswith("Q5"):
        codes |= _fields(block[:, -20:-16], 1, run=1) << 4
    if format.endswith("_1"):
        return _half(block, 0) * codes + _half(block, 2)
    return _half(block, 0) * (codes - (16 if format == "Q5_0" else 8))


def _large(block: Tensor, format: str) -> Tensor:
    """256 codes, in spans that each have an integer factor for the block's scale."""
    minimums = None
    match format:
        case "Q2_K":
            factors, minimums = _fields(block[:, :16], 4, run=16).chunk(2, dim=1)
            scale, minimums = _half(block, 80), _half(block, 82) * minimums
            codes = _fields(block[:, 16:80], 2, run=32)
        case "Q3_K":
            low, high = _fields(block[:, 96:104], 4, run=8), _fields(block[:, 104:108], 2, run=4)
            scale, factors = _half(block, 108), (low | high << 4) - 32
            codes = _fields(block[:, 32:96], 2, run=32) | _fields(block[:, :32], 1, run=32) << 2
            codes -= 4
        case "Q4_K" | "Q5_K":
            first = block[:, 4:12].int()
            last = _fields(block[:, 12:16], 4, run=4) | first >> 6 << 4
            both = torch.cat([(first & 63).view(-1, 2, 4), last.view(-1, 2, 4)], dim=2)
            scale, factors, minimums = _half(block, 0), both[:, 0], _half(block, 2) * both[:, 1]
            codes = _fields(block[:, -128:], 4, run=32)
            if format == "Q5_K":
                codes |= _fields(block[:, 16:48], 1, run=32) << 4
        case "Q6_K":
            scale, factors = _half(block, 208), block[:, 192:208].view(torch.int8)
            codes = _fields(block[:, :128], 4, run=64) | _fields(block[:, 128:192], 2, run=32) << 4
            codes -= 32
        case _:  # IQ4_XS
            low, high = _fields(block[:, 4:8], 4, run=1), _fields(block[:, 2:4], 2, run=1)
            scale, factors = _half(block, 0), (low | high << 4) - 32
            codes = _look_up(_IQ4, _fields(block[:, 8:], 4, run=16))
    values = (scale * factors)[..., None] * codes.view(*factors.shape, -1)
    return values if minimums is None else values - minimums[..., None]


def _fields(stored: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds the lowest field of each byte, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, device=stored.device)[:, None]
    return (stored.int().view(len(stored), -1, 1, run) >> shifts & (1 << bits) - 1).flatten(1)


def _half(block: Tensor, offset: int) -> Tensor:
    return block[:, offset : offset + 2].flatten().clone().view(torch.float16).float()[:, None]


def _look_up(values: list[int], codes: Tensor) -> Tensor:
    return torch.tensor(values, device=codes.device)[codes]
