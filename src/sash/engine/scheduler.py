"""Continuous batching: which requests share the next step, and what becomes of its results.

A request is admitted, in order of arrival, once the most that it can come to hold in its next
`TERM` tokens fits beside the running ones. If a further term does not fit, it goes back to the head
of the queue, and later resumes from what it left retained. So every admission makes progress.

There is no thread here. Whoever wants a result calls `advance`, and that serves every request.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter

import torch
from torch import Tensor

from sash.cache.lease import Lease
from sash.cache.plan import plan_reuse
from sash.cache.trail import common_pages
from sash.engine.request import Odds, Request
from sash.engine.runner import Runner, likeliest, not_finite
from sash.errors import SashError
from sash.model.step import Piece
from sash.paging import PAGE_SIZE

MAX_RUNNING = 64
TERM = 1024
_LOOK_AHEAD = 256  # waiting requests that a step considers
_POLL_SECONDS = 0.005


class Scheduler:
    def __init__(self, runner: Runner, reuse: bool) -> None:
        self._runner, self._cache = runner, runner.cache
        self.reuse = reuse
        self.waiting: list[Request] = []
        self.running: dict[Request, Lease] = {}
        self._cancelled: list[Request] = []
        # Re-entrant, because the garbage collector may close a dropped stream at any moment.
        self._lock = threading.RLock()
        self._busy = False
        self._no_room_in: Sequence[object] = ()

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.submitted = perf_counter()
        self.waiting.extend([request for request in requests if not request.finished])

    def advance(self) -> None:
        """Runs one step, or waits a moment while another thread does."""
        if self._lock.acquire(timeout=_POLL_SECONDS):
            try:
                self._busy = True
                self._step()
            finally:
                self._busy = False
                self._lock.release()

    def cancel(self, requests: Sequence[Request]) -> None:
        """Frees their pages at once or, if a step is in progress, before the next one."""
        if unfinished := [request for request in requests if not request.finished]:
            self._cancelled.extend(unfinished)
            if self._lock.acquire(blocking=False):
                try:
                    if not self._busy:
                        with self.bookkeeping():
                            self._sweep()
                finally:
                    self._lock.release()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No step runs and no page moves inside this."""
        with self._lock:
            was_busy, self._busy = self._busy, True
            try:
                yield
            finally:
                self._busy = was_busy

    @contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """For changes to who holds what. If Ctrl-C cuts one short, none of it is trusted."""
        with self.paused():
            try:
                yield
            except SashError:
                raise  # a refusal, which comes before any change
            except BaseException:
                for request in self.running:
                    request.error = SashError("the engine was interrupted during this request")
                    request.finished = True
                    if request in self.waiting:
                        self.waiting.remove(request)
                self.running.clear()
                self._cache.reset()
                raise

    @property
    def unpromised_bytes(self) -> int:
        leases = list(self.running.values())
        return self._cache.budget - self._cache.bytes_needed(leases, self._runner.chunk_size)

    def _step(self) -> None:
        started = perf_counter()
        with self.bookkeeping():
            self._sweep()
            pieces = self._schedule()
        if not pieces:
            return

        # This part changes nothing but keys that it would write again, so it may be interrupted.
        rows = self._runner.forward(list(pieces.values()))
        wanted = {
            request: own for request, own in zip(pieces, rows, strict=True) if own is not None
        }
        scores = {
            request: self._runner.score(
                own[: request.unscored],
                request.tokens[pieces[request].start + 1 : pieces[request].stop + 1],
                request.top,
            )
            for request, own in wanted.items()
            if request.unscored
        }
        drawing = [r for r in wanted if r.sampler and pieces[r].stop == len(r.tokens)]
        logits: dict[Request, tuple[Tensor, float]] = {}
        if drawing:
            block, sums = self._runner.decoder.head(torch.cat([wanted[r][-1:] for r in drawing]))
            logits = dict(zip(drawing, zip(block, sums.tolist(), strict=True), strict=True))

        with self.bookkeeping():
            for request, piece in pieces.items():
                self.running[request].advance(piece.stop, request.tokens)
                if request in scores:
                    self._record_scores(request, scores[request])
                if request in logits and not request.finished:
                    self._record_token(request, *logits[request], started)
            self._sweep()

    def _schedule(self) -> dict[Request, Piece]:
        """Every decoding request gets its row, and the prompts share one chunk."""
        for request, lease in list(self.running.items()):
            if lease.position == lease.length:
                self._renew(request, lease)
        self._admit()
        counts = dict.fromkeys(self.running, 1)
        unread = {r: lease.unread for r, lease in self.running.items() if lease.unread}
        counts |= _shares(unread, self._runner.chunk_size)
        pieces = {}
        for request, lease in self.running.items():
            if count := counts[request]:
                lease.grow(lease.position + count)
                request.peak_bytes = max(request.peak_bytes, lease.peak_bytes)
                tokens = request.tokens[lease.position : lease.position + count]
                pieces[request] = Piece(tokens, lease.position, lease.cone, lease.tables)
        return pieces

    def _renew(self, request: Request, lease: Lease) -> None:
        lease.length = min(request.final_rows, lease.length + TERM)
        if self.unpromised_bytes < 0:
            self.waiting.insert(0, request)
        elif self.reuse and self.waiting and len(self.running) == MAX_RUNNING:
            self.waiting.append(request)  # or endless requests could hold every place
        else:
            return
        lease.close()
        del self.running[request]

    def _admit(self) -> None:
        for request in self.waiting[:_LOOK_AHEAD]:
            if len(self.running) == MAX_RUNNING:
                return
            if self._follows_another(request):
                continue
            # Room comes only when a request ends or starts to decode, and planning takes time.
            state = [request, *((lease, lease.unread > 0) for lease in self.running.values())]
            if state == self._no_room_in:
                return
            rows, chunk_size = request.rows, self._runner.chunk_size
            length = min(request.final_rows, rows - 1 + TERM)
            lease = cold = self._cache.cold_lease(rows, length, all_rows=request.unscored > 0)
            if self.reuse and not request.unscored:
                coming = [
                    other.text
                    for other in self.waiting[:MAX_RUNNING]
                    if other is not request and other.salt == request.salt
                ]
                topology, trails = self._cache.topology, self._cache.trails
                plan = plan_reuse(topology, trails, request.tokens, coming, request.salt)
                warm = Lease(self._cache, plan, rows, length)
                # Windows to retain widen the cone, and only the bare one is known to fit.
                if self._cache.bytes_needed([warm], chunk_size) <= self._cache.budget:
                    lease = warm
            together = [*self.running.values(), lease]
            if self._cache.bytes_needed(together, chunk_size) > self._cache.budget:
                self._no_room_in = state
                return
            self.running[request] = request.lease = lease
            self.waiting.remove(request)
            if not request.drawn:
                request.reused_tokens = max(0, lease.start - cold.start)
            lease.open()

    def _follows_another(self, request: Request) -> bool:
        """Whether a running request is about to compute a prefix of this one."""
        for lease in self.running.values():
            if lease.unread and lease.trail and lease.trail.salt == request.salt:
                shared = common_pages(lease.trail.text, request.text)
                if shared * PAGE_SIZE > lease.position:
                    lease.retain(shared)
                    return True
        return False

    def _record_scores(self, request: Request, scores: list[Odds]) -> None:
        request.error = not_finite(odds.logprob for odds in scores)
        request.scores += scores
        if request.error or not (request.unscored or request.sampler):
            self._finish(request)

    def _record_token(
        self, request: Request, logits: Tensor, log_sum_exp: float, started: float
    ) -> None:
        assert request.sampler
        try:
            if error := not_finite([log_sum_exp]):
                raise error
            token = request.sampler.choose(logits)
        except SashError as error:
            request.error = error
            return self._finish(request)
        request.tokens.append(token)
        request.seconds.append(perf_counter() - (started if request.seconds else request.submitted))
        top = likeliest(logits, log_sum_exp, request.top)
        request.drawn.append(Odds(logits[token].item() - log_sum_exp, top))
        if token in request.end_tokens or len(request.drawn) == request.max_tokens:
            self._finish(request)
        return None

    def _sweep(self) -> None:
        while self._cancelled:
            if not (request := self._cancelled.pop(0)).finished:
                self._finish(request)

    def _finish(self, request: Request) -> None:
        if lease := self.running.get(request):
            lease.close()
        elif request in self.waiting:
            self.waiting.remove(request)
        request.finished = True
        self.running.pop(request, None)
        if not self._cache.used_bytes and not self.running:
            self._cache.reset()


def _shares(unread: Mapping[Request, int], room: int) -> dict[Request, int]:
    """The oldest prompt is sure of half. The rest goes to the shortest, so none waits for long."""
    shares = dict.fromkeys(unread, 0)
    if oldest := next(iter(unread), None):
        shares[oldest] = min(unread[oldest], -(-room // 2))
        room -= shares[oldest]
    for request in sorted(unread, key=unread.__getitem__):
        more = min(room, unread[request] - shares[request])
        shares[request] += more
        room -= more
    return shares
