"""Reads tensors from safetensors files, sharded or not, and tracks which were never read."""

import hashlib
import re
from functools import cached_property
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError

from sash.errors import SashError
from sash.kernels.arrays import HostArray, to_float32
from sash.model.source import WEIGHTS, WEIGHTS_INDEX, Source
from sash.tensor_file import DTYPES, TensorFile

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOAT_CODES = ("F32", "BF16", "F16")


class Checkpoint:
    def __init__(self, source: Source, ignored: str) -> None:
        self._files: dict[str, TensorFile] = {}
        matrix_dtypes = set()
        self._stamps = {path: _size_and_mtime(path) for path in _weight_files(source)}
        for file in map(_open, self._stamps):
            for name, (code, shape, _) in file.tensors.items():
                if re.search(ignored, name):
                    continue
                is_mxfp4 = code == "U8" and name.endswith(("_blocks", "_scales"))
                if code not in _FLOAT_CODES and not is_mxfp4:
                    raise SashError(
                        f"{name} is stored as {code}; Sash reads {', '.join(_FLOAT_CODES)}"
                    )
                self._files[name] = file
                if len(shape) > 1 and not is_mxfp4:
                    matrix_dtypes.add(DTYPES[code])
        self._unread = set(self._files)
        # The narrowest type that holds every matrix exactly.
        self.dtype = matrix_dtypes.pop() if len(matrix_dtypes) == 1 else "float32"

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def vector(self, name: str, size: int) -> HostArray:
        return to_float32(self.part(name, (size,), slice(None)))

    def part(self, name: str, shape: tuple[int, ...], rows: slice) -> HostArray:
        """A slice along the first axis, as a view of the file."""
        if name not in self._files:
            raise SashError(f"the checkpoint lacks the tensor {name}")
        if (stored := self._files[name].tensors[name].shape) != shape:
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


def _weight_files(source: Source) -> list[Path]:
    if single := source.find(WEIGHTS):
        return [single]
    if (index := source.read_json(WEIGHTS_INDEX)) is None:
        if any(source.has(name) for name in _PICKLES):
            raise SashError(
                f"{source.name} has only pickled weights (pytorch_model.bin), which can run code "
                "when loaded; convert them to safetensors"
            )
        source.refuse_gguf()
        raise SashError(
            f"no weights were found for {source.name}: neither {WEIGHTS} nor {WEIGHTS_INDEX}"
        )
    if not isinstance(weight_map := index.get("weight_map"), dict):
        raise SashError(f"{WEIGHTS_INDEX} of {source.name} has no weight_map")
    paths = []
    for name in sorted(set(map(str, weight_map.values()))):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise SashError(f"{WEIGHTS_INDEX} names a file outside the model: {name}")
        if (path := source.find(name)) is None:
            raise SashError(f"the weight file {name} of {source.name} is missing")
        paths.append(path)
    return paths


def _size_and_mtime(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _open(path: Path) -> TensorFile:
    try:
        return TensorFile(path)
    except (SafetensorError, OSError) as error:
        raise SashError(f"{path} is truncated or is not a safetensors file: {error}") from error
