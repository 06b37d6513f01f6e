"""A GGUF file, or its splits, as a checkpoint. Only headers are read until weights are wanted."""

import math
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from sash.checkpoint.gguf.architectures import ASSISTANT
from sash.checkpoint.gguf.config import read_config
from sash.checkpoint.gguf.converters import corrected
from sash.checkpoint.gguf.files import open_header, split_names
from sash.checkpoint.gguf.generation import generation_config
from sash.checkpoint.gguf.header import Header
from sash.checkpoint.gguf.kinds import other_kind
from sash.checkpoint.gguf.projector import decoder_of, tower_beside
from sash.checkpoint.interface import Checkpoint, TensorIndex
from sash.checkpoint.source import Source
from sash.errors import SashError, prefixed_errors
from sash.kernels.formats import StoredTensor, is_quantized


class GgufCheckpoint(Checkpoint):
    header: Header

    def __init__(self, name: str, source: Source, filename: str) -> None:
        self.name, self.source = name, source
        filenames = split_names(filename)
        self._splits = {file: open_header(source, file) for file in filenames}
        with prefixed_errors(f"in {filenames[0]}, "):
            self.header = corrected(_joined([header for header, _ in self._splits.values()]))
            is_assistant = self.header.metadata.get("general.architecture", str, "") == ASSISTANT
            if not is_assistant and (kind := other_kind(self.header)):
                raise SashError(f"there is no model but {kind}")
            self.config = read_config(self.header)
        self.find_tower = partial(tower_beside, source, filenames[0], decoder_of(self.config))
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
        for header, download in self._splits.values():
            files[download()] = dict(islice(tensors, len(header.tensors)))
        return files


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
