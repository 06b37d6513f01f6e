"""Safetensors files as NumPy arrays.

The library checks and writes the files. It cannot give NumPy a bfloat16 tensor, nor a view without
a copy, so the views are made here from the header's offsets.
"""

import json
import math
import mmap
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import TensorSpec, safe_open, serialize_file

from sash import machine
from sash.kernels.arrays import HostArray, dtype_of, numpy_dtype

DTYPES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "I64": "int64",
    "I8": "int8",
    "U8": "uint8",
}


class StoredTensor(NamedTuple):
    code: str  # its element type, as the file spells it
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """Raises `SafetensorError` or `OSError`. It is open for as long as it or a view is alive."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = 8 + int.from_bytes(self._mapping[:8], "little")
        header = json.loads(self._mapping[8:start])
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.tensors = {
            name: StoredTensor(
                entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0]
            )
            for name, entry in header.items()
        }

    def read(self, name: str, rows: slice = slice(None)) -> HostArray:
        """Consecutive rows, as a read-only view. Its pages leave memory when it is dropped."""
        code, shape, offset = self.tensors[name]
        dtype, row = numpy_dtype(DTYPES[code]), math.prod(shape[1:])
        first, last, _ = rows.indices(shape[0] if shape else 1)
        offset += first * row * dtype.itemsize
        view = np.frombuffer(self._mapping, dtype, (last - first) * row, offset)
        if view.size:
            weakref.finalize(view, machine.drop_pages, self._mapping, offset, offset + view.nbytes)
        return view.reshape(last - first, *shape[1:])


def write_tensors(path: Path, tensors: Mapping[str, HostArray], metadata: dict[str, str]) -> None:
    whole = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    specs = {
        name: TensorSpec(
            dtype=dtype_of(x), shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, x in whole.items()
    }
    serialize_file(specs, path, metadata)
