"""Turns a step's chunks into the rows that each layer stores and attends from."""

from collections.abc import Sequence
from dataclasses import replace

from sash.kernels.interface import AnyKernels, Span
from sash.kernels.paging import anchor_pages
from sash.kernels.step import Chunk, LayerLayout, LayerWork, Selection, Step
from sash.window import NO_BLOCK

_Starts = tuple[int, ...]  # a position in each chunk


class StepBuilder:
    def __init__(
        self, kernels: AnyKernels, layouts: Sequence[LayerLayout], pages: Sequence[object]
    ) -> None:
        self._kernels, self._pages = kernels, pages
        self._layouts = list(dict.fromkeys(layouts))
        self._layout_of = [self._layouts.index(layout) for layout in layouts]  # by layer

    def build(self, chunks: Sequence[Chunk]) -> tuple[Step, list[int]]:
        """Also returns how many of each chunk's rows come out of the top layer."""
        tokens, positions, counts = list[int](), list[int](), []
        inserted = []
        for chunk in chunks:
            if chunk.image:  # of which the first rows may be cached
                offset = chunk.image.block.start - chunk.start
                inserted.append(
                    (len(tokens) + max(0, offset), chunk.image.vectors[max(0, -offset) :])
                )
            tokens += chunk.tokens
            positions += range(chunk.start, stop := chunk.stop)
            counts.append(max(0, stop - max(chunk.start, chunk.cone[-1].queries)))
        if sum(counts) < len(tokens):
            layers = self._within_cones(chunks)
        else:  # every layer takes every row, as in decode
            selections = [Selection(None, self._batch(chunks, layout)) for layout in self._layouts]
            work = [LayerWork(every_row, every_row) for every_row in selections]
            layers = [work[layout] for layout in self._layout_of]
        return Step(tokens, positions, layers, self._pages, inserted=inserted), counts

    def _within_cones(self, chunks: Sequence[Chunk]) -> list[LayerWork]:
        made: dict[tuple[int, _Starts, _Starts], Selection | None] = {}

        def select(layout: int, given: _Starts, starts: _Starts) -> Selection | None:
            if (key := (layout, given, starts)) not in made:
                made[key] = self._selection(chunks, self._layouts[layout], given, starts)
            return made[key]

        layers, given = [], tuple(chunk.start for chunk in chunks)
        query_starts = _clipped(chunks, [[rows.queries for rows in chunk.cone] for chunk in chunks])
        write_starts = _clipped(chunks, [[rows.writes for rows in chunk.cone] for chunk in chunks])
        for layout, queries, writes in zip(
            self._layout_of, query_starts, write_starts, strict=True
        ):
            layers.append(LayerWork(select(layout, given, writes), select(layout, given, queries)))
            given = queries
        return layers

    def _selection(
        self, chunks: Sequence[Chunk], layout: LayerLayout, given: _Starts, starts: _Starts
    ) -> Selection | None:
        """Selects each chunk's rows from `starts` on, out of its rows from `given` on."""
        tails, index, end = [], list[int](), 0
        for chunk, first_given, start in zip(chunks, given, starts, strict=True):
            end += chunk.stop - first_given
            if count := chunk.stop - start:
                tails.append(chunk._replace(tokens=chunk.tokens[-count:], start=start))
                index.extend(range(end - count, end))
        if not tails:
            return None
        return Selection(None if len(index) == end else index, self._batch(tails, layout))

    def _batch(self, chunks: Sequence[Chunk], layout: LayerLayout) -> object:
        (group, window, frequencies, sees_blocks), spans = layout, []
        anchors = window.first and len(anchor_pages(window))
        for chunk in chunks:
            table = chunk.tables[group]
            slots = [page.slot for page in table.pages]
            anchor_slots = [page.slot for page in table.held[:anchors]] if anchors else ()
            spans.append(Span(chunk.start, len(chunk.tokens), table.first, slots, anchor_slots))
        if not (sees_blocks and any(chunk.image for chunk in chunks)):
            return self._kernels.batch(spans, window, frequencies)
        blocks = [chunk.image.block if chunk.image else NO_BLOCK for chunk in chunks]
        seen = (
            window.visible(query, block)
            for chunk, block in zip(chunks, blocks, strict=True)
            for query in range(chunk.start, chunk.stop)
        )
        bounds = self._kernels.arrays.integers(
            end for keys in seen for end in (keys.start, keys.stop)
        )
        widest = replace(window, ahead=max(map(len, blocks)))
        return self._kernels.band(spans, bounds.reshape(-1, 2), widest, frequencies)


def _clipped(chunks: Sequence[Chunk], starts: Sequence[Sequence[int]]) -> list[_Starts]:
    """Turns starts by chunk and layer into starts by layer and chunk, each within its chunk."""
    bounds = [(chunk.start, chunk.stop) for chunk in chunks]
    clipped = [
        [low if start < low else min(start, high) for start in by_layer]
        for (low, high), by_layer in zip(bounds, starts, strict=True)
    ]
    return list(zip(*clipped, strict=True))
