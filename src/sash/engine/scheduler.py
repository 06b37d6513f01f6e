"""Continuous batching: which requests share the next step, and with how many rows. Policy only.

Requests stand in line by ticket. The first starts once there is a place for it, and room for its
next `RESERVATION` tokens. If there is not, it preempts the running requests that have had their
turn or that overtook it; while even that would not be enough, later ones that fit may overtake it.
So nobody waits for more than one turn of each request ahead.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from sash.cache.manager import CacheManager
from sash.cache.sequence import SequencePages
from sash.engine.request import Update
from sash.engine.state import RequestState
from sash.kernels.step import Chunk

MAX_RUNNING = 64
RESERVATION = 1024  # tokens of cache reserved at a time; a turn is as many
# A request that had to be computed again gets a turn as long as that took, up to this. Otherwise
# long requests that take turns would spend nearly all their time on prefill.
LONGEST_TURN = 8 * RESERVATION
_LOOK_AHEAD = 256  # waiting requests that one step considers
_MAX_MISFITS = 16  # of those, how many may be found not to fit

_ticket = attrgetter("ticket")


@dataclass(slots=True)
class Scheduled:
    """One request's part in a step."""

    state: RequestState
    sequence: SequencePages
    chunk: Chunk
    update: Update  # what the step adds to the request
    draft: Sequence[int] = ()  # the guessed tokens at the end of the chunk
    first_row: int = 0  # the index of its first row among the step's logits

    def set_draft(self, draft: Sequence[int]) -> None:
        tokens = [self.chunk.tokens[0], *draft]
        self.draft, self.chunk = draft, self.chunk._replace(tokens=tokens, logit_rows=len(tokens))

    @property
    def verified_stop(self) -> int:
        """Where its verified rows end. Each token drawn after the first confirms a drafted row."""
        return self.chunk.stop - len(self.draft) + max(0, len(self.update.tokens) - 1)


class Scheduler:
    def __init__(self, cache: CacheManager, reuse: bool) -> None:
        self._cache, self._reuse = cache, reuse
        self.waiting: list[RequestState] = []  # by ticket
        self.running: dict[RequestState, SequencePages] = {}
        self._tickets = count()
        self._retry_admission = False  # whether anything has changed since admission last failed

    def add(self, state: RequestState) -> None:
        state.ticket, self._retry_admission = next(self._tickets), True
        self.waiting.append(state)

    def remove(self, state: RequestState) -> None:
        self._retry_admission = True
        if sequence := self.running.pop(state, None):
            state.peak_bytes = max(state.peak_bytes, sequence.peak_bytes)
            self._cache.free(sequence)
        else:
            del self.waiting[bisect_left(self.waiting, state.ticket, key=_ticket)]

    def schedule(self) -> list[Scheduled]:
        """Chooses the next step's rows, and allocates their pages.

        Every decoding request gets one row, and the prompts share `chunk_size`.
        """
        for state, sequence in list(self.running.items()):
            # The end of a prefill frees room, and the end of a turn allows a preemption.
            self._retry_admission |= sequence.position in (sequence.prefill_length, state.turn_end)
            if sequence.position == sequence.reserved:
                length = min(state.final_rows, sequence.reserved + RESERVATION)
                if not self._cache.reserve(sequence, length):
                    self.preempt(state)
        if self._retry_admission:
            self._admit()
            self._cache.restoring_bytes = 0
        uncomputed = {state: s.uncomputed for state, s in self.running.items() if s.uncomputed}
        shares, scheduled = self._shares(uncomputed) if uncomputed else {}, []
        for state, sequence in self.running.items():
            if (stop := sequence.position + shares.get(state, 1)) > sequence.position:
                self._cache.allocate(sequence, stop)
                chunk, update = state.chunk(sequence, stop), Update(state.request.id)
                scheduled.append(Scheduled(state, sequence, chunk, update))
        return scheduled

    @property
    def all_decode(self) -> bool:
        return not any(sequence.uncomputed for sequence in self.running.values())

    @property
    def is_steady(self) -> bool:
        """Whether the next `schedule` will give each running request a row, and do nothing else."""
        if self.waiting and self._retry_admission:
            return False
        return all(
            sequence.prefill_length < sequence.position < sequence.reserved
            and sequence.position != state.turn_end
            for state, sequence in self.running.items()
        )

    def draft_room(self, state: RequestState) -> int:
        """The longest draft that stays within the request's reservation and its turn."""
        sequence = self.running[state]
        stop = (
            sequence.reserved if self._had_turn(state) else min(sequence.reserved, state.turn_end)
        )
        return stop - sequence.position - 1 if state.may_draft else 0

    def preempt(self, state: RequestState) -> None:
        """Sends a running request back to wait. It resumes later, with the same results."""
        ticket = next(self._tickets) if self._had_turn(state) else state.ticket
        self.remove(state)
        state.ticket = ticket
        insort(self.waiting, state, key=_ticket)

    def _shares(self, uncomputed: Mapping[RequestState, int]) -> dict[RequestState, int]:
        """The rows of each prompt. One that waits for an image's vectors gets none."""
        starts = {state: self.running[state].position for state in uncomputed}
        ready = {s: rows for s, rows in uncomputed.items() if not s.unseen_image(starts[s])}
        shares = dict.fromkeys(uncomputed, 0)
        for state, rows in _divided(ready, self._cache.chunk_size).items():
            start = starts[state]
            shares[state] = rows and state.chunk_stop(start, start + rows) - start
        return shares

    def _admit(self) -> None:
        """Starts the waiting requests that fit, preempting others where that is allowed."""
        misfits, any_follower = 0, False
        for state in self.waiting[:_LOOK_AHEAD]:
            # Once one has been passed over, those behind it may only take what is free.
            victims = [] if misfits else self._victims(state)
            if len(self.running) - len(victims) >= MAX_RUNNING or misfits == _MAX_MISFITS:
                break
            length = min(state.final_rows, state.rows - 1 + RESERVATION)
            if (sequence := self._match(state, length)) is None:
                any_follower = True
            elif self._has_room(sequence, length):
                self._start(state, sequence, length)
            elif victims and self._cache.fits(sequence, length, [self.running[v] for v in victims]):
                while sequence and victims and not self._has_room(sequence, length):
                    self.preempt(victims.pop())
                    sequence = self._match(state, length)
                if sequence and self._has_room(sequence, length):
                    self._start(state, sequence, length)
                return  # the line has changed, so the next step looks at it afresh
            else:
                misfits += 1
        # One that waits for another's prefill, or for the disk, may start after any step.
        self._retry_admission = any_follower

    def _victims(self, first_in_line: RequestState) -> list[RequestState]:
        """The running requests that this one may preempt, with the first choice last."""
        overtakers = [state for state in self.running if state.ticket > first_in_line.ticket]
        served = [s for s in self.running if s.ticket < first_in_line.ticket and self._had_turn(s)]
        return sorted(overtakers, key=_ticket) + served[::-1]

    def _had_turn(self, state: RequestState) -> bool:
        return self.running[state].position >= state.turn_end

    def _has_room(self, sequence: SequencePages, length: int) -> bool:
        return len(self.running) < MAX_RUNNING and self._cache.fits(sequence, length)

    def _match(self, state: RequestState, length: int) -> SequencePages | None:
        salt, blocks = state.request.salt, state.request.blocks
        if not self._reuse or state.unscored:
            return self._cache.cold(state.rows, state.unscored > 0, blocks)
        upcoming = (
            other.page_keys()
            for other in self.waiting[:MAX_RUNNING]
            if other is not state and other.request.salt == salt and not other.unscored
        )
        return self._cache.match(
            state.page_keys(), state.rows, length, salt, upcoming, state, blocks
        )

    def _start(self, state: RequestState, sequence: SequencePages, length: int) -> None:
        if not state.started:
            state.started, state.reused_tokens = True, sequence.reused_tokens
        self._cache.reserve(sequence, length)
        del self.waiting[bisect_left(self.waiting, state.ticket, key=_ticket)]
        self.running[state] = sequence
        recomputed = sequence.uncomputed if state.new_tokens else 0
        state.turn_end = state.rows - 1 + min(max(RESERVATION, recomputed), LONGEST_TURN)


def _divided(uncomputed: Mapping[RequestState, int], room: int) -> dict[RequestState, int]:
    """Divides a step's prompt rows: half to the oldest prompt, and the rest to the shortest."""
    shares = dict.fromkeys(uncomputed, 0)
    if oldest := next(iter(uncomputed), None):
        shares[oldest] = min(uncomputed[oldest], -(-room // 2))
        room -= shares[oldest]
    for state in sorted(uncomputed, key=uncomputed.__getitem__):
        more = min(room, uncomputed[state] - shares[state])
        shares[state] += more
        room -= more
    return shares
