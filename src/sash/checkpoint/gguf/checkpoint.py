"""A GGUF file, or its splits, as a checkpoint. Only headers are read until weights are wanted."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from sash.checkpoint.gguf.architectures import ASSISTANT
from sash.checkpoint.gguf.config import read_config
from sash.checkpoint.gguf.converters import corrected
from sash.checkpoint.gguf.files import split_names
from sash.checkpoint.gguf.generation import generation_config
from sash.checkpoint.gguf.header import Header, NeedsMore, parse_header
from sash.checkpoint.gguf.kinds import other_kind, read_header
from sash.checkpoint.interface import Checkpoint, TensorIndex
from sash.checkpoint.source import Source
from sash.errors import SashError, prefixed_errors
from sash.files.mapped_file import stamp_of
from sash.kernels.formats import StoredTensor, is_quantized

_FIRST_BYTES = 1 << 20  # of a download, before a first try at its header


class GgufCheckpoint(Checkpoint):
    header: Header

    def __init__(self, name: str, source: Source, filename: str) -> None:
        self.name, self.source = name, source
        filenames = split_names(filename)
        self._splits = {file: self._read_header(file) for file in filenames}
        with prefixed_errors(f"in {filenames[0]}, "):
            self.header = corrected(_joined([header for header, _ in self._splits.values()]))
            is_assistant = self.header.metadata.get("general.architecture", str, "") == ASSISTANT
            if not is_assistant and (kind := other_kind(self.header)):
                raise SashError(f"there is no model but {kind}")
            self.config = read_config(self.header)
        elements = Counter[str]()
        for format, shape, _ in self.header.tensors.values():
            elements[format] += math.prod(shape)
        # The converter keeps norms and routers in float32, whatever the rest is.
        self.dtype = (
            "bfloat16" if any(map(is_quantized, elements)) else elements.most_common()[0][0]
        )

    def generation_config(self) -> dict[str, Any]:
        with prefixed_errors(f"in {self.name}, "):
            return generation_config(self.header.metadata)

    def tensor_files(self) -> dict[Path, TensorIndex]:
        files: dict[Path, TensorIndex] = {}
        tensors = iter(self.header.tensors.items())  # under their corrected names
        for filename, (header, is_unchanged) in self._splits.items():
            if (path := self.source.find(filename)) is None or not is_unchanged(path):
                raise SashError(f"{filename} has changed since its header was read")
            files[path] = dict(islice(tensors, len(header.tensors)))
        return files

    def _read_header(self, filename: str) -> tuple[Header, Callable[[Path], bool]]:
        """With a test of whether a file is still the one that has this header."""
        path = self.source.folder / filename
        with prefixed_errors(f"cannot load {filename}: "):
            if path.is_file():
                stamp = stamp_of(path)
                return read_header(path), lambda path: stamp_of(path) == stamp
            if not self.source.is_remote or (size := self.source.size_of(filename)) is None:
                raise SashError(f"this split of {self.name} is missing")
            start, wanted = bytearray(), _FIRST_BYTES
            with closing(self.source.stream(filename)) as chunks:
                for chunk in chunks:
                    start += chunk
                    if len(start) >= min(wanted, size):
                        try:
                            header = parse_header(bytes(start), size)
                            return header, lambda path: path.stat().st_size == size
                        except NeedsMore:
                            wanted = 2 * len(start)
            raise SashError(f"the hub sent {len(start):,} of its {size:,} bytes")


def _joined(splits: list[Header]) -> Header:
    metadata, tensors = splits[0].metadata, dict[str, StoredTensor]()
    if (count := metadata.get("split.count", int, 1) or 1) != len(splits):
        raise SashError(
            f"split.count is {count}, but the file's name stands for {len(splits)}; "
            f"splits must be named NAME-00001-of-{count:05}.gguf and so on"
        )
    for index, split in enumerate(splits):
        repeated = tensors.keys() & split.tensors.keys()
        if repeated or split.metadata.get("split.no", int, 0) != index:
            raise SashError(f"split {index + 1} is a copy of another, or of another model")
        tensors |= split.tensors
    if (stated := metadata.get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise SashError(f"split.tensors.count is {stated}, but the splits hold {len(tensors)}")
    return Header(metadata, tensors)
