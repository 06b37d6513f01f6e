"""Drafts with a smaller model, which has a cache of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from operator import eq

from sash.cache.sequence import SequencePages
from sash.engine.scheduler import RESERVATION
from sash.engine.speculation.drafter import Drafter, Guess, ModelDrafter
from sash.engine.state import RequestState
from sash.model.runner import ModelRunner, Wanted
from sash.model.step import Chunk


class DraftModel:
    def __init__(self, runner: ModelRunner, reuse: bool) -> None:
        self.runner, self.cache, self.reuse = runner, runner.cache, reuse
        self._consistent = True

    def __call__(self, state: RequestState, _: SequencePages) -> Drafter:
        return _Drafter(self, state)

    def clear_cache(self) -> None:
        with self.bookkeeping():
            self.cache.clear_prefixes()

    @contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """If Ctrl-C cuts one short, the next empties the cache, and each drafter starts afresh."""
        if not self._consistent:
            self.cache.reset()
        self._consistent = False
        yield
        self._consistent = True


class _Drafter(ModelDrafter):
    """Reads the request's tokens only when it is asked, and at most a chunk of them in a step."""

    def __init__(self, model: DraftModel, state: RequestState) -> None:
        super().__init__()
        self._model, self._cache, self._state = model, model.cache, state
        self._sequence: SequencePages | None = None
        self._scratch: list[int] = []  # the tokens of the rows past its committed position
        self._length = 0  # the request's, when those were computed

    def guess(self, draft: Sequence[int]) -> Guess | None:
        runner, state = self._model.runner, self._state
        length, spec = state.length + len(draft), runner.decoder.spec
        with self._model.bookkeeping():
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
        chunk = Chunk(known, start, sequence.plan.cone, sequence.tables)
        _, logits = runner.run([chunk], [Wanted(logit_rows=int(stop == length))])
        self._scratch += tokens
        return self._rated(*logits.likeliest()) if logits else None

    def close(self) -> None:
        with self._model.bookkeeping():
            if self._sequence and self._sequence in self._cache.running:
                self._commit(self._sequence)
                self._cache.free(self._sequence)

    def _reserved(self, length: int) -> SequencePages | None:
        """Its sequence, with room for that length. None while there is no room."""
        cache, state, sequence = self._cache, self._state, self._sequence
        wanted = min(state.final_rows, length + RESERVATION)
        if not sequence or sequence not in cache.running:
            self._scratch, salt = [], state.request.salt
            if self._model.reuse:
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
