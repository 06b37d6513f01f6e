"""A model as transformers saves it: `config.json` and safetensors files, sharded or not."""

from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError

from sash.checkpoint.interface import Checkpoint, TensorIndex
from sash.checkpoint.source import CONFIG, WEIGHTS, WEIGHTS_INDEX, Source
from sash.checkpoint.tower import StoredTower, tower_tensors
from sash.errors import SashError
from sash.files.tensor_file import TensorFile

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, source: Source) -> None:
        source.use_snapshot_with_config()
        self.name, self.source, self.config = source.name, source, source.read_json(CONFIG) or {}
        self.find_tower = partial(_tower, source, self.config)

    def generation_config(self) -> dict[str, Any]:
        # Checkpoints from before generation_config.json keep the same keys in their config.
        return self.source.read_json("generation_config.json") or self.config

    def tensor_files(self) -> dict[Path, TensorIndex]:
        return {path: tensor_index(path) for path in _weight_files(self.source)}


def _tower(source: Source, config: dict[str, Any]) -> StoredTower | None:
    if config.get("model_type") not in ("gemma3", "gemma4", "gemma4_unified"):
        return None
    files: dict[Path, TensorIndex] = {
        path: tower_tensors(tensor_index(path)) for path in _weight_files(source)
    }
    if not any("v.patch_embd.weight" in index for index in files.values()):
        return None  # as in a fine-tune that was saved without it
    processor = (source.read_json("processor_config.json") or {}).get("image_processor")
    if not isinstance(processor, dict):
        processor = source.read_json("preprocessor_config.json") or {}
    stated = {key: value for key, value in processor.items() if value is not None}
    return StoredTower(config, stated, lambda: files, is_gguf=False, is_own=True)


def _weight_files(source: Source) -> list[Path]:
    if single := source.find(WEIGHTS):
        return [single]
    if (index := source.read_json(WEIGHTS_INDEX)) is None:
        if any(source.has(name) for name in _PICKLES):
            raise SashError(
                f"{source.name} has only pickled weights (pytorch_model.bin), which can run code "
                "when loaded; convert them to safetensors"
            )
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


def tensor_index(path: Path) -> TensorIndex:
    """With today's names for the gains and biases of the first BERT's norms."""
    try:
        return {
            name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): tensor
            for name, tensor in TensorFile(path).tensors.items()
        }
    except (SafetensorError, OSError) as error:
        raise SashError(f"{path} is truncated or is not a safetensors file: {error}") from error
