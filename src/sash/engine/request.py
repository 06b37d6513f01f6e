"""One sequence as the scheduler sees it: token ids in, token ids and log-probabilities out."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from time import perf_counter

from sash.cache.lease import Lease
from sash.cache.trail import Text, text_of
from sash.engine.sampler import Sampler


class Request:
    """Without a sampler it scores its prompt. Only the scheduler writes to it."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler | None = None,
        max_tokens: int = 0,
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        self.tokens = array("q", prompt)  # new ones are appended
        self.sampler, self.max_tokens, self.end_tokens = sampler, max_tokens, end_tokens
        # The last token is never fed: no row of it is wanted.
        self.prompt_rows = len(prompt) if sampler else len(prompt) - 1
        self.final_rows = len(prompt) + max_tokens - 1
        self.logprobs: list[float] = []  # appended last, so its length tells a reader what is there
        self.seconds: list[float] = []  # for each new token, the time of the steps that it took
        self.submitted = perf_counter()
        self.reused_tokens = 0
        self.lease: Lease | None = None
        self.error: Exception | None = None
        self.finished = False

    @cached_property
    def text(self) -> Text:
        """The pages of the prompt that it could take from another."""
        return text_of(self.tokens[: self.prompt_rows - 1]) if self.sampler else []

    @property
    def progress(self) -> tuple[int, int]:
        """The prompt rows done, and to do in all. The total falls once reuse is known."""
        if self.lease is None:
            return 0, self.prompt_rows
        done = min(self.lease.position, self.prompt_rows)
        return done - self.lease.start, self.prompt_rows - self.lease.start
