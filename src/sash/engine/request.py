"""One sequence as the scheduler sees it: token ids in, token ids and log-probabilities out."""

from array import array
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from sash.cache.lease import Lease
from sash.cache.trail import Text, text_of
from sash.engine.sampler import Sampler
from sash.paging import PAGE_SIZE


class Odds(NamedTuple):
    """What the model thought of one token, and the likeliest ones in its place."""

    logprob: float
    top: list[tuple[int, float]]


class Request:
    """It may score its prompt, continue it, or do both. Only the scheduler writes to it."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler | None = None,
        max_tokens: int = 0,
        end_tokens: frozenset[int] = frozenset(),
        *,
        score: bool = False,
        top: int = 0,
        salt: str = "",
    ) -> None:
        self.tokens = array("q", prompt)  # new ones are appended
        self.sampler, self.max_tokens, self.end_tokens = sampler, max_tokens, end_tokens
        self.top, self.salt = top, salt
        self.prompt_length = len(prompt)
        self.final_rows = len(prompt) + max_tokens - 1  # the last token is never fed
        self._wanted_scores = len(prompt) - 1 if score else 0
        self.scores: list[Odds] = []
        self.drawn: list[Odds] = []  # appended last, so its length tells a reader what is there
        self.seconds: list[float] = []  # for each new token, the time of the steps that it took
        self.submitted = perf_counter()
        self.reused_tokens = self.peak_bytes = 0
        self.lease: Lease | None = None
        self.error: Exception | None = None
        self.finished = not (max_tokens or self._wanted_scores)
        self._text: Text = []

    @property
    def rows(self) -> int:
        """How many must have gone through the model before its next token, or its last score."""
        return min(len(self.tokens), self.final_rows)

    @property
    def unscored(self) -> int:
        return self._wanted_scores - len(self.scores)

    @property
    def text(self) -> Text:
        """The pages that it could take from another."""
        self._text += text_of(self.tokens[len(self._text) * PAGE_SIZE : self.rows - 1])
        return [] if self.unscored else self._text

    @property
    def progress(self) -> tuple[int, int]:
        """The prompt rows done, and to do in all. The total falls once reuse is known."""
        if (lease := self.lease) is None:
            return 0, self.rows
        total = lease.prompt_length - lease.start
        return total if self.drawn else lease.position - lease.start, total
