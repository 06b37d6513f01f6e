"""What a family says about a model. The decoder reads only this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from sash.errors import SashError
from sash.kernels.interface import Activation
from sash.topology import KeyShape, Topology
from sash.window import Window

Role = Literal[
    "before_attention",
    "query",
    "key",
    "value",
    "query_norm",
    "key_norm",
    "output",
    "after_attention",
    "before_mlp",
    "gate",
    "up",
    "down",
    "after_mlp",
]


@dataclass(frozen=True)
class LayerSpec:
    window: Window
    heads: int
    key_heads: int
    head_size: int
    frequencies: tuple[float, ...]  # rotary, in radians a position; empty for none
    scale: float
    softcap: float | None
    mlp_size: int
    keys_from: int  # the layer whose keys this one reads: usually itself


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    centered: bool = False  # LayerNorm, with a bias; otherwise RMSNorm
    gain_offset: float = 0.0


@dataclass(frozen=True)
class WeightNames:
    """Where the checkpoint keeps each part. A layer has the parts that `roles` names."""

    bodies: tuple[str, ...]  # the prefixes under which checkpoints keep the decoder
    embedding: str
    final_norm: str
    layer: str  # with {} for its index
    roles: Mapping[Role, str]
    biased: frozenset[Role] = frozenset()
    positions: str | None = None  # learned, in place of rotary
    heads: tuple[str, ...] = ("lm_head",)
    ignored: str = r"\.rotary_emb\.inv_freq$"  # matches tensors that do not affect text


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    hidden_size: int
    positions: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    activation: Activation
    tied: bool
    names: WeightNames
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    lossy: tuple[str, ...] = ()  # each way in which it differs from the published model, on request

    @cached_property
    def topology(self) -> Topology:
        return Topology(
            tuple(
                KeyShape(layer.window, layer.key_heads, layer.head_size) for layer in self.layers
            ),
            tuple(layer.keys_from for layer in self.layers),
        )

    def streaming(self, window: Window) -> "ModelSpec":
        """Another model: its global layers see only this window, as in StreamingLLM."""
        if not isinstance(window, Window) or not window.rolls:
            raise SashError(f"streaming must be a Window with only a size and first, not {window}")
        if self.names.positions is not None:
            raise SashError("streaming needs rotary positions, and this model's are learned")
        if self.max_length is None:
            raise SashError("this model has only local layers, so it runs without end as it is")
        if window.first + window.size > self.positions:
            raise SashError(
                f"streaming cannot keep more than the model's {self.positions:,} positions"
            )
        layers = (
            replace(own, window=window) if own.window.is_global else own for own in self.layers
        )
        lossy = (*self.lossy, f"streaming {window.first}+{window.size}")
        return replace(self, layers=tuple(layers), lossy=lossy)

    def layer_weights(self, index: int) -> tuple[int, int]:
        """The matrix elements that a row of queries is multiplied by, and a row of keys."""
        layer, matrices = self.layers[index], 3 if "gate" in self.names.roles else 2
        queries = 2 * layer.heads * layer.head_size + matrices * layer.mlp_size
        keys = 2 * layer.key_heads * layer.head_size if layer.keys_from == index else 0
        return queries * self.hidden_size, keys * self.hidden_size

    @property
    def weights(self) -> int:
        """The elements of all the matrices."""
        embedded = self.vocabulary * (1 if self.tied else 2)
        embedded += self.positions if self.names.positions else 0
        layers = sum(sum(self.layer_weights(index)) for index in range(len(self.layers)))
        return layers + embedded * self.hidden_size

    @cached_property
    def max_length(self) -> int | None:
        """None if every layer is local and rotary: no query then meets an untrained distance."""
        endless = self.names.positions is None and self.topology.receptive_field is not None
        return None if endless else self.positions
