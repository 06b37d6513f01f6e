"""A step: a flat batch of tokens from any number of sequences, and each layer's share of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sash.cache.groups import anchor_pages
from sash.cache.sequence import PageTable
from sash.kernels.arrays import Array
from sash.kernels.interface import AnyKernels, Span
from sash.model.spec import ModelSpec
from sash.topology import LayerRows

# In place of a token that the last decode step drew, and that is still only on the device.
PENDING_TOKEN = -1


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, whose tables already cover them."""

    tokens: Sequence[int]
    start: int
    cone: Sequence[LayerRows]
    tables: Sequence[PageTable]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Rows:
    index: Array | None  # into the rows that the layer receives; None for all of them
    batch: object


class LayerWork(NamedTuple):
    writes: Rows | None
    queries: Rows | None


class Step(NamedTuple):
    tokens: Array
    positions: Array
    layers: list[LayerWork]
    batches: list[object]  # of the lowest layers, as far as each takes every row


class StepBuilder:
    def __init__(self, spec: ModelSpec, kernels: AnyKernels, group_of: Sequence[int]) -> None:
        self._spec = spec
        self._kernels = kernels
        self._group_of = group_of
        # Layers with one page table and one rotation share a batch, that of the first of them.
        traits = [
            (group, layer.frequencies) for group, layer in zip(group_of, spec.layers, strict=True)
        ]
        self._first_alike = [traits.index(trait) for trait in traits]

    def build(self, chunks: Sequence[Chunk]) -> Step:
        integers = self._kernels.arrays.integers
        tokens = integers([token for chunk in chunks for token in chunk.tokens])
        positions = integers([at for chunk in chunks for at in range(chunk.start, chunk.stop)])
        if all(chunk.start >= chunk.cone[-1].queries for chunk in chunks):
            return self.whole(tokens, positions, partial(self._batch, chunks))
        layers, batches = self._within_cones(chunks), []
        for writes, queries in layers:
            if not queries or queries is not writes or queries.index is not None:
                break
            batches.append(queries.batch)
        return Step(tokens, positions, layers, batches)

    def whole(self, tokens: Array, positions: Array, batch_of: Callable[[int], object]) -> Step:
        """A step in which every layer takes every row, as in decode. `batch_of` takes a layer."""
        rows = {first: Rows(None, batch_of(first)) for first in set(self._first_alike)}
        work = {first: LayerWork(same, same) for first, same in rows.items()}
        batches = [rows[first].batch for first in self._first_alike]
        return Step(tokens, positions, [work[first] for first in self._first_alike], batches)

    def _within_cones(self, chunks: Sequence[Chunk]) -> list[LayerWork]:
        made: dict[tuple[int, tuple[int, ...], tuple[int, ...]], Rows | None] = {}

        def rows(layer: int, given: tuple[int, ...], starts: tuple[int, ...]) -> Rows | None:
            if (key := (layer, given, starts)) not in made:
                made[key] = self._rows(chunks, *key)
            return made[key]

        layers = []
        given = tuple(chunk.start for chunk in chunks)
        query_starts = _clipped(chunks, [[rows.queries for rows in chunk.cone] for chunk in chunks])
        write_starts = _clipped(chunks, [[rows.writes for rows in chunk.cone] for chunk in chunks])
        for alike, queries, writes in zip(
            self._first_alike, query_starts, write_starts, strict=True
        ):
            layers.append(LayerWork(rows(alike, given, writes), rows(alike, given, queries)))
            given = queries
        return layers

    def _rows(
        self, chunks: Sequence[Chunk], layer: int, given: Sequence[int], starts: Sequence[int]
    ) -> Rows | None:
        """Each chunk's rows from `starts` on, out of its rows from `given` on."""
        tails, index, end = [], list[int](), 0
        for chunk, first_given, start in zip(chunks, given, starts, strict=True):
            end += chunk.stop - first_given
            if count := chunk.stop - start:
                tails.append(chunk._replace(tokens=chunk.tokens[-count:], start=start))
                index.extend(range(end - count, end))
        if not tails:
            return None
        batch = self._batch(tails, layer)
        return Rows(None if len(index) == end else self._kernels.arrays.integers(index), batch)

    def _batch(self, chunks: Sequence[Chunk], layer: int) -> object:
        spec, spans = self._spec.layers[layer], []
        anchors = len(anchor_pages(spec.window))
        for chunk in chunks:
            table = chunk.tables[self._group_of[layer]]
            slots = [page.slot for page in table.pages]
            anchor_slots = [page.slot for page in table.held[:anchors]] if anchors else ()
            spans.append(Span(chunk.start, len(chunk.tokens), table.first, slots, anchor_slots))
        return self._kernels.batch(spans, spec.window, spec.frequencies)


def _clipped(chunks: Sequence[Chunk], starts: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Turns starts by chunk and layer into starts by layer and chunk, each within its chunk."""
    bounds = [(chunk.start, chunk.stop) for chunk in chunks]
    clipped = [
        [low if start < low else min(start, high) for start in by_layer]
        for (low, high), by_layer in zip(bounds, starts, strict=True)
    ]
    return list(zip(*clipped, strict=True))
