"""Runs the decoder over the cache. It keeps the arrays to itself, and gives out plain numbers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from sash.cache.paged import PagedCache
from sash.kernels.arrays import Array
from sash.kernels.interface import Draw
from sash.model.decoder import Decoder
from sash.model.logprobs import TokenLogprob
from sash.model.step import Chunk, Forward, StepBuilder

# Scoring holds at most this many logits, and this many rows of them, at a time.
_SCORE_LOGITS = 8 << 20
_SCORE_ROWS = 96


class Wanted(NamedTuple):
    """What is asked of a chunk's rows."""

    targets: Sequence[int] = ()  # the log-probability of each, from the row of the same index
    top: int = 0  # and of so many of the likeliest tokens there
    logit_rows: int = 0  # the logits of so many of its last rows


class Logits:
    """Rows of the head's output."""

    def __init__(self, decoder: Decoder, hidden: Array) -> None:
        self._kernels, self._hidden = decoder.kernels, hidden
        self._values, log_sum_exp = decoder.head(hidden)
        self.log_sum_exp: list[float] = log_sum_exp.tolist()

    def hidden(self, row: int) -> Array:
        """The head's input, which is good until the next step runs."""
        return self._hidden[row : row + 1]

    def likeliest(self) -> tuple[int, float]:
        """The first row's token, and its probability."""
        token = int(self._values[0].argmax())
        return token, math.exp(min(float(self._values[0, token]) - self.log_sum_exp[0], 0))

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        return self._kernels.sample(self._values, draws)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], tops: Sequence[int]
    ) -> list[TokenLogprob]:
        """Of one token in each of the rows, with that row's number of likeliest ones."""
        values, arrays = self._values, self._kernels.arrays
        chosen = values[arrays.integers(rows), arrays.integers(tokens)].tolist()
        logprobs = []
        for row, token, logit, count in zip(rows, tokens, chosen, tops, strict=True):
            top, total = [], self.log_sum_exp[row]
            if count:
                indices = arrays.top(values[row], count)
                likeliest, logits = indices.tolist(), values[row][indices].tolist()
                top = [(t, other - total) for t, other in zip(likeliest, logits, strict=True)]
            logprobs.append(TokenLogprob(token, logit - total, top))
        return logprobs


class ModelRunner:
    def __init__(self, decoder: Decoder, cache: PagedCache) -> None:
        self.decoder, self.cache = decoder, cache
        self._steps = StepBuilder(decoder.spec, decoder.kernels, cache.groups.of_layer)
        self._forward: Forward = partial(decoder.forward, layer_pages=cache.layer_pages)
        if not decoder.spec.experts and (record := decoder.kernels.graph_capture()):
            from sash.model.graphs import GraphRunner  # it needs torch

            self._forward = GraphRunner(self._forward, record)

    def run(
        self, chunks: Sequence[Chunk], wanted: Sequence[Wanted]
    ) -> tuple[list[list[TokenLogprob]], Logits | None]:
        """Each chunk's scores, and the rows of logits that are wanted, chunk after chunk.

        It changes nothing but keys past the committed positions, so it may be interrupted.
        """
        rows, scores, last_rows, stop = self.forward(chunks), [], list[int](), 0
        for chunk, asked in zip(chunks, wanted, strict=True):
            start = stop
            stop += max(0, chunk.stop - max(chunk.start, chunk.cone[-1].queries))
            scores.append(self._score(rows[start:stop], asked) if asked.targets else [])
            last_rows += range(stop - asked.logit_rows, stop)
        if not last_rows:
            return scores, None
        return scores, Logits(self.decoder, rows if len(last_rows) == stop else rows[last_rows])

    def forward(self, chunks: Sequence[Chunk]) -> Array:
        """The top layer's rows that the cones want, chunk after chunk. There may be none."""
        rows = self._forward(self._steps.build(chunks))
        return self.decoder.kernels.arrays.empty((0,), "float32") if rows is None else rows

    def _score(self, rows: Array, wanted: Wanted) -> list[TokenLogprob]:
        scores: list[TokenLogprob] = []
        size = min(_SCORE_ROWS, max(1, _SCORE_LOGITS // self.decoder.spec.vocabulary))
        for start in range(0, len(wanted.targets), size):
            targets = wanted.targets[start : start + size]
            block = rows[start : start + len(targets)]
            indices, tops = range(len(block)), [wanted.top] * len(block)
            scores += Logits(self.decoder, block).logprobs(indices, targets, tops)
        return scores
