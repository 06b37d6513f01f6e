"""Finds the parts of a weight file that were never written, as in an unfinished download.

A download tool makes the file at its full size, so what it has not yet fetched reads as zeros. A
model may hold zeros too, but those fill whole rows or tensors, or lie among other zeros.
"""

import math
import os
from bisect import bisect_right
from pathlib import Path

from sash.checkpoint.interface import TensorIndex
from sash.errors import SashError
from sash.kernels.formats import FORMATS

_PROBES, _SHORTEST_GAP, _CHUNK = 1024, 4096, 1 << 20
_FEW_ZEROS = bytes(16)  # which no row of trained weights has


def check_written(path: Path, tensors: TensorIndex) -> None:
    """A gap of less than a thousandth of the file may go unseen."""
    names = sorted(tensors, key=lambda name: tensors[name].offset)
    offsets = [tensors[name].offset for name in names]
    with path.open("rb") as file:
        descriptor, size = file.fileno(), os.fstat(file.fileno()).st_size

        def cuts_a_row(edge: int, side: int) -> bool:
            """Whether a matrix's row has zeros up to `edge`, and weights on that side of it."""
            format, shape, offset = tensors[names[max(0, bisect_right(offsets, edge) - 1)]]
            if format not in FORMATS or len(shape) < 2:
                return False
            row = FORMATS[format].bytes_of(shape[-1])
            index, place = divmod(edge - offset, row)
            zeros = place if side > 0 else row - place
            is_inside = 0 <= index < math.prod(shape[:-1]) and len(_FEW_ZEROS) <= zeros <= row - 4
            beside = os.pread(descriptor, row, edge if side > 0 else max(0, edge - row))
            return is_inside and _FEW_ZEROS not in beside

        stop = 0
        for probe in reversed(range(size - 64, min(offsets, default=size), -_stride(size))):
            if probe < stop or any(os.pread(descriptor, 64, probe)):
                continue
            start, stop = _edge(descriptor, probe, -1), _edge(descriptor, probe, 1)
            if stop - start < _SHORTEST_GAP:
                continue
            # A gap may also begin between rows. But no file ends in layers that can do nothing.
            to_end = names[bisect_right(offsets, start - 1) :] if stop == size else []
            has_matrix = any(len(tensors[name].shape) > 1 for name in to_end)
            is_void = has_matrix and any(name.endswith("norm.weight") for name in to_end)
            if is_void or cuts_a_row(start, -1) or cuts_a_row(stop, 1):
                raise SashError(
                    f"{path} is incomplete: it has only zeros from byte {start:,} to {stop:,}, "
                    f"of {size:,}. Finish its download, or download it again"
                )


def _stride(size: int) -> int:
    return max(_SHORTEST_GAP // 2, size // _PROBES)


def _edge(descriptor: int, at: int, direction: int) -> int:
    """Where the zeros around that byte end, in that direction."""
    length = _SHORTEST_GAP
    while True:
        length = min(2 * length, _CHUNK, _CHUNK if direction > 0 else at)
        data = os.pread(descriptor, length, at if direction > 0 else at - length)
        rest = data.lstrip(b"\0") if direction > 0 else data.rstrip(b"\0")
        at += direction * (len(data) - len(rest))
        if rest or not data:
            return at
