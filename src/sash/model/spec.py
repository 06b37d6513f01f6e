"""A model's architecture and weight names, in a form common to all families."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from sash.errors import SashError
from sash.kernels.formats import FORMATS, QUANTIZE_FORMATS, is_quantized
from sash.kernels.program import Activation, GateFunction, QueryGrowth, Routing
from sash.model.encoder.spec import EncoderSpec
from sash.topology import KeyShape, Topology
from sash.window import Window

MAX_SIZE = 2**31 - 1  # of any count in a config, since the kernels index with 32 bits
_PLAIN = "plain"  # in place of a format, for the matrices that `quantize` passes over

Role = Literal[
    "before_attention",
    "query",
    "key",
    "value",
    "query_norm",
    "key_norm",
    "attention_gate",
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
    "selection_bias",
    "expert_gains",
    "before_experts",
    "expert_gate",
    "expert_up",
    "expert_down",
    "after_experts",
    "after_both",
    # The MLP beside the experts, where it has other names than that of a dense layer.
    "shared_gate",
    "shared_up",
    "shared_down",
    # Gemma 4's second, small MLP, whose hidden values are multiplied by the per-layer embedding.
    "input_up",
    "input_down",
    "after_input",
    "output_gain",
    # BERT normalises the residual stream itself, after each addition to it.
    "attention_sum_norm",
    "mlp_sum_norm",
    # The projections for Longformer's global tokens.
    "global_query",
    "global_key",
    "global_value",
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
    mlp_size: int  # 0 if it has only experts
    kv_source: int  # the layer whose KV cache this one reads: usually itself
    # The checkpoint's index for each feature of a query or key head; empty if unpermuted.
    # The kernels rotate feature i with i + head_size / 2, so other pairings are permuted to that.
    feature_order: tuple[int, ...] = ()
    values_from_keys: bool = False  # both come from the key projection
    rotary_gain: float = 1.0  # of the rotated features alone, for which it needs head norms
    dense: bool = False  # it has no experts, though other layers do
    normalizes_input: bool = True  # False if it lacks the others' norm before attention
    # Whether an image's tokens see each other both ways. Stored digests of the repr predate it.
    sees_blocks: bool = field(default=False, repr=False)


class AttentionGate(NamedTuple):
    function: GateFunction
    per_head: bool  # and otherwise per feature


class StoredSize(NamedTuple):
    format: str
    elements: int
    active_elements: int  # those that one token reads
    unloaded_elements: int = 0  # those that a CPU leaves in the file


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    routing: Routing
    size: int
    # "separate": a module for each expert. "stacked": [experts, outputs, inputs], the gates above
    # the ups if they share a name. "interleaved": [experts, inputs, outputs], gates and ups
    # in turn.
    layout: Literal["separate", "stacked", "interleaved"]
    mxfp4: bool = False  # interleaved, but as [experts, outputs, groups] of codes and scales
    gain: float = 1.0  # of their sum
    averaged: bool = False  # with the MLP beside them, and not added to it


@dataclass(frozen=True)
class LayerInputs:
    """Per-layer embeddings: a table's row, plus a normalised projection of the token embedding."""

    size: int
    table: str  # empty if there is only the projection
    projection: str
    norm: str


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    centered: bool = False  # LayerNorm; otherwise RMSNorm
    biased: bool = False
    gain_offset: float = 0.0
    final_gain_offset: float | None = None  # of the last norm, if it differs
    epsilon_after: float | None = None  # of the norms after attention and the MLP, if it differs
    across_heads: bool = False  # the norms of queries and keys span the whole projection
    # Norms without a learned weight: of "embedding", "query_norm", "key_norm" and "value_norm".
    gainless: frozenset[str] = frozenset()


@dataclass(frozen=True)
class WeightNames:
    """Where the checkpoint keeps each part. A layer has the parts that `roles` names.

    Matrices that share a name are stacked: query, key, value; or gate, up.
    """

    bodies: tuple[str, ...]  # the prefixes under which checkpoints keep the decoder
    embedding: str
    final_norm: str  # empty if there is none
    layer: str  # with {} for its index
    roles: Mapping[Role, str]
    biased: frozenset[Role] = frozenset()
    positions: str | None = None  # learned, in place of rotary
    token_types: str | None = None
    embedding_norm: str | None = None
    projection: str | None = None  # of an encoder's last rows
    heads: tuple[str, ...] = ("lm_head",)
    # A vector that divides the RoPE frequencies, and the layers to which it applies.
    frequency_divisors: tuple[str, tuple[int, ...]] | None = None
    ignored: str = r"\.rotary_emb\.inv_freq$"  # matches tensors that do not affect text
    clamped: bool = False  # each of a layer's matrices has ranges for its inputs and outputs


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
    attention_gate: AttentionGate | None = None
    query_growth: QueryGrowth | None = None
    stored: tuple[StoredSize, ...] = ()  # the matrices, if a header gives their formats
    quantize_to: str | None = None  # the format for matrices that are stored as floats
    int8_cache: bool = False
    encoder: EncoderSpec | None = None  # None for a decoder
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

    @property
    def is_stored_quantized(self) -> bool:
        return any(is_quantized(size.format) for size in self.stored)

    @property
    def has_global_tokens(self) -> bool:
        return "global_query" in self.names.roles

    @property
    def output_size(self) -> int:
        return (self.encoder and self.encoder.output_size) or self.hidden_size

    @property
    def text_positions(self) -> int:
        """The positions that an encoder's text can take."""
        padding = self.encoder.padding if self.encoder else None
        return self.positions - (0 if padding is None else padding + 1)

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
        if self.query_growth and window.first + window.size > self.query_growth.period:
            raise SashError(
                f"streaming cannot keep more than {self.query_growth.period:,} positions, "
                "past which this model scales its queries"
            )
        layers = (
            replace(layer, window=window) if layer.window.is_global else layer
            for layer in self.layers
        )
        lossy = (*self.lossy, f"streaming {window.first}+{window.size}")
        return replace(self, layers=tuple(layers), query_growth=None, lossy=lossy)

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
        # gpt-oss's experts are MXFP4 even in a file of floats.
        codes = (size.format for size in self.stored if is_quantized(size.format))
        if weights and (already := sorted(set(codes) - {"MXFP4"})):
            raise SashError(
                f"quantize is for weights stored as floats, and these are {', '.join(already)}"
            )
        lossy = [
            f"{dtype} {what}" for dtype, what in ((weights, "weights"), (cache, "cache")) if dtype
        ]
        format = weights and QUANTIZE_FORMATS[weights]
        return replace(
            self, quantize_to=format, int8_cache=bool(cache), lossy=(*self.lossy, *lossy)
        )

    def layer_weights(self, index: int) -> tuple[int, int]:
        """The layer's weight multiply-adds for each query row, and for each row that writes KV."""
        layer, matrices = self.layers[index], 3 if "gate" in self.names.roles else 2
        queries = 2 * layer.heads * layer.head_size + matrices * layer.mlp_size
        if gate := self.attention_gate:
            queries += layer.heads * (1 if gate.per_head else layer.head_size)
        if self.experts and not layer.dense:
            queries += self.experts.count + 3 * self.experts.routing.top * self.experts.size
        if self.layer_inputs:
            queries += 3 * self.layer_inputs.size
        keys = 2 * layer.key_heads * layer.head_size if layer.kv_source == index else 0
        return queries * self.hidden_size, keys * self.hidden_size

    @property
    def active_weights(self) -> int:
        """The matrix elements that one decoded token is multiplied by."""
        layers = sum(sum(self.layer_weights(index)) for index in range(len(self.layers)))
        return layers + self.vocabulary * self.hidden_size

    def weight_bytes(self, dtype: str, packed: bool = True, active: bool = False) -> int:
        """The size of all matrices or, if `active`, of those that one token reads.

        If `packed`, they count as a CPU holds them, and otherwise all, widened to `dtype`.
        """
        total = 0
        for format, elements, active_elements, unloaded in self.stored or self._implied_sizes():
            elements -= unloaded * packed
            if format == _PLAIN or not packed:
                format = dtype
            elif not is_quantized(format):
                format = self.quantize_to or dtype
            total += FORMATS[format].bytes_of(active_elements if active else elements)
        return total

    def _implied_sizes(self) -> list[StoredSize]:
        hidden, experts, sizes = self.hidden_size, self.experts, []
        dense, unread = self.active_weights, 0 if self.tied else self.vocabulary * hidden
        if experts:
            layers = sum(not layer.dense for layer in self.layers)
            each, routers = 3 * experts.size * hidden * layers, experts.count * hidden * layers
            format, active = "MXFP4" if experts.mxfp4 else "float32", each * experts.routing.top
            sizes += [StoredSize(format, each * experts.count, active)]
            sizes += [StoredSize(_PLAIN, routers, routers)]
            dense -= active + routers
        if self.names.positions:
            sizes += [StoredSize(_PLAIN, self.positions * hidden, 0)]
        if self.layer_inputs and self.layer_inputs.table:
            table = self.vocabulary * len(self.layers) * self.layer_inputs.size
            sizes += [StoredSize("float32", table, 0, table)]
        return [*sizes, StoredSize("float32", dense + unread, dense)]

    @cached_property
    def max_length(self) -> int | None:
        return self.topology.max_length(self.positions, learned=self.names.positions is not None)
