"""A model's architecture and weight names, in a form common to all families."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

from sash.errors import SashError
from sash.kernels.interface import QUANT_BITS, Activation
from sash.topology import KeyShape, Topology
from sash.window import Window

MAX_SIZE = 2**31 - 1  # of any count in a config, since the kernels index with 32 bits
MAX_LAYERS = 4096  # a spec holds a record for each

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
    "sinks",
    # A mixture of experts, in place of the MLP or beside it.
    "router",
    "router_gain",
    "expert_gains",
    "before_experts",
    "expert_gate",
    "expert_up",
    "expert_down",
    "after_experts",
    "after_both",
    # Gemma 4's second, small MLP, whose hidden values are multiplied by the per-layer embedding.
    "input_up",
    "input_down",
    "after_input",
    "output_gain",
]


@dataclass(frozen=True)
class LayerSpec:
    window: Window
    heads: int
    key_heads: int
    head_size: int
    frequencies: tuple[float, ...]  # RoPE, in radians per position; empty without RoPE
    scale: float
    softcap: float | None
    mlp_size: int
    kv_source: int  # the layer whose KV cache this one reads: usually itself
    # The checkpoint's index for each feature of a query or key head; empty if unpermuted.
    # The kernels rotate feature i with i + head_size / 2, so other pairings are permuted to that.
    feature_order: tuple[int, ...] = ()
    values_from_keys: bool = False  # both come from the key projection


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    top: int
    size: int
    # "separate": a module for each expert. "stacked": [experts, outputs, inputs], the gates above
    # the ups. "interleaved": [experts, inputs, outputs], gates and ups in turn, with biases.
    layout: Literal["separate", "stacked", "interleaved"]
    mxfp4: bool = False  # interleaved, but as [experts, outputs, groups] of codes and scales


@dataclass(frozen=True)
class LayerInputs:
    """Per-layer embeddings: a table's row, plus a normalised projection of the token embedding."""

    size: int
    table: str
    projection: str
    norm: str


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    centered: bool = False  # LayerNorm; otherwise RMSNorm
    biased: bool = False
    gain_offset: float = 0.0
    across_heads: bool = False  # the norms of queries and keys span the whole projection
    of_values: bool = False  # values are normalised too, without a learned weight


@dataclass(frozen=True)
class WeightNames:
    """Where the checkpoint keeps each part. A layer has the parts that `roles` names.

    Matrices that share a name are stacked: query, key, value; or gate, up.
    """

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
    logit_scale: float = 1.0
    parallel: bool = False  # the MLP reads the layer's input, and not the attention's output
    experts: ExpertSpec | None = None
    layer_inputs: LayerInputs | None = None
    quant_type: Literal["int8", "int4"] | None = None  # of the weight matrices
    int8_cache: bool = False
    # The requested changes that make it differ from the published model.
    lossy: tuple[str, ...] = ()

    @cached_property
    def topology(self) -> Topology:
        return Topology(
            tuple(
                KeyShape(layer.window, layer.key_heads, layer.head_size) for layer in self.layers
            ),
            tuple(layer.kv_source for layer in self.layers),
        )

    def streaming(self, window: Window) -> "ModelSpec":
        """A lossy variant whose global layers see only `window`, as in StreamingLLM."""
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
            replace(layer, window=window) if layer.window.is_global else layer
            for layer in self.layers
        )
        lossy = (*self.lossy, f"streaming {window.first}+{window.size}")
        return replace(self, layers=tuple(layers), lossy=lossy)

    def with_layout(self, window: int | None, pattern: str | None) -> "ModelSpec":
        """A lossy variant with other windows. Layers keep everything else, including their RoPE."""
        topology = self.topology.with_layout(window, pattern)
        if topology == self.topology:
            return self
        windows = [shape.window for shape in topology.shapes]
        layers = tuple(
            replace(layer, window=new) for layer, new in zip(self.layers, windows, strict=True)
        )
        change = "layout " + "".join("G" if new.is_global else "L" for new in windows)
        if topology.local_window:
            change += f" with a window of {topology.local_window}"
        return replace(self, layers=layers, lossy=(*self.lossy, change))

    def quantized(self, weights: str | None, cache: str | None) -> "ModelSpec":
        """A lossy variant with quantized weights or KV cache. None leaves that part as it is."""
        if weights not in (None, "int8", "int4"):
            raise SashError(f"quantize must be int8 or int4, not {weights!r}")
        if cache not in (None, "int8"):
            raise SashError(f"kv_dtype must be int8, or None for the model's dtype, not {cache!r}")
        lossy = [
            f"{dtype} {what}" for dtype, what in ((weights, "weights"), (cache, "cache")) if dtype
        ]
        quant_type = cast(Literal["int8", "int4"] | None, weights)
        return replace(
            self, quant_type=quant_type, int8_cache=bool(cache), lossy=(*self.lossy, *lossy)
        )

    def layer_weights(self, index: int) -> tuple[int, int]:
        """The layer's weight multiply-adds for each query row, and for each row that writes KV."""
        layer, matrices = self.layers[index], 3 if "gate" in self.names.roles else 2
        queries = 2 * layer.heads * layer.head_size + matrices * layer.mlp_size
        if self.experts:
            queries += self.experts.count + 3 * self.experts.top * self.experts.size
        if self.layer_inputs:
            queries += 3 * self.layer_inputs.size
        keys = 2 * layer.key_heads * layer.head_size if layer.kv_source == index else 0
        return queries * self.hidden_size, keys * self.hidden_size

    @property
    def active_weights(self) -> int:
        """The matrix elements that one decoded token is multiplied by."""
        layers = sum(sum(self.layer_weights(index)) for index in range(len(self.layers)))
        return layers + self.vocabulary * self.hidden_size

    def weight_bytes(self, element_bytes: int, packed: bool = True, active: bool = False) -> int:
        """The size of all matrices or, if `active`, of those that one token reads.

        MXFP4 experts count at their stored size if `packed`, and otherwise like the other matrices.
        """
        layers, hidden, experts = len(self.layers), self.hidden_size, self.experts
        quantized, plain, mxfp4 = self.active_weights, 0, 0
        if experts:
            each, plain = 3 * experts.size * hidden * layers, experts.count * hidden * layers
            held = each * (experts.top if active else experts.count)
            mxfp4 = held if experts.mxfp4 and packed else 0
            quantized += held - mxfp4 - plain - each * experts.top
        if not active:
            plain += self.positions * hidden if self.names.positions else 0
            quantized += 0 if self.tied else self.vocabulary * hidden
            quantized += (
                self.vocabulary * layers * self.layer_inputs.size if self.layer_inputs else 0
            )
        bits = QUANT_BITS[self.quant_type] if self.quant_type else 8 * element_bytes
        return plain * element_bytes + int(quantized * bits + mxfp4 * QUANT_BITS["mxfp4"]) // 8

    @cached_property
    def max_length(self) -> int | None:
        return self.topology.max_length(self.positions, learned=self.names.positions is not None)
