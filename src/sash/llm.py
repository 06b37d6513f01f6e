"""`sash.LLM`: the engine for callers that wait."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sash.cache.file import StaleCache
from sash.cache.paged import PagedCache
from sash.engine.blocking import BlockingDriver
from sash.engine.config import EngineConfig
from sash.engine.inputs import InputProcessor, Prompt
from sash.engine.loading import open_engine
from sash.engine.options import check_names, options_of
from sash.engine.request import Request, Update
from sash.errors import SashError, prefixed_errors
from sash.output import Output, Transcript
from sash.text.prompt.messages import Message
from sash.text.reply.output import CallDelta, Delta, joined
from sash.text.tokenizer import Tokenizer

Progress = Callable[[int, int], None]  # takes the prompt tokens computed so far, and in all


class Stream(Iterator[str]):
    """Yields text as it comes. Closing or dropping it frees the request's pages.

    If set, `on_reasoning` and `on_tool_call` are called with a reply's other parts as those come.
    """

    def __init__(self, updates: Generator[Update, None, None]) -> None:
        self.on_reasoning: Callable[[str], object] | None = None
        self.on_tool_call: Callable[[CallDelta], object] | None = None
        self._updates, self._transcript, self._pending = updates, Transcript(), deque[Delta]()

    def __next__(self) -> str:
        while True:
            while not self._pending:
                self._transcript.add(update := next(self._updates))
                self._pending += joined(update.deltas)
            if isinstance(delta := self._pending.popleft(), CallDelta):
                if self.on_tool_call:
                    self.on_tool_call(delta)
            elif delta.channel == "content":
                return delta.text
            elif self.on_reasoning:
                self.on_reasoning(delta.text)

    def finish(self) -> Output:
        """Runs to the end, if it has not got there, and returns the whole output."""
        for _ in self:
            pass
        return _output_of(self._transcript)

    def close(self) -> None:
        self._pending.clear()
        self._updates.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LLM:
    """A language model, from a folder or a hub name. Any number of threads may share it.

    Its keywords are the fields of `EngineConfig`, and a request's those of `SamplingParams`, with
    the schema and tools besides. docs/engine.md lists them.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        check_names(options, [option.name for option in options_of(EngineConfig)])
        engine = self.engine = open_engine(EngineConfig(model, **options))
        self.spec, self.dtype = engine.spec, engine.provenance.model.dtype
        self.device, self._driver = engine.runner.kernels.arrays.device, BlockingDriver(engine)

    @property
    def inputs(self) -> InputProcessor:
        return self.engine.inputs

    @property
    def cache(self) -> PagedCache:
        return self.engine.cache

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.inputs.tokenizer

    def close(self) -> None:
        """Gives back the model's memory, threads and files. Any later call is refused."""
        self._driver.between_steps(lambda: self.engine.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self, prompt: Prompt, *, progress: Progress | None = None, **options: Any
    ) -> Output:
        """Continues a text or a list of token ids."""
        with Stream(self._run(self.inputs.text([prompt], options), progress)) as stream:
            return stream.finish()

    def generate_many(
        self, prompts: Iterable[Prompt], *, progress: Progress | None = None, **options: Any
    ) -> list[Output]:
        """Continues the prompts together. Each output is what `generate` would give, in order."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise SashError("generate_many takes a list of prompts; for one, use generate")
        return self._outputs(self.inputs.text(prompts, options, numbered=True), progress, "prompt")

    def stream(self, prompt: Prompt, *, progress: Progress | None = None, **options: Any) -> Stream:
        """As `generate`, but yields the text as it comes."""
        self.inputs.require_tokenizer("streaming text")
        return Stream(self._run(self.inputs.text([prompt], options), progress))

    def chat(self, messages: Sequence[Message], **options: Any) -> Output:
        """Answers a conversation, through the model's chat template."""
        with self.stream_chat(messages, **options) as stream:
            return stream.finish()

    def chat_many(
        self,
        conversations: Iterable[Sequence[Message]],
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> list[Output]:
        """Answers the conversations together. Each output is what `chat` would give, in order."""
        if isinstance(conversations, str | bytes) or not isinstance(conversations, Iterable):
            raise SashError("chat_many takes a list of conversations; for one, use chat")
        requests = []
        for index, messages in enumerate(conversations):
            with prefixed_errors(f"conversation {index}: "):
                requests.append(self.inputs.chat(messages, options))
        return self._outputs(requests, progress, "conversation")

    def stream_chat(
        self, messages: Sequence[Message], *, progress: Progress | None = None, **options: Any
    ) -> Stream:
        """As `chat`, but yields the text as it comes."""
        return Stream(self._run([self.inputs.chat(messages, options)], progress))

    def score(self, prompt: Prompt, *, progress: Progress | None = None) -> list[float]:
        """The log-probability of each token after the first."""
        request = replace(self.inputs.text([prompt], {})[0], max_tokens=0, scores_prompt=True)
        with closing(self._run([request], progress)) as updates:
            return [score.logprob for update in updates for score in update.prompt_logprobs]

    def save_cache(
        self, path: str | os.PathLike[str], note: str = "", *, only: Prompt | Request | None = None
    ) -> None:
        """Writes the prefix cache, or `only` one prompt's part, with its tokens and a note."""
        branch = only if isinstance(only, Request | None) else self.inputs.text([only], {})[0]
        self.engine.provenance.origin()  # slow at first, and other threads need not wait
        self._driver.between_steps(
            lambda: self.engine.save_cache(Path(path).expanduser(), note, branch)
        )

    def load_cache(self, path: str | os.PathLike[str], *, progress: Progress | None = None) -> str:
        """Adds a saved cache to the prefix cache, and returns its note.

        Keys that an earlier release computed otherwise are computed again, with `progress`.
        """
        self.engine.provenance.origin()
        try:
            return self._driver.between_steps(
                lambda: self.engine.load_cache(Path(path).expanduser())
            )
        except StaleCache as stale:
            logging.getLogger(__name__).warning("%s; they are computed again", stale)
            longest = self.engine.capacity.context_length
            prompts = [tokens[:longest] for tokens in stale.sequences]
            self.generate_many(prompts, max_tokens=1, progress=progress)
            return stale.note

    def clear_cache(self) -> None:
        """Empties the prefix cache."""
        self._driver.between_steps(lambda: self.engine.clear_cache())

    def _outputs(
        self, requests: Sequence[Request], progress: Progress | None, noun: str
    ) -> list[Output]:
        transcripts = {request.id: Transcript() for request in requests}
        with closing(self._run(requests, progress, noun)) as updates:
            for update in updates:
                transcripts[update.request_id].add(update)
        return list(map(_output_of, transcripts.values()))

    def _run(
        self, requests: Sequence[Request], progress: Progress | None, noun: str = ""
    ) -> Generator[Update, None, None]:
        """All are checked now. They start when the first update is asked for.

        With a `noun`, an error gives that and the request's index.
        """
        prefixes = {r.id: noun and f"{noun} {index}: " for index, r in enumerate(requests)}
        valid = []
        for request in requests:
            with prefixed_errors(prefixes[request.id]):
                valid.append(self.engine.validated(request))
        return _checked(self._driver.run(valid), prefixes, _ProgressSum(requests, progress))


def _output_of(transcript: Transcript) -> Output:
    if (output := transcript.output()) is None:
        raise SashError("this stream was closed or failed before its end")
    return output


def _checked(
    updates: Generator[Update, None, None], prefixes: dict[str, str], progress: "_ProgressSum"
) -> Generator[Update, None, None]:
    """Raises a request's error, with its prefix."""
    with closing(updates):
        for update in updates:
            if update.error:
                with prefixed_errors(prefixes[update.request_id]):
                    raise update.error
            if update.prefilled:
                progress.report(update.request_id, *update.prefilled)
            yield update


class _ProgressSum:
    """Over a call's requests. The total falls as each finds what it can reuse."""

    def __init__(self, requests: Sequence[Request], progress: Progress | None) -> None:
        self._progress = progress
        self._each = {request.id: (0, len(request.prompt)) for request in requests}
        self._done, self._total = 0, sum(len(request.prompt) for request in requests)

    def report(self, request_id: str, done: int, total: int) -> None:
        (old_done, old_total), self._each[request_id] = self._each[request_id], (done, total)
        self._done, self._total = self._done + done - old_done, self._total + total - old_total
        if self._progress:
            self._progress(self._done, self._total)
