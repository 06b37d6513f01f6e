"""The engine: `add`, `abort` and `step`. `LLM` and the server are two drivers of it."""

import gc
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, NoReturn

from sash.cache import file
from sash.engine.capacity import Capacity
from sash.engine.config import EngineConfig
from sash.engine.fingerprint import Provenance
from sash.engine.inputs import InputProcessor
from sash.engine.request import EngineStats, Request, Stats, Update, ValidRequest
from sash.engine.sampler import SamplingState
from sash.engine.scheduler import Scheduled, Scheduler
from sash.engine.speculation.speculator import Speculator
from sash.engine.state import RequestState
from sash.engine.transaction import Transaction
from sash.engine.verify import add_scores, draw_tokens, overflowed
from sash.engine.vision import Vision
from sash.errors import SashError
from sash.kernels.interface import Draw
from sash.model.runner import ModelRunner, StepResult
from sash.model.spec import ModelSpec
from sash.system.machine import return_freed_memory
from sash.text.stream import ReplyStream


class _Submitted(NamedTuple):
    scheduled: list[Scheduled]
    wait: Callable[[], StepResult]
    is_queued: bool  # on a GPU, which draws its tokens too


class _Closed:
    """What an engine becomes, so that no holder of it keeps any of its parts alive."""

    def __getattr__(self, name: str) -> NoReturn:
        raise SashError("this LLM has been closed")

    def close(self, *_: object) -> None:
        pass

    abort = close


class Engine:
    """For one thread at a time, except that any may use `validated`, `stats` and `inputs`.

    `open_engine` assembles one. `runners` has the model's runner, and then any draft model's.
    """

    def __init__(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        inputs: InputProcessor,
        runners: Sequence[ModelRunner],
        speculator: Speculator | None,
        vision: Vision,
        provenance: Provenance,
        transaction: Transaction,
    ) -> None:
        self.config, self.spec, self.inputs, self.speculator = config, spec, inputs, speculator
        self.runner, self.provenance, self.folder = runners[0], provenance, provenance.folder
        self.cache, self._caches = self.runner.cache, [runner.cache for runner in runners]
        self.capacity = Capacity(self.cache, spec.max_length)
        self._scheduler, self._transaction = Scheduler(self.cache, config.reuse), transaction
        self._vision = vision
        self._states: dict[str, RequestState] = {}
        self._submitted = deque[_Submitted]()  # not yet finished: on a GPU, up to two
        self._updates: list[Update] = []

    def validated(self, request: Request) -> ValidRequest:
        """Fits the request to the capacity, compiles its grammar and fetches any vision tower.

        That may be slow.
        """
        request = self._vision.keyed(self.capacity.fit(request))
        if request.output_format.grammar:
            output_format = self.inputs.formats.loaded(request.output_format, request.salt)
            request = replace(request, output_format=output_format)
        return ValidRequest(request)

    def add(self, request: ValidRequest) -> None:
        inputs, output_format, constraint, reply = self.inputs, request.output_format, None, None
        if output_format.grammar:
            constraint = inputs.formats.constraint(output_format, request.max_tokens)
        if inputs.tokenizer:
            context = request.prompt if request.continues_prompt else ()
            stops, spells = request.params.stop, not request.params.skip_special_tokens
            reply = ReplyStream(inputs.tokenizer, output_format, stops, context, spells)
        state = RequestState(request, SamplingState(request, inputs.defaults, constraint), reply)
        state.may_draft = self.speculator is not None
        with self._changing():
            self._states[request.id] = state
            self._scheduler.add(state)
            if not state.rows:
                self._publish(state, Update(request.id, finish_reason="length"))

    def abort(self, request_id: str) -> None:
        """Frees the request's pages. It ignores an unknown id, or that of a finished request."""
        with self._changing():
            if state := self._states.pop(request_id, None):
                self._scheduler.remove(state)
                self._drop_unused()

    def step(self) -> list[Update]:
        """Runs one step. If it raises, no request has gained or lost anything unannounced."""
        started = perf_counter()
        self._recover()
        if failures := self._vision.advance(self._scheduler.running):
            with self._changing():
                for state, error in failures.items():
                    self._publish(state, Update(state.request.id, error=error))
        with self._changing():
            scheduled = [] if self._submitted else self._scheduler.schedule()
        if scheduled:
            self._submit(scheduled)
        if self._submitted:
            if self._submitted[0].is_queued:
                self._run_ahead()
            self._finish(self._submitted[0].wait(), started)
        elif self.cache.disk:
            self.cache.disk.wait()
        published, self._updates = self._updates, []
        return published

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            used_bytes=sum(cache.used_bytes for cache in self._caches),
            cached_bytes=sum(cache.prefixes.cached_bytes for cache in self._caches),
            budget_bytes=sum(cache.budget for cache in self._caches),
            context_length=self.capacity.context_length,
            lossy=self.spec.lossy,
        )

    def save_cache(self, path: Path, note: str, only: Request | None) -> None:
        self._recover()
        keys = None if only is None else self._vision.keyed(only).page_keys(only.prompt)
        file.save(self.cache, path, self.provenance.origin(), note, keys)

    def load_cache(self, path: Path) -> str:
        self._recover()
        saved = file.read(path, self.provenance.origin())
        saved.check_fits(self.cache)
        with self._changing():
            saved.add_to(self.cache)
        return saved.note

    def clear_cache(self) -> None:
        with self._changing():
            for cache in self._caches:
                cache.clear_prefixes()

    def setting(self) -> list[object]:
        """All that a result depends on, besides its request."""
        budget = self.config.kv_budget  # which may cut a reply short
        length = budget and self.capacity.context_length
        return [self.provenance.fingerprint(), self.inputs.digest(), budget, length]

    def image_setting(self) -> str:
        """What else the result of a request with images depends on."""
        return self._vision.identity()

    def close(self) -> None:
        """Finishes the cache folder's writes, and gives back all memory, threads and files."""
        if self.folder:
            self.folder.close()
        kernels, self.__class__ = self.runner.kernels, _Closed  # type: ignore[assignment]
        vars(self).clear()
        gc.collect()  # a request's parser is a cycle, and holds the tokenizer
        kernels.release()
        return_freed_memory()

    def _submit(self, scheduled: list[Scheduled]) -> None:
        draws, wait = list[Draw](), None
        # Beside a prompt's rows, a drafted one would cost as much as a step of its own.
        if self.speculator and self._scheduler.all_decode:
            with self._changing():
                self._drop_unused()  # scheduling may have preempted some
            rooms = [self._scheduler.draft_room(entry.state) for entry in scheduled]
            wait = self.speculator.decode(scheduled, rooms)
        chunks, row = [entry.chunk for entry in scheduled], 0
        for entry in scheduled:
            entry.first_row, row = row, row + entry.chunk.logit_rows
        if not self.speculator and self.runner.can_queue(chunks):
            ahead = len(self._submitted)
            with suppress(Exception):  # a grammar's: `draw_tokens` will fail that request alone
                draws = [e.state.sampling.next_draw(row, ahead) for row, e in enumerate(scheduled)]
        wait = wait or self.runner.submit(chunks, draws)
        self._submitted.append(_Submitted(scheduled, wait, bool(draws)))

    def _run_ahead(self) -> None:
        """Queues the next step on the GPU before the host waits for this one's tokens.

        Those stay on the device, where the next step reads them. If one of them ends its request,
        that request's row in the next step is wasted.
        """
        scheduler = self._scheduler
        with self._changing():
            # A row's keys do not depend on the token that is drawn from it.
            # If they are committed already, Ctrl-C has cut short an earlier try at running ahead.
            is_first_try = self._commit(self._submitted[0].scheduled)
            is_possible = all(state.can_run_ahead for state in scheduler.running)
            scheduled = (
                scheduler.schedule() if is_first_try and is_possible and scheduler.is_steady else []
            )
        if scheduled:
            self._submit(scheduled)

    def _finish(self, result: StepResult, started: float) -> None:
        """Samples the oldest step, verifies its drafts, commits its rows and makes its updates."""
        scheduler, (logits, scores) = self._scheduler, result
        with self._changing():
            scheduled, _, is_queued = self._submitted.popleft()
            live = []
            for entry, scored in zip(scheduled, scores, strict=True):
                if scheduler.running.get(entry.state) is not entry.sequence:  # it has ended since
                    continue
                entry.state.drafted_tokens += len(entry.draft)
                if entry.draft and logits and overflowed(entry, logits):
                    entry.state.may_draft = False
                    scheduler.preempt(entry.state)
                    continue
                if not entry.state.new_tokens:
                    add_scores(entry, scored)
                live.append(entry)
            if logits:
                draw_tokens(logits, [entry for entry in live if entry.chunk.logit_rows], is_queued)
            self._commit(live)
            now = perf_counter()
            for entry in live:
                entry.state.count_step(entry.update, started, now)
                self._publish(entry.state, entry.update)
            self._drop_unused()
        if self.speculator and logits:
            self.speculator.learn(live, logits)

    def _commit(self, scheduled: Sequence[Scheduled]) -> bool:
        """Commits the verified rows, and returns whether any had not been committed before."""
        committed = False
        for entry in scheduled:
            sequence, stop = entry.sequence, entry.verified_stop
            if sequence.position < stop and sequence in self.cache.running:
                self.cache.commit(sequence, stop, entry.state.keys_between)
                committed = True
        return committed

    def _drop_unused(self) -> None:
        """Drops the drafters of requests that no longer run, and a step that none waits for."""
        if self.speculator:
            self.speculator.keep_only(self._scheduler.running)
        if not self._scheduler.running:
            self._submitted.clear()
            self._vision.advance({})  # which drops an image that is half done

    def _publish(self, state: RequestState, update: Update) -> None:
        if update.error and update.tokens:  # without drafts, these would have come a step sooner
            self._updates.append(replace(update, error=None))
            update = Update(update.request_id, error=update.error)
        if update.is_last:
            self._scheduler.remove(state)
            update.stats = Stats(
                prompt_tokens=len(state.request.prompt),
                reused_tokens=state.reused_tokens,
                kv_bytes=state.peak_bytes,
                full_kv_bytes=self.cache.groups.full_attention_bytes(state.length - 1),
                prefill_seconds=state.prefill_seconds,
                decode_seconds=state.decode_seconds,
                kernel=self.runner.kernels.name,
                lossy=self.spec.lossy + (self._vision.lossy if state.request.images else ()),
                drafted_tokens=state.drafted_tokens,
                accepted_tokens=state.accepted_tokens,
                reasoning_tokens=state.reasoning_tokens,
            )
        # In this order, an interrupt gives the request a whole last update, or an error.
        self._updates.append(update)
        if update.is_last:
            del self._states[update.request_id]

    def _changing(self) -> Transaction:
        if self._transaction.cut_short:
            self._recover()
        return self._transaction

    def _recover(self) -> None:
        """After an interrupted change, empties the caches and fails every started request."""
        if not self._transaction.cut_short:
            return
        for cache in self._caches:
            cache.reset()
        self._scheduler = Scheduler(self.cache, self.config.reuse)
        self._drop_unused()
        for request_id, state in list(self._states.items()):
            if state.started:
                error = SashError("the engine was interrupted during this request")
                self._updates.append(Update(request_id, error=error))
                del self._states[request_id]
            else:
                self._scheduler.add(state)
        self._transaction.cut_short = False
