"""What a stack of windows implies: how far it reaches, what it caches and which rows it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

from sash.errors import SashError, whole_number
from sash.window import ENDLESS, Window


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
    """`keys_from[i]` is the layer whose keys layer `i` reads: itself, or a lower one like it."""

    shapes: tuple[KeyShape, ...]
    keys_from: tuple[int, ...]

    @property
    def writers(self) -> list[int]:
        """The layers that have a cache of their own."""
        return [layer for layer, source in enumerate(self.keys_from) if source == layer]

    @property
    def receptive_field(self) -> int | None:
        """How many positions can affect one output, its own among them. None if all can."""
        if any(shape.window.is_global for shape in self.shapes):
            return None
        # The top layer's keys may come from far below, so ask the cone rather than add windows.
        length = 1 + sum(shape.window.back for shape in self.shapes)
        return length - min(self.cone(length, length - 1)[0])

    @property
    def worst_replay(self) -> int:
        """The most tokens that rebuild the local layers' windows, given the global keys."""
        if any(shape.window.first for shape in self.shapes):
            return ENDLESS  # a replay would need the first keys, which lie in those same pages
        return sum(shape.window.back for shape in self.shapes if not shape.window.is_global)

    @property
    def local_window(self) -> int | None:
        return next((own.window.size for own in self.shapes if not own.window.is_global), None)

    def max_length(self, positions: int, learned: bool) -> int | None:
        """None if no query can meet a position or a distance that the model was not trained on."""
        within = all(shape.window.size <= positions for shape in self.shapes)
        return None if within and not learned else positions

    def with_layout(self, window: int | None, pattern: str | None) -> "Topology":
        """`pattern` repeats, with L for a local layer and G for a global one. What is not given
        stays; but a window alone makes every layer local if none was."""
        if window is not None:
            window = whole_number("window", window, 1)
        if pattern is None:
            kinds = ("G" if own.window.is_global else "L" for own in self.shapes)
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
        if len(set(shapes)) > 2 or shapes != tuple(shapes[source] for source in self.keys_from):
            raise SashError(
                f"the pattern {pattern} does not suit this model, whose layers differ in their "
                "heads or read one another's keys"
            )
        return Topology(shapes, self.keys_from)

    def pairs(self, length: int) -> int:
        """The visible (query, key) pairs among `length` tokens, summed over the layers."""
        return sum(shape.window.pairs(length) for shape in self.shapes)

    def cache_bytes(self, length: int, element_bytes: int, scale_bytes: int = 0) -> int:
        """Of all the layers, without page rounding."""
        shapes = (self.shapes[layer] for layer in self.writers)
        return sum(shape.cache_bytes(length, element_bytes, scale_bytes) for shape in shapes)

    def cone(
        self, length: int, wanted: int, held: Sequence[range] = (), kept: Sequence[int] = ()
    ) -> list[LayerRows]:
        """The least work, bottom layer first, that gives the outputs of rows `wanted` to `length`.

        `held` has, for each layer, the positions whose keys are cached already. They are of use
        only if they reach back to the oldest key needed, and are never written again. `kept`
        has, for each layer, a position from which its keys are wanted for their own sake.
        """
        oldest_needed = [length] * len(self.shapes)
        for layer in self.writers if kept else ():
            oldest_needed[layer] = kept[layer]
        rows = []
        for layer in reversed(range(len(self.shapes))):
            source = self.keys_from[layer]
            oldest = self.shapes[layer].window.visible(wanted).start
            oldest_needed[source] = min(oldest_needed[source], oldest)
            writes = oldest_needed[layer]
            own = held[layer] if held else range(0)
            if writes in own:
                writes = min(own.stop, length)
            elif self.shapes[layer].window.first and source == layer:
                # The first keys are needed as well, and the cone has no holes.
                writes = own.stop if own.start <= writes else 0
            rows.append(LayerRows(wanted, writes))
            wanted = min(wanted, writes)
        return rows[::-1]
