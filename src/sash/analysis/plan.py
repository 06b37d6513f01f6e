"""What a layout costs. It asks the engine's own topology and ledger, and imports no torch."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from sash.cache.manager import CacheManager
from sash.errors import SashError
from sash.kernels.paging import ELEMENT_BYTES
from sash.topology import KeyShape, Topology
from sash.window import UNBOUNDED, Window

MAX_CONTEXT = 1 << 24
COMPARED = {"Full": "G", "Uniform": "L", "1:1": "LG", "5:1": "LLLLLG"}


@dataclass(frozen=True)
class Design:
    name: str
    topology: Topology
    heads: int  # query heads in a layer
    dtype: str  # of the cache
    weight_bytes: int = 0
    active_weight_bytes: int = 0  # those that a decoded token reads
    positions: int | None = None  # that the model was trained on
    learned_positions: bool = False

    @property
    def max_length(self) -> int | None:
        return self.positions and self.topology.max_length(self.positions, self.learned_positions)

    def with_layout(self, name: str, window: int | None, pattern: str | None) -> "Design":
        return replace(self, name=name, topology=self.topology.with_layout(window, pattern))

    def kv_bytes(self, context: int) -> int:
        return self.topology.cache_bytes(context, *self._sizes)

    def layer_bytes(self, shape: KeyShape, context: int) -> int:
        return shape.cache_bytes(context, *self._sizes)

    @property
    def _sizes(self) -> tuple[int, int]:
        """The bytes of an element, and of a head's scale."""
        return ELEMENT_BYTES[self.dtype], 4 * (self.dtype == "int8")


@dataclass(frozen=True)
class LayerKind:
    window: int | None
    layers: int
    caching_layers: int  # the others read these ones' keys
    kv_bytes: int
    read_bytes_per_layer: int  # for each decoded token
    pairs_per_layer: int


@dataclass(frozen=True)
class Fit:
    memory_bytes: int
    longest_context: int | None  # None if there is no end
    streams: int


@dataclass(frozen=True)
class Cost:
    name: str
    context: int
    dtype: str
    kinds: list[LayerKind]
    kv_bytes: int  # the live keys and values
    allocated_kv_bytes: int  # the most that the engine holds, in whole pages and with its chunk
    full_kv_bytes: int
    read_bytes_per_token: int  # of keys and values
    weight_bytes: int
    weight_bytes_per_token: int
    total_bytes: int  # the weights, and the cache that the engine reserves for one such request
    attention_pairs: int
    full_attention_pairs: int
    attention_flops: int
    receptive_field: int | None
    worst_replay: int
    max_length: int | None  # the model's own limit in this layout
    fit: Fit | None


def cost_of(design: Design, context: int, chunk_size: int, memory: int | None = None) -> Cost:
    if context > MAX_CONTEXT:
        raise SashError(f"the context is {context:,} tokens; the planner goes to {MAX_CONTEXT:,}")
    topology = design.topology
    cache = CacheManager(topology, design.dtype, UNBOUNDED, chunk_size)
    full = Window.of(None)
    kinds = [
        LayerKind(
            window=None if shape.window.is_global else shape.window.size,
            layers=topology.shapes.count(shape),
            caching_layers=len(writers),
            kv_bytes=len(writers) * design.layer_bytes(shape, context),
            read_bytes_per_layer=design.layer_bytes(shape, context),
            pairs_per_layer=shape.window.pairs(context),
        )
        for shape, writers in zip(cache.groups.shapes, cache.groups.writers, strict=True)
    ]
    # Two products, each a multiply and an add for every feature.
    flops = sum(
        4 * design.heads * shape.head_size * shape.window.pairs(context)
        for shape in topology.shapes
    )
    return Cost(
        name=design.name,
        context=context,
        dtype=design.dtype,
        kinds=kinds,
        kv_bytes=design.kv_bytes(context),
        allocated_kv_bytes=_peak_bytes(cache, context),
        full_kv_bytes=design.with_layout("", None, "G").kv_bytes(context),
        read_bytes_per_token=sum(kind.layers * kind.read_bytes_per_layer for kind in kinds),
        weight_bytes=design.weight_bytes,
        weight_bytes_per_token=design.active_weight_bytes,
        total_bytes=design.weight_bytes + cache.bytes_needed(cache.cold(context), context),
        attention_pairs=topology.pairs(context),
        full_attention_pairs=len(topology.shapes) * full.pairs(context),
        attention_flops=flops,
        receptive_field=topology.receptive_field,
        worst_replay=topology.worst_replay,
        max_length=design.max_length,
        fit=None if memory is None else _fit(design, cache, context, memory),
    )


def _peak_bytes(cache: CacheManager, context: int) -> int:
    """Takes a prompt through the engine's own steps, with nothing in the pages."""
    sequence = cache.cold(context)
    while sequence.uncomputed:
        cache.allocate(
            sequence, stop := sequence.position + min(cache.chunk_size, sequence.uncomputed)
        )
        cache.commit(sequence, stop, lambda *_: ())
    return sequence.peak_bytes


def _fit(design: Design, cache: CacheManager, context: int, memory: int) -> Fit:
    """By what the engine would reserve for a sequence of each length."""

    def reserved(length: int) -> int:
        return cache.bytes_needed(cache.cold(length), length)

    room, lengths = max(0, memory - design.weight_bytes), range(1, 1 << 40)
    longest = bisect_right(lengths, room, key=reserved)
    longest = min(longest, design.max_length or longest)
    return Fit(memory, None if longest == len(lengths) else longest, room // reserved(context))
