"""The decoder over the cache: what fits, one step's forward pass, and scores."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor

from sash.cache.paged import PagedCache
from sash.engine.replay import Forward, Replayer
from sash.engine.request import Odds
from sash.errors import SashError
from sash.kernels.memory import upload
from sash.model.decoder import Decoder
from sash.model.step import Piece, StepBuilder

# Scoring holds at most this many logits, and this many rows of them, at a time.
_SCORE_LOGITS = 8 << 20
_SCORE_ROWS = 96


class Runner:
    def __init__(self, decoder: Decoder, cache: PagedCache, chunk_size: int) -> None:
        self.decoder = decoder
        self.cache = cache
        self.chunk_size = chunk_size
        self._steps = StepBuilder(decoder.spec, decoder.kernels, cache.kind_of)
        self._forward: Forward = partial(decoder.forward, layer_pages=cache.layer_pages)
        if not decoder.spec.experts and (record := decoder.kernels.recorder()):
            self._forward = Replayer(self._forward, record)

    def check_prompt(self, length: int, all_rows: bool = False) -> None:
        if obstacle := self._obstacle(length, length, all_rows):
            raise SashError(f"the prompt of {length:,} tokens is too long: {obstacle}")

    def new_tokens(self, prompt_length: int, wanted: int, insist: bool, all_rows: bool) -> int:
        """How many of `wanted` fit the positions and the budget. To `insist` is to need all."""
        self.check_prompt(prompt_length, all_rows)
        # The last new token is never fed back, so it takes no position.
        lengths = range(prompt_length, prompt_length + wanted)
        obstacle_at = partial(self._obstacle, prompt_length, all_rows=all_rows)
        if not (obstacle := wanted and obstacle_at(lengths[-1])):
            return wanted
        room = bisect_right(lengths, False, key=lambda length: bool(obstacle_at(length)))
        if insist:
            raise SashError(
                f"a prompt of {prompt_length:,} tokens leaves room for {room:,} new ones, not "
                f"max_tokens={wanted:,}: {obstacle}"
            )
        return room

    def forward(self, pieces: Sequence[Piece]) -> list[Tensor | None]:
        """Each piece's wanted rows of the top layer, if it has any."""
        rows = self._forward(self._steps.build(pieces))
        if rows is None:
            return [None] * len(pieces)
        counts = [max(0, p.stop - max(p.start, p.cone[-1].queries)) for p in pieces]
        return [own if len(own) else None for own in rows.split(counts)]

    def score(self, rows: Tensor, tokens: Sequence[int], top: int) -> list[Odds]:
        """What each row makes of its token."""
        scores: list[Odds] = []
        size = min(_SCORE_ROWS, max(1, _SCORE_LOGITS // self.decoder.spec.vocabulary))
        for block in rows.split(size):
            logits, sums = self.decoder.head(block)
            own = upload(tokens[len(scores) : len(scores) + len(block)], rows.device)
            chosen = logits.gather(1, own[:, None])[:, 0].tolist()
            for index, (logit, total) in enumerate(zip(chosen, sums.tolist(), strict=True)):
                scores.append(Odds(logit - total, likeliest(logits[index], total, top)))
            del logits  # or two blocks would be alive at once
        return scores

    def _obstacle(self, prompt_length: int, length: int, all_rows: bool = False) -> str | None:
        limit = self.decoder.spec.max_length
        if limit is not None and length > limit:
            return f"the model has {limit:,} positions"
        lease = self.cache.cold_lease(prompt_length, length, all_rows)
        if (needed := self.cache.bytes_needed([lease], self.chunk_size)) > self.cache.budget:
            return f"the cache would need {needed:,} bytes, and kv_budget is {self.cache.budget:,}"
        return None


def likeliest(logits: Tensor, log_sum_exp: float, count: int) -> list[tuple[int, float]]:
    if not count:
        return []
    values, tokens = (part.tolist() for part in logits.topk(count))
    return [(token, value - log_sum_exp) for token, value in zip(tokens, values, strict=True)]


def not_finite(values: Iterable[float]) -> SashError | None:
    if all(map(math.isfinite, values)):
        return None
    return SashError(
        "the model's logits are not finite: its weights are damaged, or its values "
        "overflow this dtype (float16 ends at 65,504; try bfloat16 or float32)"
    )
