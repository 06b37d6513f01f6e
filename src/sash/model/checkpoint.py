"""Reads tensors from safetensors files, sharded or not, and tracks which were never read."""

import hashlib
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sash.errors import SashError
from sash.model.source import WEIGHTS, WEIGHTS_INDEX, Source

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Checkpoint:
    def __init__(self, source: Source, ignored: str) -> None:
        self._paths: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        matrix_dtypes = set()
        self._stamps = {path: _size_and_mtime(path) for path in _weight_files(source)}
        for path in self._stamps:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if re.search(ignored, name):
                        continue
                    view = file.get_slice(name)
                    is_mxfp4 = view.get_dtype() == "U8" and name.endswith(("_blocks", "_scales"))
                    if view.get_dtype() not in _DTYPES and not is_mxfp4:
                        raise SashError(
                            f"{name} is stored as {view.get_dtype()}; "
                            f"Sash reads {', '.join(_DTYPES)}"
                        )
                    self._paths[name], self._shapes[name] = path, tuple(view.get_shape())
                    if len(self._shapes[name]) > 1 and not is_mxfp4:
                        matrix_dtypes.add(_DTYPES[view.get_dtype()])
        self._unread = set(self._paths)
        # The narrowest type that holds every matrix exactly.
        self.dtype = matrix_dtypes.pop() if len(matrix_dtypes) == 1 else torch.float32

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def vector(self, name: str, size: int) -> Tensor:
        with _open(self._check_and_mark_read(name, (size,))) as file:
            vector: Tensor = file.get_tensor(name)
            return vector.to(torch.float32, copy=True)

    def part(self, name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        """A slice along the first axis.

        Each call maps the file anew, so that its pages leave this process's memory as soon as the
        slice is dropped.
        """
        with _open(self._check_and_mark_read(name, shape)) as file:
            part: Tensor = file.get_slice(name)[rows]
            return part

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

    def check_all_read(self) -> None:
        if self._unread:
            raise SashError(
                f"the checkpoint has {len(self._unread)} tensors that its config does not account "
                f"for, such as {min(self._unread)}"
            )

    def _check_and_mark_read(self, name: str, shape: tuple[int, ...]) -> Path:
        if name not in self._paths:
            raise SashError(f"the checkpoint lacks the tensor {name}")
        if self._shapes[name] != shape:
            raise SashError(
                f"{name} has the shape {list(self._shapes[name])}, "
                f"but the config implies {list(shape)}"
            )
        self._unread.discard(name)
        return self._paths[name]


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


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise SashError(f"{path} is truncated or is not a safetensors file: {error}") from error
