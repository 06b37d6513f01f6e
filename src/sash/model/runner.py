"""Runs the decoder over the cache. It keeps the arrays to itself, and gives out plain numbers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sash.cache.paged import PagedCache
from sash.kernels.arrays import Array
from sash.model.decoder import Decoder
from sash.model.logits import Logits
from sash.model.logprobs import TokenLogprob
from sash.model.step import Chunk, StepBuilder

if TYPE_CHECKING:
    from sash.model.graphs import DecodeGraphs

# Scoring holds at most this many logits, and this many rows of them, at a time.
_SCORE_LOGITS = 8 << 20
_SCORE_ROWS = 96


class Wanted(NamedTuple):
    """What is asked of a chunk's rows."""

    targets: Sequence[int] = ()  # the log-probability of each, from the row of the same index
    top: int = 0  # and of so many of the likeliest tokens there
    logit_rows: int = 0  # the logits of so many of its last rows


class ModelRunner:
    def __init__(self, decoder: Decoder, cache: PagedCache) -> None:
        self.decoder, self.cache = decoder, cache
        self._steps = StepBuilder(decoder.spec, decoder.kernels, cache.groups.of_layer)
        self.graphs: DecodeGraphs | None = None
        if decoder.kernels.has_graphs:
            from sash.model import graphs  # it needs torch

            self.graphs = graphs.DecodeGraphs(decoder, cache, self._steps)

    def run(
        self, chunks: Sequence[Chunk], wanted: Sequence[Wanted]
    ) -> tuple[list[list[TokenLogprob]], Logits | None]:
        """Each chunk's scores, and the rows of logits that are wanted, chunk after chunk.

        It changes nothing but keys past the committed positions, so it may be interrupted.
        """
        only_logits = all(asked.logit_rows and not asked.targets for asked in wanted)
        if self.graphs and only_logits and self.graphs.can_run(chunks):
            return [[] for _ in chunks], self.graphs.launch(chunks, ())()
        rows, scores, last_rows, stop = self.forward(chunks), [], list[int](), 0
        for chunk, asked in zip(chunks, wanted, strict=True):
            start = stop
            stop += max(0, chunk.stop - max(chunk.start, chunk.cone[-1].queries))
            scores.append(self._score(rows[start:stop], asked) if asked.targets else [])
            last_rows += range(stop - asked.logit_rows, stop)
        if not last_rows:
            return scores, None
        if len(last_rows) < stop:
            rows = rows[self.decoder.kernels.arrays.integers(last_rows)]
        return scores, Logits.of(self.decoder, rows)

    def forward(self, chunks: Sequence[Chunk]) -> Array:
        """The top layer's rows that the cones want, chunk after chunk. There may be none."""
        rows = self.decoder.forward(self._steps.build(chunks), self.cache.layer_pages)
        return self.decoder.kernels.arrays.empty((0,), "float32") if rows is None else rows

    def _score(self, rows: Array, wanted: Wanted) -> list[TokenLogprob]:
        scores: list[TokenLogprob] = []
        size = min(_SCORE_ROWS, max(1, _SCORE_LOGITS // self.decoder.spec.vocabulary))
        for start in range(0, len(wanted.targets), size):
            targets = wanted.targets[start : start + size]
            block = rows[start : start + len(targets)]
            indices, tops = range(len(block)), [wanted.top] * len(block)
            scores += Logits.of(self.decoder, block).logprobs(indices, targets, tops)
        return scores
