"""The keys that all architectures share, read as llama.cpp reads them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sash.checkpoint.gguf.header import Header
from sash.checkpoint.gguf.metadata import PackedList
from sash.checkpoint.interface import GLOBAL, LOCAL, MAX_LAYERS
from sash.errors import SashError, whole_number

_YARN_KEYS: dict[str, tuple[str, type[object]]] = {
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_truncate": ("truncate", bool),
}


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp reads an architecture's keys, and how its tensors are stored."""

    config: Callable[["Keys"], dict[str, Any]]  # what is particular to it, with the model_type
    period: int = 0  # of the layer pattern; 0 if every layer takes the window, if there is one
    global_first: bool = False  # in each period; otherwise the last layer is global
    scales_local_rope: bool = True
    pairs_neighbours: bool = False  # query and key rows were permuted for it
    is_drafter: bool = False  # so all its layers are of the kind that drafts
    is_encoder: bool = False
    names: Mapping[str, str] | None = None  # by role, where they are not the usual ones


class Keys:
    """The keys under the architecture's name."""

    def __init__(self, header: Header, name: str, architecture: Architecture) -> None:
        self.metadata, self.tensors = header
        self._prefix, self._architecture = f"{name}.", architecture
        blocks = whole_number(f"{name}.block_count", self.get("block_count", int), 1, MAX_LAYERS)
        # Layers that draft further tokens come last, and do not affect the model's own.
        drafters = self.get("nextn_predict_layers", int, 0)
        drafters = 0 if architecture.is_drafter else drafters
        self.layers = blocks - whole_number(f"{name}.nextn_predict_layers", drafters, 0, blocks - 1)
        self._blocks = blocks

    def get[T, D](self, key: str, kind: type[T], default: D = None) -> T | D:  # type: ignore[assignment]
        return self.metadata.get(self._prefix + key, kind, default)

    def require[T](self, key: str, kind: type[T]) -> T:
        return self.metadata.require(self._prefix + key, kind)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count, which may be stored once or for each layer."""
        if (listed := self._listed(key, int)) is not None:
            return listed
        return [self.get(key, int, default) or self.require(key, int)] * self.layers

    def uniform(self, key: str, default: int | None = None) -> int:
        first, *others = self.by_layer(key, default)
        if any(other != first for other in others):
            raise SashError(f"{self._prefix}{key} must be the same in every layer")
        return first

    def expect(self, key: str, value: float | bool) -> None:
        """Refuses any other value, if the key is there."""
        if (stated := self.get(key, type(value), value)) != value:
            raise SashError(f"{self._prefix}{key}={stated} is not supported")

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.tensors:
            raise SashError(f"the tensor {tensor} is missing")
        return self.tensors[tensor].shape

    def head_size(self, suffix: str = "") -> int:
        heads = whole_number("head_count", self.by_layer("attention.head_count")[0], 1)
        usual = self.head_size() if suffix else self.require("embedding_length", int) // heads
        size = self.get(f"attention.key_length{suffix}", int, usual)
        self.expect(f"attention.value_length{suffix}", size)
        return whole_number(f"{self._prefix}attention.key_length{suffix}", size, 1)

    def window(self) -> int | None:
        return self.get("attention.sliding_window", int) or None

    def layer_types(self, window: int | None) -> list[str]:
        key, architecture = "attention.sliding_window_pattern", self._architecture
        if (local := self._listed(key, bool)) is None:
            period = self.get(key, int, architecture.period)
            place = 0 if architecture.global_first else period - 1
            local = [not period or index % period != place for index in range(self.layers)]
        return [LOCAL if is_local and window else GLOBAL for is_local in local]

    def rope(self) -> dict[str, Any]:
        """transformers' parameters, for each layer type."""
        architecture, theta = self._architecture, self.get("rope.freq_base", float, 1e4)
        scaling, blocks = self._scaling(), {}
        thetas = {GLOBAL: theta}
        thetas[LOCAL] = self.get("rope.freq_base_swa", float, theta)
        for kind, suffix in ((GLOBAL, ""), (LOCAL, "_swa")):
            size = self.head_size(suffix)
            usual = (
                self.get("rope.dimension_count", int, size) if size == self.head_size() else size
            )
            rotated = self.get(f"rope.dimension_count{suffix}", int, usual)
            scales = kind == GLOBAL or architecture.scales_local_rope
            blocks[kind] = {"rope_theta": thetas[kind], **(scaling if scales else {})}
            if rotated != size:  # a quarter more, so that the product does not round down
                blocks[kind]["partial_rotary_factor"] = (rotated + 0.25) / size
        return blocks

    def _scaling(self) -> dict[str, Any]:
        kind = self.get("rope.scaling.type", str, "linear")
        factor = self.get("rope.scaling.factor", float, self.get("rope.scale_linear", float, 0))
        length = self.get("rope.scaling.original_context_length", int)
        self.get("rope.scaling.finetuned", bool)  # only a remark
        yarn: dict[str, Any] = {
            name: value
            for key, (name, value_type) in _YARN_KEYS.items()
            if (value := self.get(f"rope.scaling.{key}", value_type)) is not None
        }
        if multiplier := self.get("rope.scaling.yarn_log_multiplier", float):
            yarn |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        if "rope_factors_long.weight" in self.tensors or kind == "longrope":
            self.get("rope.scaling.attn_factor", float)
            return {"rope_type": "longrope"}
        self.expect("rope.scaling.attn_factor", 1.0)
        self.expect("rope.scaling.yarn_ext_factor", 1.0)
        if kind == "none" or not factor:
            return {}
        if kind != "yarn":
            return {"rope_type": kind, "factor": factor}
        length = length or self.require("context_length", int)
        return yarn | {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": length,
        }

    def _listed[T](self, key: str, kind: type[T]) -> list[T] | None:
        if not isinstance(value := self.metadata.raw(self._prefix + key), PackedList):
            return None
        if not self.layers <= value.count <= self._blocks:
            raise SashError(
                f"{self._prefix}{key} has {value.count} entries, for {self.layers} layers"
            )
        return (self.metadata.items(self._prefix + key, kind) or [])[: self.layers]
