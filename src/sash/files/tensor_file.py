"""Files of tensors as NumPy arrays.

The safetensors library checks and writes its files. It cannot give NumPy a bfloat16 tensor, nor a
view without a copy, so the views are made here from the header's offsets.
"""

import json
import math
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import TensorSpec, safe_open, serialize_file

from sash.files.mapped_file import MappedFile
from sash.kernels.arrays import HostArray, dtype_of, numpy_dtype
from sash.kernels.formats import FORMATS, StoredTensor, is_quantized
from sash.system import machine

DTYPES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "I64": "int64",
    "I8": "int8",
    "U8": "uint8",
}


class MappedTensors(MappedFile):
    """A file of tensors at known places. It is open for as long as it or a view is alive."""

    def __init__(self, path: Path, tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__(path)
        self.tensors = tensors

    def read(self, name: str, rows: slice = slice(None)) -> HostArray:
        """Consecutive rows, as a read-only view. Its pages leave memory when it is dropped."""
        format, shape, offset = self.tensors[name]
        if is_quantized(format):
            format, shape = "uint8", (*shape[:-1], FORMATS[format].bytes_of(shape[-1]))
        dtype, row = numpy_dtype(format), math.prod(shape[1:])
        first, last, _ = rows.indices(shape[0] if shape else 1)
        offset += first * row * dtype.itemsize
        view = np.frombuffer(self.mapping, dtype, (last - first) * row, offset)
        if view.size:
            weakref.finalize(view, machine.drop_pages, self.mapping, offset, offset + view.nbytes)
        return view.reshape(last - first, *shape[1:])


class TensorFile(MappedTensors):
    """A safetensors file. Raises `SafetensorError` or `OSError`."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, framework="numpy"):
            super().__init__(path, {})
        with self:
            start = 8 + int.from_bytes(self.mapping[:8], "little")
            header = json.loads(self.mapping[8:start])
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.tensors = {
            name: StoredTensor(
                DTYPES.get(entry["dtype"], entry["dtype"]),
                tuple(entry["shape"]),
                start + entry["data_offsets"][0],
            )
            for name, entry in header.items()
        }


def write_tensors(path: Path, tensors: Mapping[str, HostArray], metadata: dict[str, str]) -> None:
    whole = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    specs = {
        name: TensorSpec(
            dtype=dtype_of(x), shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, x in whole.items()
    }
    serialize_file(specs, path, metadata)
