"""Drafts with a smaller model, which has a cache of its own."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from sash.cache.sequence import SequencePages
from sash.engine.scheduler import RESERVATION
from sash.engine.speculation.drafter import Guess, ModelDrafter
from sash.engine.state import RequestState
from sash.engine.transaction import Transaction
from sash.kernels.step import Chunk
from sash.model.runner import ModelRunner


class DraftModelDrafter(ModelDrafter):
    """Reads the request's tokens only when it is asked, and at most a chunk of them in a step."""

    def __init__(
        self,
        runner: ModelRunner,
        transaction: Transaction,
        reuse: bool,
        state: RequestState,
        _: SequencePages,
    ) -> None:
        super().__init__()
        self._runner, self._cache, self._transaction = runner, runner.cache, transaction
        self._reuse, self._state = reuse, state
        self._sequence: SequencePages | None = None
        self._scratch: list[int] = []  # the tokens of the rows past its committed position
        self._length = 0  # the request's, when those were computed

    def guess(self, draft: Sequence[int]) -> Guess | None:
        runner, state = self._runner, self._state
        length, spec = state.length + len(draft), runner.decoder.spec
        with self._transaction:
            if length > (spec.max_length or length) or not (sequence := self._reserved(length)):
                return None
            self._commit(sequence)
            start = sequence.position + len(self._scratch)
            stop = self._cache.extend(
                sequence, min(length, sequence.position + self._cache.chunk_size)
            )
        if stop <= start:
            return None
        tokens = [*state.tokens(min(start, state.length), min(stop, state.length))]
        tokens += draft[max(0, start - state.length) : max(0, stop - state.length)]
        # The target may have more rows of padding in its vocabulary.
        known = [min(token, spec.vocabulary - 1) for token in tokens]
        chunk = Chunk(known, start, sequence.plan.cone, sequence.tables, int(stop == length))
        logits = runner.submit([chunk])().logits
        self._scratch += tokens
        return self._rated(*logits.likeliest()) if logits else None

    def close(self) -> None:
        if self._sequence and self._sequence in self._cache.running:
            self._commit(self._sequence)
            self._cache.free(self._sequence)

    def _reserved(self, length: int) -> SequencePages | None:
        """Returns the draft's sequence with that length reserved, or None if there is no room."""
        cache, state, sequence = self._cache, self._state, self._sequence
        wanted = min(state.final_rows, length + RESERVATION)
        if not sequence or sequence not in cache.running:
            self._scratch, salt = [], state.request.salt
            if self._reuse:
                sequence = cache.match(state.page_keys(), state.length, wanted, salt, ())
            else:
                sequence = cache.cold(state.length)
            self._sequence = sequence
        if sequence and (sequence.reserved >= length or cache.reserve(sequence, wanted)):
            return sequence
        return None

    def _commit(self, sequence: SequencePages) -> None:
        """Once the request has moved on, keeps the rows that were right, and drops the others."""
        state, start = self._state, sequence.position
        if self._length != state.length:
            # The last token's row is computed again, for its logits.
            actual = state.tokens(start, min(start + len(self._scratch), state.length - 1))
            right = sum(takewhile(bool, map(eq, self._scratch, actual)))
            self._cache.commit(sequence, start + right, state.tokens)
            self._scratch, self._length = [], state.length
