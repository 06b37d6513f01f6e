"""Reads a checkpoint's tensors by name, and tracks which were never read."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from sash.checkpoint.interface import TensorIndex
from sash.checkpoint.zeros import check_written
from sash.errors import SashError
from sash.files.mapped_file import stamp_of
from sash.files.row_reader import RowReader
from sash.files.tensor_file import MappedTensors
from sash.kernels.arrays import HostArray, to_float32
from sash.kernels.formats import FORMATS, is_quantized
from sash.system import progress


class Tensors:
    def __init__(self, files: Mapping[Path, TensorIndex], ignored: str) -> None:
        self._files: dict[str, MappedTensors] = {}
        formats = self.matrix_formats = set[str]()
        self._mapped = [MappedTensors(path, index) for path, index in files.items()]
        self._stamps = {file.path: file.stamp for file in self._mapped}
        self.identity = repr([tuple(stamp or ()) for stamp in self._stamps.values()]).encode()
        for file in self._mapped:
            for name, (format, shape, _) in file.tensors.items():
                if re.search(ignored, name):
                    continue
                is_mxfp4 = format == "uint8" and name.endswith(("_blocks", "_scales"))
                if format not in FORMATS and not is_mxfp4:
                    raise SashError(
                        f"{name} is stored as {format}; Sash reads float32, bfloat16 and float16"
                    )
                if is_quantized(format) and (len(shape) == 1 or name.endswith(".bias")):
                    raise SashError(f"{name} is stored as {format}, which is only for matrices")
                self._files[name] = file
                if len(shape) > 1 and not is_mxfp4:
                    formats.add(format)
        self._unread = set(self._files)
        # Of floats, the narrowest type that holds every matrix exactly.
        self.dtype = min(formats) if len(formats) == 1 else "float32"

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
        progress.report("Reading", len(self._files) - len(self._unread), len(self._files))
        return self._files[name].read(name, rows)

    def row_reader(self, name: str, shape: tuple[int, int]) -> RowReader:
        """Unlike `part`, it works after `reading` too."""
        self.part(name, shape, slice(0))
        return RowReader(self._files[name], name)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 digest of the weight files. Computing it reads them again."""
        digest = hashlib.sha256()
        for path, stamp in self._stamps.items():
            if stamp_of(path) == stamp:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            if stamp_of(path) != stamp:
                raise SashError(f"{path} has changed since the model was loaded; load it again")
        return digest.hexdigest()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For a block that reads every tensor. Then it checks the files, and lets go of them."""
        with ExitStack() as unchanged:
            for file in self._mapped:
                unchanged.enter_context(file)
            yield
            for file in self._mapped:  # now that the system has them cached
                check_written(file.path, file.tensors)
        if self._unread:
            raise SashError(
                f"the checkpoint has {len(self._unread)} tensors that its config does not account "
                f"for, such as {min(self._unread)}"
            )
        self._files, self._mapped = {}, []

    def _file_of(self, name: str) -> MappedTensors:
        if name not in self._files:
            raise SashError(f"the checkpoint lacks the tensor {name}")
        return self._files[name]
