"""Reads a checkpoint's tensors by name, and tracks which were never read."""

import hashlib
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from sash.checkpoint.interface import TensorIndex
from sash.errors import SashError
from sash.formats import FORMATS, is_quantized
from sash.kernels.arrays import HostArray, to_float32
from sash.tensor_file import MappedTensors


class Tensors:
    def __init__(self, files: Mapping[Path, TensorIndex], ignored: str) -> None:
        self._files: dict[str, MappedTensors] = {}
        matrix_formats = set()
        self._stamps = {path: _size_and_mtime(path) for path in files}
        # Changes if any file does. Unlike the time of modification, no program can set the ctime.
        self.identity = repr(
            [(s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files)]
        ).encode()
        for path, index in files.items():
            file = MappedTensors(path, index)
            for name, (format, shape, _) in index.items():
                if re.search(ignored, name):
                    continue
                is_mxfp4 = format == "uint8" and name.endswith(("_blocks", "_scales"))
                is_token_ids = format == "int64" and name.endswith(".token_ordering")
                if format not in FORMATS and not (is_mxfp4 or is_token_ids):
                    raise SashError(
                        f"{name} is stored as {format}; Sash reads float32, bfloat16 and float16"
                    )
                if is_quantized(format) and (len(shape) == 1 or name.endswith(".bias")):
                    raise SashError(f"{name} is stored as {format}, which is only for matrices")
                self._files[name] = file
                if len(shape) > 1 and not is_mxfp4:
                    matrix_formats.add(format)
        self._unread = set(self._files)
        # Of floats, the narrowest type that holds every matrix exactly.
        self.dtype = matrix_formats.pop() if len(matrix_formats) == 1 else "float32"

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def format(self, name: str) -> str:
        return self._file_of(name).tensors[name].format

    def vector(self, name: str, size: int) -> HostArray:
        return to_float32(self.part(name, (size,), slice(None)))

    def part(self, name: str, shape: tuple[int, ...], rows: slice) -> HostArray:
        """A slice along the first axis, as a view of the file. Quantized rows are bytes."""
        if (stored := self._file_of(name).tensors[name].shape) != shape:
            raise SashError(
                f"{name} has the shape {list(stored)}, but the config implies {list(shape)}"
            )
        self._unread.discard(name)
        return self._files[name].read(name, rows)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 digest of the weight files. Computing it reads them again."""
        digest = hashlib.sha256()
        for path, stamp in self._stamps.items():
            if not path.is_file() or _size_and_mtime(path) != stamp:
                raise SashError(f"{path} has changed since the model was loaded; load it again")
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def finish(self) -> None:
        """Lets go of the files, and refuses them if any tensor was never read."""
        if self._unread:
            raise SashError(
                f"the checkpoint has {len(self._unread)} tensors that its config does not account "
                f"for, such as {min(self._unread)}"
            )
        self._files.clear()

    def _file_of(self, name: str) -> MappedTensors:
        if name not in self._files:
            raise SashError(f"the checkpoint lacks the tensor {name}")
        return self._files[name]


def _size_and_mtime(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
