"""Runs an encoder's program on texts that lie end to end, with no padding.

Keys last only for their layer, so all layers of one shape share their pages. Where only a text's
first rows are wanted, each layer computes just those that can still affect them: the cone.

Longformer has no rotary positions, so its rows may come in any order. Its global tokens go first,
and are then anchors to all the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, chain, pairwise

import numpy as np

from sash.kernels.arrays import Array, HostArray
from sash.kernels.interface import Span
from sash.kernels.paging import page_shape, pages_of
from sash.kernels.program import Attend, Normalize, Project, Record, StoreKeys
from sash.kernels.step import LayerWork, Selection, Step
from sash.model.decoder import embedding_records
from sash.model.encoder.spec import Encoded, EncoderSpec
from sash.model.layer import LayerLoader
from sash.model.spec import ModelSpec
from sash.model.weight_reader import WeightReader
from sash.window import Window


class EncoderRunner:
    """For one thread at a time."""

    def __init__(self, spec: ModelSpec, reader: WeightReader) -> None:
        self.spec, self.kernels, self._dtype = spec, reader.kernels, reader.dtype
        self._own = spec.encoder or EncoderSpec()
        records, count = list(_records(spec, reader)), len(spec.layers)
        self._program = self.kernels.compile(
            r for r in records if not isinstance(r, StoreKeys | Attend) or r.layer < count
        )
        self._with_global_tokens = self.kernels.compile(records) if spec.has_global_tokens else None
        self._storage: dict[tuple[int, int, bool], Array] = {}

    def __call__(
        self, texts: Sequence[Encoded], wanted: int | None, global_tokens: Sequence[int]
    ) -> list[HostArray]:
        """The rows of each text: all, or at least the first `wanted`. `global_tokens` ascend."""
        orders = [_order(len(text.tokens), global_tokens) for text in texts]
        edges = accumulate((len(pages_of(0, len(order))) for order in orders), initial=0)
        tables = [list(range(*pair)) for pair in pairwise(edges)]
        program, pages = self._program, self._pages(tables[-1][-1] + 1, False)
        if global_tokens and self._with_global_tokens:
            program = self._with_global_tokens
            pages += self._pages(tables[-1][-1] + 1, True)
            counts, layers = (
                list(map(len, orders)),
                self._global_work(orders, tables, global_tokens),
            )
        else:
            counts, layers = self._work(list(map(len, orders)), wanted, tables)
        ids = [self._ids(text)[:, order] for text, order in zip(texts, orders, strict=True)]
        tokens, positions, types = np.concatenate(ids, axis=1).tolist()
        (rows,) = program(Step(tokens, positions, layers, pages, types), ["x"])
        each = np.split(self.kernels.arrays.to_host(rows), np.cumsum(counts)[:-1])
        if global_tokens:
            return [rows[order.argsort()] for rows, order in zip(each, orders, strict=True)]
        return each

    def _ids(self, text: Encoded) -> HostArray:
        """Its tokens, their positions and their types."""
        tokens = np.asarray(text.tokens, np.int64)
        positions = np.arange(len(tokens))
        types = (positions >= len(tokens) - text.second_type) & (self._own.token_types > 1)
        if (padding := self._own.padding) is not None:
            positions = np.cumsum(tokens != padding) * (tokens != padding) + padding
        return np.stack([tokens, positions, types])

    def _pages(self, count: int, for_global_tokens: bool) -> list[object]:
        """By layer, all zero."""

        @cache
        def of(heads: int, size: int) -> object:
            key = heads, size, for_global_tokens
            if len(self._storage.get(key, ())) < count:
                shape = (count, *page_shape(heads, size, self._dtype))
                self._storage[key] = self.kernels.arrays.reserve(shape, self._dtype).array
            self._storage[key][:count] = 0
            return self.kernels.pages(self._storage[key], size)

        return [of(layer.key_heads, layer.head_size) for layer in self.spec.layers]

    def _work(
        self, lengths: Sequence[int], wanted: int | None, tables: Sequence[list[int]]
    ) -> tuple[list[int], list[LayerWork]]:
        """Also returns how many of each text's rows come out of the top layer."""
        # How many rows of each text leave each layer, from the top one down.
        cone = [tuple(min(n, wanted or n) for n in lengths)]
        for layer in reversed(self.spec.layers[1:]):
            ahead = layer.window.reach[1]
            cone.append(tuple(min(n, m + ahead) for n, m in zip(lengths, cone[-1], strict=True)))

        @cache
        def every_row(
            window: Window, frequencies: tuple[float, ...], counts: tuple[int, ...]
        ) -> Selection:
            bounds = [
                _bounds(window, np.arange(n))[:count]
                for n, count in zip(lengths, counts, strict=True)
            ]
            return self._selection(bounds, tables, window, frequencies)

        layers, given = [], tuple(lengths)
        for layer, counts in zip(self.spec.layers, reversed(cone), strict=True):
            writes = queries = every_row(layer.window, layer.frequencies, given)
            if counts != given:
                firsts = zip(accumulate(given, initial=0), counts, strict=False)
                rows = list(chain.from_iterable(range(at, at + n) for at, n in firsts))
                queries = Selection(rows, every_row(layer.window, layer.frequencies, counts).batch)
            layers.append(LayerWork(writes, queries))
            given = counts
        return list(given), layers

    def _global_work(
        self, orders: Sequence[HostArray], tables: Sequence[list[int]], tokens: Sequence[int]
    ) -> list[LayerWork]:
        """Each layer attends twice. In each turn, the rows of the other kind see no key.

        The turn of the global tokens comes second in the list, as further layers.
        """
        count = len(tokens)

        @cache
        def local(window: Window) -> Selection:
            bounds = [
                np.pad(_bounds(window, order[count:]) + count, ((count, 0), (0, 0)))
                for order in orders
            ]
            return self._selection(bounds, tables, replace(window, first=count))

        whole = [np.full((len(order), 2), len(order)) for order in orders]
        for bounds in whole:
            bounds[:count, 0] = 0
        selections = [local(layer.window) for layer in self.spec.layers]
        selections += [self._selection(whole, tables, Window.of(None))] * len(selections)
        return [LayerWork(selection, selection) for selection in selections]

    def _selection(
        self,
        bounds: Sequence[HostArray],
        tables: Sequence[list[int]],
        window: Window,
        frequencies: Sequence[float] = (),
    ) -> Selection:
        spans = [Span(0, len(b), 0, table, table) for b, table in zip(bounds, tables, strict=True)]
        joined = self.kernels.arrays.from_host(np.concatenate(bounds))
        return Selection(None, self.kernels.band(spans, joined, window, frequencies))


def _order(length: int, global_tokens: Sequence[int]) -> HostArray:
    """The positions of a text's rows."""
    every = np.arange(length)
    return np.r_[global_tokens, np.delete(every, global_tokens)] if global_tokens else every


def _bounds(window: Window, positions: HostArray) -> HostArray:
    """For each of the ascending positions, the indices `[begin, end)` of those that it sees."""
    back, ahead = window.reach
    return np.searchsorted(positions, positions[:, None] + [-back, ahead + 1])


def _records(spec: ModelSpec, reader: WeightReader) -> Iterator[Record]:
    names, hidden = spec.names, spec.hidden_size
    present = (b for b in names.bodies if f"{b}{names.embedding}.weight" in reader.tensors)
    body = next(present, names.bodies[0])
    table = reader.matrix(body + names.embedding, (spec.vocabulary, hidden))
    yield from embedding_records(spec, reader, body, table)
    for index in range(len(spec.layers)):
        yield from LayerLoader(spec, index, body, reader).records()
    if names.final_norm:
        yield Normalize(reader.norm(body + names.final_norm, hidden))
    if names.projection:
        yield Project(reader.matrix(body + names.projection, (spec.output_size, hidden)), "x", "x")
