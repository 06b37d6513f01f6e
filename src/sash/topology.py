"""What a stack of windows implies: how far it reaches, what it caches and which rows it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

from sash.errors import SashError, whole_number
from sash.window import UNBOUNDED, Window


@dataclass(frozen=True)
class KeyShape:
    """What a layer caches. Layers of one shape share a page table."""

    window: Window
    key_heads: int
    head_size: int

    def cache_bytes(self, length: int, element_bytes: int, scale_bytes: int = 0) -> int:
        """The keys and values that the last of `length` tokens reads in one such layer."""
        head = self.head_size * element_bytes + scale_bytes
        return len(self.window.visible(length - 1)) * 2 * self.key_heads * head


class LayerRows(NamedTuple):
    """The first row that a layer attends from, and the first whose keys it writes."""

    queries: int
    writes: int


@dataclass(frozen=True)
class Topology:
    """Layer `i` reads the KV of layer `kv_source[i]`: itself, or a lower layer of equal shape."""

    shapes: tuple[KeyShape, ...]
    kv_source: tuple[int, ...]

    @property
    def writers(self) -> list[int]:
        """The layers that have a cache of their own."""
        return [layer for layer, source in enumerate(self.kv_source) if source == layer]

    @property
    def receptive_field(self) -> int | None:
        """How many positions can affect one output, its own among them. None if all can."""
        if any(shape.window.is_global for shape in self.shapes):
            return None
        # With shared KV the windows do not simply add up, so measure the cone.
        length = 1 + sum(shape.window.back for shape in self.shapes)
        return length - min(self.cone(length, length - 1)[0])

    @property
    def worst_replay(self) -> int:
        """The most tokens to recompute to rebuild the local windows, given cached global KV."""
        if any(shape.window.first for shape in self.shapes):
            return UNBOUNDED  # anchors are lost with the local pages, so recompute from the start
        return sum(shape.window.back for shape in self.shapes if not shape.window.is_global)

    @property
    def local_window(self) -> int | None:
        return next(
            (shape.window.size for shape in self.shapes if not shape.window.is_global), None
        )

    def max_length(self, positions: int, learned: bool) -> int | None:
        """The context limit, or None if no query can reach an untrained position or distance."""
        within = all(shape.window.size <= positions for shape in self.shapes)
        return None if within and not learned else positions

    def with_layout(self, window: int | None, pattern: str | None) -> "Topology":
        """A copy with another window size or layer pattern.

        `pattern` repeats over the layers, with L for local and G for global. None keeps the current
        value, except that a window alone makes every layer of an all-global model local.
        """
        if window is not None:
            window = whole_number("window", window, 1)
        if pattern is None:
            kinds = ("G" if shape.window.is_global else "L" for shape in self.shapes)
            pattern = "".join(kinds) if self.local_window else "L"
        if not isinstance(pattern, str) or not pattern or set(pattern.upper()) - {"L", "G"}:
            raise SashError(f"a pattern has only the letters L and G, as LLLLLG, not {pattern!r}")
        if len(pattern := pattern.upper()) > len(self.shapes):
            raise SashError(f"the pattern {pattern} is longer than the {len(self.shapes)} layers")
        if "L" not in pattern and window is not None:
            raise SashError(f"the pattern {pattern} has no local layer to give the window to")
        if "L" in pattern and (window := self.local_window if window is None else window) is None:
            raise SashError(f"the pattern {pattern} has local layers, so it needs a window")
        shapes = tuple(
            replace(shape, window=Window.of(window if kind == "L" else None))
            for shape, kind in zip(self.shapes, cycle(pattern))
        )
        if len(set(shapes)) > 2 or shapes != tuple(shapes[source] for source in self.kv_source):
            raise SashError(
                f"the pattern {pattern} does not suit this model, whose layers differ in their "
                "heads or read one another's keys"
            )
        return Topology(shapes, self.kv_source)

    def pairs(self, length: int) -> int:
        """The visible (query, key) pairs among `length` tokens, summed over the layers."""
        return sum(shape.window.pairs(length) for shape in self.shapes)

    def cache_bytes(self, length: int, element_bytes: int, scale_bytes: int = 0) -> int:
        """KV bytes of all layers at `length` tokens, without page rounding."""
        shapes = (self.shapes[layer] for layer in self.writers)
        return sum(shape.cache_bytes(length, element_bytes, scale_bytes) for shape in shapes)

    def cone(
        self, length: int, wanted: int, held: Sequence[range] = (), kept: Sequence[int] = ()
    ) -> list[LayerRows]:
        """The rows that each layer, bottom first, must compute to output rows `wanted` to `length`.

        `held[layer]` is the range of positions whose keys are already cached. It is used only if it
        includes the oldest key needed, and is then not written again. `kept[layer]` is a position
        from which the layer's keys must be cached even if no output needs them.
        """
        oldest_needed = [length] * len(self.shapes)
        for layer in self.writers if kept else ():
            oldest_needed[layer] = kept[layer]
        rows = []
        for layer in reversed(range(len(self.shapes))):
            source = self.kv_source[layer]
            oldest = self.shapes[layer].window.visible(wanted).start
            oldest_needed[source] = min(oldest_needed[source], oldest)
            writes = oldest_needed[layer]
            cached = held[layer] if held else range(0)
            if writes in cached:
                writes = min(cached.stop, length)
            elif self.shapes[layer].window.first and source == layer:
                # The anchors are needed too, and a layer writes one contiguous range of rows.
                writes = cached.stop if cached.start <= writes else 0
            rows.append(LayerRows(wanted, writes))
            wanted = min(wanted, writes)
        return rows[::-1]
