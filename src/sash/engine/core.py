"""The engine: `add`, `abort` and `step`. `LLM` and the server are two drivers of it."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter

from sash.cache import file
from sash.cache.disk import DiskCache
from sash.cache.folder import DEFAULT_BUDGET, CacheFolder
from sash.cache.prefix import page_keys
from sash.cache.sequence import SequencePages
from sash.engine.config import EngineConfig
from sash.engine.fingerprint import fingerprint_of
from sash.engine.loading import read_model
from sash.engine.pipeline import Pipeline
from sash.engine.request import EngineStats, Request, Stats, Update
from sash.engine.sampler import SamplingState
from sash.engine.scheduler import Scheduler
from sash.engine.speculation.draft_model import DraftModel
from sash.engine.speculation.loading import DraftLoader
from sash.engine.speculation.speculator import Speculator
from sash.engine.state import RequestState
from sash.engine.verify import NOT_FINITE, Rows, draw_tokens
from sash.errors import PromptTooLong, SashError
from sash.kernels.paths import choose_device, engine_kernels
from sash.model.fit import check_pair_fits
from sash.model.logits import Logits
from sash.model.logprobs import TokenLogprob
from sash.model.open import open_model
from sash.model.runner import Wanted
from sash.model.step import Chunk
from sash.text.stream import ReplyStream

DEFAULT_CHUNK_SIZES = {"cpu": 512, "cuda": 2048}

_ENDLESS = 1 << 29  # tokens, past which a stream counts as having no limit


class Engine:
    """For one thread at a time, except that any may use `validated`, `stats` and `inputs`."""

    def __init__(
        self, config: EngineConfig, chunk_sizes: Mapping[str, int] = DEFAULT_CHUNK_SIZES
    ) -> None:
        self.config, self.device = config, choose_device(config.device)
        budget = config.cache_dir_budget or DEFAULT_BUDGET
        self.folder = CacheFolder(Path(config.cache_dir), budget) if config.cache_dir else None
        kernels = engine_kernels(self.device, config.threads)
        chunk_size = config.chunk_size or chunk_sizes[self.device.partition(":")[0]]
        checkpoint, spec, load_inputs, self._config_digest = read_model(config)
        self._gguf_options = spec.lossy if checkpoint.header else None
        draft = None if config.draft is None else DraftLoader(config, spec, kernels)
        if draft:
            check_pair_fits(spec, draft.spec, checkpoint.dtype, config.dtype, kernels)
        opened, self.inputs = open_model(
            checkpoint,
            spec,
            kernels,
            config.dtype,
            config.kv_budget,
            chunk_size,
            load_inputs,
            budget_share=1 - draft.budget_share if draft else 1,
        )
        models = [draft.load(opened, self.inputs.tokenizer)] if draft else []
        self._draft_models = [model for model in models if isinstance(model, DraftModel)]
        by_default = kernels.repeatable or draft is not None
        speculates = by_default if config.speculate is None else config.speculate
        self.speculator = Speculator(spec.vocabulary, *models) if speculates else None
        self._model, self.runner, self.dtype = opened, opened.runner, opened.dtype
        named = opened.byte_inputs or spec.is_stored_quantized
        inputs = f"{opened.input_precision} inputs"
        self.spec = replace(spec, lossy=(*spec.lossy, inputs)) if named else spec
        self.cache = self.runner.cache
        if self.folder:
            self.cache.disk = DiskCache(self.cache, self.folder, self.fingerprint())
        self._scheduler = Scheduler(self.cache, config.reuse)
        graphs = None if speculates else self.runner.graphs
        self._pipeline = graphs and Pipeline(graphs, self.cache)
        self._states: dict[str, RequestState] = {}
        self._updates: list[Update] = []
        self._consistent = True
        self.inputs.max_prompt = self.context_length

    def validated(self, request: Request) -> Request:
        """Refuses a request that could never run, or lowers a default `max_tokens` to the room
        there is. It compiles the grammar too, so a driver may call it to keep that out of `add`."""
        length, wanted = len(request.prompt), request.max_tokens
        obstacle = partial(self._obstacle, self.check_prompt(length, request.scores_prompt))
        # The last new token is never computed, so it takes no position.
        if wanted and (cause := obstacle(length + wanted - 1)):
            room = bisect_right(range(wanted), False, key=lambda n: bool(obstacle(length + n)))
            if request.params.max_tokens:
                raise SashError(
                    f"a prompt of {length:,} tokens leaves room for {room:,} new ones, "
                    f"not max_tokens={wanted:,}: {cause}"
                )
            request = replace(request, max_tokens=room)
        if request.output_format.grammar:
            self.inputs.formats.load(request.output_format)
        return request

    def check_prompt(self, length: int, all_rows: bool = False) -> SequencePages:
        """Refuses a prompt of that length if it could never run, even alone."""
        if cause := self._obstacle(cold := self.cache.cold(length, all_rows), length):
            message = f"the prompt of {length:,} tokens is too long: {cause}"
            raise PromptTooLong(message, length, min(length - 1, self.context_length or length))
        return cold

    @cached_property
    def context_length(self) -> int | None:
        """The longest prompt that the model's positions and `kv_budget` allow, if there is one."""
        lengths = range(1, (self.spec.max_length or _ENDLESS) + 1)
        fitting = bisect_right(
            lengths, False, key=lambda n: bool(self._obstacle(self.cache.cold(n), n))
        )
        return None if fitting == _ENDLESS else fitting

    def add(self, request: Request) -> None:
        request = self.validated(request)
        inputs, output_format, constraint, reply = self.inputs, request.output_format, None, None
        if output_format.grammar:
            constraint = inputs.formats.constraint(output_format, request.max_tokens)
        if inputs.tokenizer:
            context = request.prompt if request.continues_prompt else ()
            stops, spells = request.params.stop, not request.params.skip_special_tokens
            reply = ReplyStream(inputs.tokenizer, output_format, stops, context, spells)
        state = RequestState(request, SamplingState(request, inputs.defaults, constraint), reply)
        state.may_draft = self.speculator is not None
        with self._bookkeeping():
            self._states[request.id] = state
            self._scheduler.add(state)
            if not state.rows:
                self._publish(state, Update(request.id, finish_reason="length"))

    def abort(self, request_id: str) -> None:
        """Frees its pages. An id that is unknown, or whose request has finished, is passed over."""
        with self._bookkeeping():
            if state := self._states.pop(request_id, None):
                self._scheduler.remove(state)
                self._close_drafters()

    def step(self) -> list[Update]:
        """Runs one batch. If it raises, no request has gained or lost anything unannounced."""
        started = perf_counter()
        self._recover()
        pipeline, scheduler = self._pipeline, self._scheduler
        if pipeline:
            batch = pipeline.advance(scheduler, self._bookkeeping)
        else:
            with self._bookkeeping():
                batch = scheduler.schedule()
        if batch:
            self._run(batch, started)
        elif pipeline and pipeline.is_busy:
            logits = pipeline.wait()
            with self._bookkeeping():
                for state, update in pipeline.finish(scheduler, logits):
                    state.decode_seconds += perf_counter() - started
                    self._publish(state, update)
        elif self.cache.disk:
            self.cache.disk.wait()
        published, self._updates = self._updates, []
        return published

    def stats(self) -> EngineStats:
        caches = [self.cache, *(model.cache for model in self._draft_models)]
        return EngineStats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            used_bytes=sum(cache.used_bytes for cache in caches),
            cached_bytes=sum(cache.prefixes.cached_bytes for cache in caches),
            budget_bytes=sum(cache.budget for cache in caches),
            context_length=self.context_length,
            lossy=self.spec.lossy,
        )

    def save_cache(self, path: Path, note: str, only: Sequence[int] | None) -> None:
        self._recover()
        file.save(self.cache, path, self.origin(), note, None if only is None else page_keys(only))

    def load_cache(self, path: Path) -> str:
        self._recover()
        saved = file.read(path, self.origin())
        saved.check_fits(self.cache)
        with self._bookkeeping():
            saved.add_to(self.cache)
        return saved.note

    def clear_cache(self) -> None:
        with self._bookkeeping():
            self.cache.clear_prefixes()
        for model in self._draft_models:
            model.clear_cache()

    def fingerprint(self) -> dict[str, str]:
        """All that cached keys depend on. The first call reads the weight files, to hash them."""
        return fingerprint_of(self._model, self._config_digest, self.folder)

    def origin(self) -> file.Origin:
        if not self.config.reuse:
            raise SashError("this engine has reuse=False, so it has no cache to save or load")
        return file.Origin(self.fingerprint(), self._gguf_options)

    def _obstacle(self, cold: SequencePages, length: int) -> str:
        """Why it could not grow to that length, if it could not."""
        if (limit := self.spec.max_length) is not None and length > limit:
            return f"the model has {limit:,} positions"
        if (needed := self.cache.bytes_needed(cold, length)) > self.cache.budget:
            return f"the cache would need {needed:,} bytes, and kv_budget is {self.cache.budget:,}"
        return ""

    def _run(self, batch: dict[RequestState, Chunk], started: float) -> None:
        # Beside a prompt's rows, a drafted one would cost as much as a step of its own.
        speculator = self.speculator if self._scheduler.all_decode else None
        drafts = self._add_drafts(speculator, batch) if speculator else {}
        wanted = {s: _wanted(s, chunk, len(drafts.get(s, ()))) for s, chunk in batch.items()}
        computing = perf_counter()
        scores, logits = self.runner.run(list(batch.values()), list(wanted.values()))
        if speculator:
            rows = len(batch) + sum(map(len, drafts.values()))
            speculator.costs.record(len(batch), rows, perf_counter() - computing)
        with self._bookkeeping():
            updates = dict(
                zip(batch, map(self._scored, batch, batch.values(), scores), strict=True)
            )
            if logits:
                self._sample(logits, wanted, drafts, updates, started)
            for state, update in updates.items():
                if sequence := self._scheduler.running.get(state):
                    # Of the drafted rows, one is right for each token after the first.
                    rejected = len(drafts.get(state, ())) - max(0, len(update.tokens) - 1)
                    self.cache.commit(sequence, batch[state].stop - rejected, state.tokens)
                    self._publish(state, update)
            self._close_drafters()

    def _add_drafts(
        self, speculator: Speculator, batch: dict[RequestState, Chunk]
    ) -> dict[RequestState, list[int]]:
        """Lengthens the batch's chunks."""
        running = self._scheduler.running
        drafts = speculator.propose(running, {s: self._scheduler.draft_room(s) for s in batch})
        with self._bookkeeping():
            for state, draft in drafts.items():
                chunk = batch[state]
                stop = self.cache.extend(running[state], chunk.stop + len(draft))
                del draft[stop - chunk.stop :]
                batch[state] = chunk._replace(tokens=[*chunk.tokens, *draft])
        return drafts

    def _close_drafters(self) -> None:
        if self.speculator:
            self.speculator.keep_only(self._scheduler.running)

    def _scored(self, state: RequestState, chunk: Chunk, scores: Sequence[TokenLogprob]) -> Update:
        # After a preemption, it computes again rows whose scores it has already given.
        scores = scores[len(state.request.prompt) - 1 - state.unscored - chunk.start :]
        update = Update(state.request.id, prompt_logprobs=scores)
        if not state.new_tokens:
            sequence = self._scheduler.running[state]
            update.prefilled = chunk.stop - sequence.start, sequence.prefill_length - sequence.start
        state.unscored -= len(scores)
        if scores and not all(math.isfinite(score.logprob) for score in scores):
            update.error = SashError(NOT_FINITE)
        elif not state.request.max_tokens and chunk.stop == state.rows:
            update.finish_reason = "length"
        return update

    def _sample(
        self,
        logits: Logits,
        wanted: Mapping[RequestState, Wanted],
        drafts: Mapping[RequestState, Sequence[int]],
        updates: Mapping[RequestState, Update],
        started: float,
    ) -> None:
        requests, stop = [], 0
        for state, asked in wanted.items():
            first, stop, draft = stop, stop + asked.logit_rows, drafts.get(state, ())
            state.drafted_tokens += len(draft)
            if draft and not all(map(math.isfinite, logits.log_sum_exp[first:stop])):
                # A wrong token may overflow where the right one would not, and a weight of zero
                # does not mask its values. So the request starts again from clean pages.
                state.may_draft = False
                self._scheduler.preempt(state)
            elif asked.logit_rows:
                requests.append(Rows(state, updates[state], first, draft))
        draw_tokens(logits, requests)
        now = perf_counter()
        for state, update, *_ in requests:
            if update.prefilled:
                state.prefill_seconds = now - state.added_at
            else:
                state.decode_seconds += now - started

    def _publish(self, state: RequestState, update: Update) -> None:
        if update.error and update.tokens:  # they would have had steps of their own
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
                kernel=self.runner.decoder.kernels.name,
                lossy=self.spec.lossy,
                drafted_tokens=state.drafted_tokens,
                accepted_tokens=state.accepted_tokens,
                reasoning_tokens=state.reasoning_tokens,
            )
        self._updates.append(update)
        if update.is_last:
            del self._states[update.request_id]

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """For changes to who holds what. If Ctrl-C cuts one short, the next call finds it so."""
        self._recover()
        self._consistent = False
        yield
        self._consistent = True

    def _recover(self) -> None:
        """After an interrupted change, trusts neither the cache nor any started request."""
        if self._consistent:
            return
        self.cache.reset()
        if self._pipeline:
            self._pipeline.clear()
        self._scheduler = Scheduler(self.cache, self.config.reuse)
        for request_id, state in list(self._states.items()):
            if state.started:
                error = SashError("the engine was interrupted during this request")
                self._updates.append(Update(request_id, error=error))
                del self._states[request_id]
            else:
                self._scheduler.add(state)
        self._consistent = True


def _wanted(state: RequestState, chunk: Chunk, drafted: int) -> Wanted:
    draws = chunk.stop >= state.length and state.request.max_tokens > 0
    targets = state.request.prompt[chunk.start + 1 : chunk.stop + 1] if state.unscored else ()
    return Wanted(targets, state.request.params.top_logprobs, 1 + drafted if draws else 0)
