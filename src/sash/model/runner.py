"""Runs a decoder's program on a step's chunks, against its cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sash.cache.paged import PagedCache
from sash.kernels.arrays import Array
from sash.kernels.interface import Draw
from sash.kernels.program import HEAD_INPUT_AND_OUTPUTS
from sash.kernels.step import Chunk, LayerLayout, Step
from sash.model.decoder import Decoder
from sash.model.logits import Logits, SampledLogits
from sash.model.logprobs import TokenLogprob
from sash.model.step_builder import StepBuilder

# Scoring projects at most this many logits at once, and this many rows.
_SCORE_LOGITS = 8 << 20
_SCORE_ROWS = 96


class StepResult(NamedTuple):
    logits: Logits | None  # the rows that are wanted, chunk after chunk
    scores: Sequence[Sequence[TokenLogprob]]  # of each chunk's targets


class ModelRunner:
    def __init__(self, decoder: Decoder, cache: PagedCache) -> None:
        self.decoder, self.cache, self.kernels = decoder, cache, decoder.kernels
        layouts = [
            LayerLayout(group, layer.window, layer.frequencies, layer.sees_blocks)
            for group, layer in zip(cache.groups.of_layer, decoder.spec.layers, strict=True)
        ]
        self._steps = StepBuilder(self.kernels, layouts, cache.layer_pages)
        capacities = [cache.pool.capacity(group) for group in range(len(cache.groups.windows))]
        self._graphs = self.kernels.decode_graphs(
            decoder.program, layouts, cache.layer_pages, capacities, decoder.spec.max_length
        )

    def can_queue(self, chunks: Sequence[Chunk]) -> bool:
        """Whether the step would run on a GPU without the host, which could draw its tokens too."""
        return self._graphs is not None and self._graphs.can_run(chunks)

    def submit(
        self, chunks: Sequence[Chunk], draws: Sequence[Draw] = ()
    ) -> Callable[[], StepResult]:
        """Starts a step, and returns a function that waits for its result.

        A step that `can_queue` may have a draw for each chunk. It changes nothing but keys past
        the committed positions, so it may be interrupted.
        """
        kernels, no_scores = self.kernels, [()] * len(chunks)
        if self._graphs and self._graphs.can_run(chunks):
            hidden, values, wait = self._graphs.launch(chunks, draws, self.cache.pool.moves)
            return lambda: StepResult(SampledLogits(kernels, hidden, values, wait()), no_scores)
        step, counts = self._steps.build(chunks)
        if all(c.logit_rows == n and not c.targets for c, n in zip(chunks, counts, strict=True)):
            outputs = self.decoder.program(step, HEAD_INPUT_AND_OUTPUTS)
            result = StepResult(Logits.of(kernels, *outputs) if outputs else None, no_scores)
        else:
            result = self._with_separate_head(step, chunks, counts)
        return lambda: result

    def hidden(self, chunks: Sequence[Chunk]) -> Array:
        """Runs a step without the head, and returns the top layer's rows. There must be some."""
        return self.decoder.program(self._steps.build(chunks)[0], ["x"])[0]

    def logits(self, hidden: Array) -> Logits:
        return Logits.of(self.kernels, *self.decoder.head(Step(), HEAD_INPUT_AND_OUTPUTS, x=hidden))

    def _with_separate_head(
        self, step: Step, chunks: Sequence[Chunk], counts: Sequence[int]
    ) -> StepResult:
        """For a step in which some of the top layer's rows are scored, or need no logits."""
        (rows,) = self.decoder.program(step, ["x"])
        scores, last_rows, stop = [], list[int](), 0
        for chunk, count in zip(chunks, counts, strict=True):
            start, stop = stop, stop + count
            scores.append(self._score(rows[start:stop], chunk))
            last_rows += range(stop - chunk.logit_rows, stop)
        logits = self.logits(rows[self.kernels.arrays.integers(last_rows)]) if last_rows else None
        return StepResult(logits, scores)

    def _score(self, rows: Array, chunk: Chunk) -> list[TokenLogprob]:
        scores: list[TokenLogprob] = []
        size = min(_SCORE_ROWS, max(1, _SCORE_LOGITS // self.decoder.spec.vocabulary))
        for start in range(0, len(chunk.targets), size):
            targets = chunk.targets[start : start + size]
            block, tops = rows[start : start + len(targets)], [chunk.top] * len(targets)
            scores += self.logits(block).logprobs(range(len(targets)), targets, tops)
        return scores
