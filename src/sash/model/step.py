"""A step: a flat batch of tokens from any number of sequences, and each layer's share of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sash.cache.lease import PageTable
from sash.cache.trail import anchor_pages
from sash.kernels.interface import AnyKernels, Span
from sash.kernels.memory import upload
from sash.model.spec import ModelSpec
from sash.topology import LayerRows


class Piece(NamedTuple):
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
    index: Tensor | None  # into the rows that the layer receives; None for all of them
    batch: object


class LayerWork(NamedTuple):
    writes: Rows | None
    queries: Rows | None


class Step(NamedTuple):
    tokens: Tensor
    positions: Tensor
    layers: list[LayerWork]


class StepBuilder:
    def __init__(self, spec: ModelSpec, kernels: AnyKernels, kind_of: Sequence[int]) -> None:
        self._spec = spec
        self._kernels = kernels
        self._kind_of = kind_of
        # Layers with one page table and one rotation can share a batch: name each by the first.
        traits = [
            (kind, layer.frequencies) for kind, layer in zip(kind_of, spec.layers, strict=True)
        ]
        self._first_alike = [traits.index(own) for own in traits]

    def build(self, pieces: Sequence[Piece]) -> Step:
        made: dict[tuple[int, tuple[int, ...], tuple[int, ...]], Rows | None] = {}

        def rows(layer: int, given: tuple[int, ...], starts: tuple[int, ...]) -> Rows | None:
            if (key := (layer, given, starts)) not in made:
                made[key] = self._rows(pieces, *key)
            return made[key]

        layers = []
        given = tuple(piece.start for piece in pieces)
        query_starts = _clipped(pieces, [[rows.queries for rows in p.cone] for p in pieces])
        write_starts = _clipped(pieces, [[rows.writes for rows in p.cone] for p in pieces])
        for alike, queries, writes in zip(
            self._first_alike, query_starts, write_starts, strict=True
        ):
            layers.append(LayerWork(rows(alike, given, writes), rows(alike, given, queries)))
            given = queries
        tokens = [token for piece in pieces for token in piece.tokens]
        positions = [position for piece in pieces for position in range(piece.start, piece.stop)]
        device = self._kernels.device
        return Step(upload(tokens, device), upload(positions, device), layers)

    def _rows(
        self, pieces: Sequence[Piece], layer: int, given: Sequence[int], starts: Sequence[int]
    ) -> Rows | None:
        """Each piece's rows from `starts` on, out of its rows from `given` on."""
        spec = self._spec.layers[layer]
        anchors = len(anchor_pages(spec.window))
        spans, index, end = [], list[int](), 0
        for piece, first_given, start in zip(pieces, given, starts, strict=True):
            end += piece.stop - first_given
            if count := piece.stop - start:
                table = piece.tables[self._kind_of[layer]]
                slots = [page.slot for page in table.pages]
                first = [page.slot for page in table.held[:anchors]] if anchors else ()
                spans.append(Span(start, count, table.first, slots, first))
                index.extend(range(end - count, end))
        if not spans:
            return None
        batch = self._kernels.batch(spans, spec.window, spec.frequencies)
        return Rows(None if len(index) == end else upload(index, self._kernels.device), batch)


def _clipped(pieces: Sequence[Piece], starts: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Turns starts by piece and layer into starts by layer and piece, each within its piece."""
    bounds = [(piece.start, piece.stop) for piece in pieces]
    clipped = [
        [low if start < low else min(start, high) for start in by_layer]
        for (low, high), by_layer in zip(bounds, starts, strict=True)
    ]
    return list(zip(*clipped, strict=True))
