"""What every protocol's response does: updates become a stream's events, or one whole response."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from sash.engine.request import Update
from sash.server.body import Json
from sash.server.errors import Refusal
from sash.server.job import Job
from sash.text.tokenizer import Tokenizer


class Reply(ABC):
    """The methods that give strings, but for `whole`, give server-sent events."""

    streams_overlong: ClassVar[bool] = False  # whether that refusal is an event, and not a status

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        """It adds the tokens of each kind to `counts` as they come."""
        self._job, self._model, self._tokenizer, self._counts = job, model, tokenizer, counts
        self._indices = {request.id: index for index, request in enumerate(job.requests)}
        self.unfinished = len(job.requests)
        self._not_exact: Json = {}  # a field for the response, once a request has ended

    def add(self, update: Update) -> str:
        """Gives nothing unless the job streams."""
        index = self._indices[update.request_id]
        self._counts["completion"] += len(update.tokens)
        if stats := update.stats:
            self.unfinished -= 1
            if stats.lossy:
                self._not_exact = {"system_fingerprint": f"not exact: {', '.join(stats.lossy)}"}
            self._counts.update(
                drafted=stats.drafted_tokens,
                accepted=stats.accepted_tokens,
                reasoning=stats.reasoning_tokens,
            )
            if index % self._job.n == 0:  # a prompt counts once
                self._counts.update(prompt=stats.prompt_tokens, cached=stats.reused_tokens)
        return self._add(index, update)

    @abstractmethod
    def _add(self, index: int, update: Update) -> str: ...

    @abstractmethod
    def whole(self) -> str:
        """The response as JSON, once every request has finished."""

    # Only a protocol that streams needs these four.
    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return ""

    def closing(self) -> str:
        return ""

    def failure(self, error: Refusal) -> str:
        """In place of `closing`."""
        return ""


def data_events(chunks: Sequence[Json]) -> str:
    # In ASCII, since some clients split lines at U+2028 too.
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)


def named_event(kind: str, /, **fields: object) -> str:
    return f"event: {kind}\n{data_events([{'type': kind, **fields}])}"
