"""How long a request may be: the limits that the model's positions and `kv_budget` set."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from sash.cache.manager import CacheManager
from sash.cache.sequence import SequencePages
from sash.engine.request import Request
from sash.errors import PromptTooLong, SashError

_ENDLESS = 1 << 29  # tokens, past which a stream counts as having no limit


class Capacity:
    """It reads nothing that a step changes, so any thread may use it."""

    def __init__(self, cache: CacheManager, max_length: int | None) -> None:
        self._cache, self._max_length = cache, max_length

    def fit(self, request: Request) -> Request:
        """Refuses a request that could never run, or lowers a default `max_tokens` to the room."""
        length, wanted = len(request.prompt), request.max_tokens
        cold = self.check_prompt(length, request.scores_prompt, request.blocks)
        obstacle = partial(self._obstacle, cold)
        # The last new token is never computed, so it takes no position.
        if not wanted or not (cause := obstacle(length + wanted - 1)):
            return request
        room = bisect_right(range(wanted), False, key=lambda n: bool(obstacle(length + n)))
        if request.params.max_tokens:
            raise SashError(
                f"a prompt of {length:,} tokens leaves room for {room:,} new ones, "
                f"not max_tokens={wanted:,}: {cause}"
            )
        return replace(request, max_tokens=room)

    def check_prompt(
        self, length: int, all_rows: bool = False, blocks: Sequence[range] = ()
    ) -> SequencePages:
        """Refuses a prompt of that length if it could never run, even alone."""
        if cause := self._obstacle(cold := self._cache.cold(length, all_rows, blocks), length):
            message = f"the prompt of {length:,} tokens is too long: {cause}"
            raise PromptTooLong(message, length, min(length - 1, self.context_length or length))
        return cold

    @cached_property
    def context_length(self) -> int | None:
        """The longest prompt that can run, or None if there is no limit."""
        lengths = range(1, (self._max_length or _ENDLESS) + 1)
        fitting = bisect_right(
            lengths, False, key=lambda n: bool(self._obstacle(self._cache.cold(n), n))
        )
        return None if fitting == _ENDLESS else fitting

    def _obstacle(self, cold: SequencePages, length: int) -> str:
        """Says why the sequence could not grow to that length. It is empty if it could."""
        if self._max_length is not None and length > self._max_length:
            return f"the model has {self._max_length:,} positions"
        if (needed := self._cache.bytes_needed(cold, length)) > (budget := self._cache.budget):
            return f"the cache would need {needed:,} bytes, and kv_budget is {budget:,}"
        return ""
