"""Runs one sequence of token ids through the decoder: its limits, its chunks and its logits."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from sash.cache.paged import Lease, PagedCache
from sash.engine.replay import Forward, Replayer
from sash.errors import SashError
from sash.kernels.memory import upload
from sash.model.decoder import Decoder
from sash.model.step import Piece, StepBuilder
from sash.topology import LayerRows

Progress = Callable[[int, int], None]

# score() holds at most this many logits, and this many rows of them, at a time.
_SCORE_LOGITS = 8 << 20
_SCORE_ROWS = 96


class Runner:
    def __init__(self, decoder: Decoder, cache: PagedCache, chunk_size: int) -> None:
        self.decoder = decoder
        self.cache = cache
        self.chunk_size = chunk_size
        self.steps = StepBuilder(decoder.spec, decoder.kernels, cache.kind_of)
        self.forward: Forward = partial(decoder.forward, layer_pages=cache.layer_pages)
        if record := decoder.kernels.recorder():
            self.forward = Replayer(self.forward, record)

    def room_after(self, prompt_length: int, wanted: int) -> int:
        """How many of `wanted` new tokens fit the positions and the budget; at least 1."""
        cone = self.decoder.spec.topology.cone(prompt_length, prompt_length - 1)
        self._check_prompt(cone, prompt_length)
        # The last new token is never fed back, so it takes no position.
        lengths = range(prompt_length, prompt_length + wanted)
        return bisect_right(lengths, False, key=lambda n: self._obstacle(cone, n) is not None)

    def check_room(self, prompt_length: int, new_tokens: int) -> None:
        if (room := self.room_after(prompt_length, new_tokens)) < new_tokens:
            cone = self.decoder.spec.topology.cone(prompt_length, prompt_length - 1)
            raise SashError(
                f"a prompt of {prompt_length:,} tokens leaves room for {room:,} new ones, not "
                f"max_tokens={new_tokens:,}: {self._obstacle(cone, prompt_length + new_tokens - 1)}"
            )

    @contextmanager
    def open(self, prompt_length: int, wanted: int, final_length: int) -> Iterator["Run"]:
        """A sequence whose outputs are wanted from row `wanted` on."""
        cone = self.decoder.spec.topology.cone(prompt_length, wanted)
        pages = self.cache.pages_needed(cone, final_length, self.chunk_size)
        with self.cache.lease(cone, pages) as lease:
            yield Run(self, cone, lease)

    def logits(self, rows: Tensor) -> tuple[Tensor, list[float]]:
        """The rows' logits, and what to subtract from them to get log-probabilities."""
        logits, log_sum_exp = self.decoder.head(rows)
        sums = log_sum_exp.tolist()
        if not all(map(math.isfinite, sums)):
            raise SashError(
                "the model's logits are not finite: its weights are damaged, or its values "
                "overflow this dtype (float16 ends at 65,504; try bfloat16 or float32)"
            )
        return logits, sums

    def score(self, tokens: Sequence[int], progress: Progress | None) -> list[float]:
        self._check_prompt(self.decoder.spec.topology.cone(len(tokens), 0), len(tokens))
        block = min(_SCORE_ROWS, max(1, _SCORE_LOGITS // self.decoder.spec.vocabulary))
        scores: list[float] = []
        with self.open(len(tokens), 0, len(tokens)) as run:
            for chunk in run.prefill(tokens[:-1], progress):
                for rows in chunk.split(block):
                    first = len(scores) + 1
                    targets = upload(tokens[first : first + len(rows)], rows.device)
                    logits, sums = self.logits(rows)
                    chosen = logits.gather(1, targets[:, None]).flatten().tolist()
                    scores += [logit - total for logit, total in zip(chosen, sums, strict=True)]
                    del logits  # or two blocks would be alive at once
        return scores

    def _check_prompt(self, cone: Sequence[LayerRows], length: int) -> None:
        if obstacle := self._obstacle(cone, length):
            raise SashError(f"the prompt of {length:,} tokens is too long: {obstacle}")

    def _obstacle(self, cone: Sequence[LayerRows], length: int) -> str | None:
        limit = self.decoder.spec.max_length
        if limit is not None and length > limit:
            return f"the model has {limit:,} positions"
        needed = self.cache.pool.bytes_of(self.cache.pages_needed(cone, length, self.chunk_size))
        if needed > self.cache.budget:
            return f"the cache would need {needed:,} bytes, and kv_budget is {self.cache.budget:,}"
        return None


class Run:
    """One open sequence. Rows before the cone are never read."""

    def __init__(self, runner: Runner, cone: Sequence[LayerRows], lease: Lease) -> None:
        self._runner = runner
        self._cone = cone
        self.lease = lease
        self.position = min(cone[0])

    def prefill(self, tokens: Sequence[int], progress: Progress | None) -> Iterator[Tensor]:
        """Feeds the prompt in chunks, and yields the wanted rows as they come."""
        first = self.position
        while self.position < len(tokens):
            if progress:
                progress(self.position - first, len(tokens) - first)
            rows = self._feed(tokens[self.position : self.position + self._runner.chunk_size])
            if rows is not None:
                yield rows
        if progress:
            progress(len(tokens) - first, len(tokens) - first)

    def decode(self, token: int) -> Tensor:
        row = self._feed([token])
        assert row is not None  # every row after the prompt is inside the cone
        return row

    def _feed(self, tokens: Sequence[int]) -> Tensor | None:
        runner = self._runner
        piece = Piece(tokens, self.position, self._cone, self.lease.tables)
        self.lease.grow(piece.stop)
        rows = runner.forward(runner.steps.build([piece]))
        self.position = piece.stop
        self.lease.shrink(self.position)
        return rows
