"""Drafts with a smaller model, which has a cache of its own."""

from collections.abc import Sequence

from sash.cache.prefix import common_length
from sash.cache.sequence import SequencePages
from sash.engine.scheduler import RESERVATION
from sash.engine.speculation.drafter import Frontier, Guess, ModelDrafter
from sash.engine.state import RequestState
from sash.engine.transaction import Transaction
from sash.kernels.step import Chunk
from sash.model.logits import Logits
from sash.model.runner import ModelRunner


class DraftModelDrafter(ModelDrafter):
    """Reads the request's tokens only when it is asked, and at most a chunk of them in a step."""

    def __init__(
        self,
        runner: ModelRunner,
        transaction: Transaction,
        reuse: bool,
        same_vocabulary: bool,
        state: RequestState,
        frontier: Frontier,
    ) -> None:
        super().__init__(state, frontier)
        self._runner, self._cache, self._transaction = runner, runner.cache, transaction
        self._reuse, self._same_vocabulary = reuse, same_vocabulary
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
            start = sequence.position
            stop = self._cache.extend(sequence, min(length, start + self._cache.chunk_size))
        tokens = [*state.tokens(start, min(stop, state.length)), *draft][: stop - start]
        # The last row is computed in any case, if its logits are wanted.
        del self._scratch[common_length(self._scratch, tokens[: length - 1 - start]) :]
        if not (new := tokens[len(self._scratch) :]):
            return None
        # The target may have more rows of padding in its vocabulary.
        known = [min(token, spec.vocabulary - 1) for token in new]
        chunk = Chunk(known, stop - len(new), sequence.plan.cone, sequence.tables, stop == length)
        logits: Logits | None
        if (hot := self._frontier.hot) and stop == length:
            logits = hot.logits(runner.decoder.output, spec.vocabulary, runner.hidden([chunk])[-1:])
        else:
            logits = runner.submit([chunk])().logits
        self._scratch = tokens
        return self._drawn(logits, draft, self._same_vocabulary) if logits else None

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
            right = common_length(self._scratch, actual)
            self._cache.commit(sequence, start + right, state.keys_between)
            self._scratch, self._length = [], state.length
