"""Runs the decoder over the cache. It keeps the arrays to itself, and gives out plain numbers."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from sash.cache.paged import PagedCache
from sash.kernels.arrays import Array
from sash.kernels.interface import AnyKernels, Draw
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
    next_token: bool = False  # the logits of its last row


class Logits:
    """Rows of the head's output."""

    def __init__(self, kernels: AnyKernels, values: Array, log_sum_exp: Array) -> None:
        self._kernels, self._values = kernels, values
        self.log_sum_exp: list[float] = log_sum_exp.tolist()

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        return self._kernels.sample(self._values, draws)

    def logprobs(self, tokens: Sequence[int], tops: Sequence[int]) -> list[TokenLogprob]:
        """Of one token in each row, with that row's number of likeliest ones."""
        values, arrays = self._values, self._kernels.arrays
        chosen = values[arrays.integers(range(len(tokens))), arrays.integers(tokens)].tolist()
        logprobs = []
        for row, total in enumerate(self.log_sum_exp):
            top = []
            if tops[row]:
                indices = arrays.top(values[row], tops[row])
                likeliest, logits = indices.tolist(), values[row][indices].tolist()
                top = [(t, logit - total) for t, logit in zip(likeliest, logits, strict=True)]
            logprobs.append(TokenLogprob(tokens[row], chosen[row] - total, top))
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
        """Each chunk's scores, and a row of logits for each chunk that wants a next token.

        It changes nothing but keys past the committed positions, so it may be interrupted.
        """
        rows, scores, last_rows, stop = self.forward(chunks), [], [], 0
        for chunk, asked in zip(chunks, wanted, strict=True):
            start = stop
            stop += max(0, chunk.stop - max(chunk.start, chunk.cone[-1].queries))
            scores.append(self._score(rows[start:stop], asked) if asked.targets else [])
            if asked.next_token:
                last_rows.append(stop - 1)
        if not last_rows:
            return scores, None
        return scores, self._logits(rows if len(last_rows) == stop else rows[last_rows])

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
            scores += self._logits(block).logprobs(targets, [wanted.top] * len(block))
        return scores

    def _logits(self, rows: Array) -> Logits:
        return Logits(self.decoder.kernels, *self.decoder.head(rows))
