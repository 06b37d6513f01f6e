"""What a stored model gives, whatever its file format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sash.checkpoint.gguf.header import Header
from sash.checkpoint.source import Source
from sash.checkpoint.tower import TowerFinder
from sash.kernels.formats import StoredTensor

LOCAL, GLOBAL = "sliding_attention", "full_attention"  # a config's layer types
MAX_LAYERS = 4096  # a config and a spec hold a record for each

TensorIndex = Mapping[str, StoredTensor]


class Preset(NamedTuple):
    """What a store keeps beside a model, as Ollama does of a Modelfile."""

    options: Mapping[str, Any] = {}  # a request's own replace them
    system: str = ""  # for a conversation that has no system message
    messages: Sequence[Mapping[str, Any]] = ()  # which come before every conversation's


class Checkpoint(ABC):
    """Making one downloads no weights."""

    name: str
    source: Source
    config: dict[str, Any]  # as transformers spells it
    dtype: str | None = None  # for `auto`, if it is known without the weights
    header: Header | None = None  # of a GGUF file, with the tensors of all its splits
    preset = Preset()
    find_tower: TowerFinder

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """As transformers spells it."""

    @abstractmethod
    def tensor_files(self) -> dict[Path, TensorIndex]:
        """Downloads the weights. Call it last: `Source` takes them as the sign of a whole model."""
