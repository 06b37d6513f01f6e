"""From a path or a hub name to a checkpoint."""

import os

from sash.checkpoint.gguf.checkpoint import GgufCheckpoint
from sash.checkpoint.gguf.files import find_gguf
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.safetensors import SafetensorsCheckpoint
from sash.checkpoint.source import Source


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    name = os.fspath(model)
    if found := find_gguf(name, revision):
        return GgufCheckpoint(name, *found)
    return SafetensorsCheckpoint(Source(name, revision))
