"""What the protocols' responses share: updates become a stream's chunks, or one whole response."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from sash.engine.request import Update, merge_updates
from sash.server.body import Json
from sash.server.job import Job
from sash.text.tokenizer import Tokenizer

_MERGE_EVERY = 256  # updates, each of which takes many times the memory of its text


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    null_logprobs: ClassVar[Json] = {}  # the keys of `logprobs` that are always null

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        """It adds the tokens of each kind to `counts` as they come."""
        self._job, self._tokenizer, self._counts = job, tokenizer, counts
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
        }
        self._indices = {request.id: index for index, request in enumerate(job.requests)}
        self.unfinished = len(job.requests)
        # By choice, for a whole response. Log-probabilities are kept as pieces of JSON, which take
        # far less memory, and leave no long work for the end.
        self._updates: list[list[Update]] = [[] for _ in job.requests]
        self._logprob_lists = [defaultdict[str, list[str]](list) for _ in job.requests]

    def add(self, update: Update) -> Json | None:
        """For a stream, gives the update's chunk if it has news."""
        index = self._indices[update.request_id]
        self._counts["completion"] += len(update.tokens)
        if stats := update.stats:
            self.unfinished -= 1
            if stats.lossy:
                self._head["system_fingerprint"] = f"not exact: {', '.join(stats.lossy)}"
            self._counts.update(drafted=stats.drafted_tokens, accepted=stats.accepted_tokens)
            if index % self._job.n == 0:  # a prompt counts once
                self._counts.update(prompt=stats.prompt_tokens, cached=stats.reused_tokens)
        logprobs = self._logprobs(index, update) if self._job.logprobs else {}
        if not self._job.stream:
            (updates := self._updates[index]).append(replace(update, tokens=(), prompt_logprobs=()))
            if len(updates) == _MERGE_EVERY:
                updates[:] = [merge_updates(updates)]
            for name, items in logprobs.items():
                self._logprob_lists[index][name] += [json.dumps(items)[1:-1]] if items else []
        elif any((update.content, update.reasoning, update.calls, stats, *logprobs.values())):
            return self._chunk(
                [
                    self._choice(index, update)
                    | {"logprobs": self.null_logprobs | logprobs if logprobs else None}
                ]
            )
        return None

    def whole(self) -> str:
        choices = []
        for index, lists in enumerate(self._logprob_lists):
            logprobs = _with(
                self.null_logprobs, {name: _list(items) for name, items in lists.items()}
            )
            choice = self._choice(index, merge_updates(self._updates[index]))
            choices.append(_with(choice, {"logprobs": logprobs if lists else "null"}))
        response = {**self._head, "object": self.whole_object, "usage": self._usage()}
        return _with(response, {"choices": _list(choices)})

    def first_chunks(self) -> list[Json]:
        return []

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._job.stream_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._counts["prompt"],
            "completion_tokens": self._counts["completion"],
            "total_tokens": self._counts["prompt"] + self._counts["completion"],
            "prompt_tokens_details": {"cached_tokens": self._counts["cached"]},
        }

    def _choice(self, index: int, update: Update) -> Json:
        content = self._content(index, update)
        return {"index": index, **content, "finish_reason": update.finish_reason}

    def _token_name(self, token: int) -> str:
        """Part of a character is named as OpenAI names it, so that two such parts stay distinct."""
        spelling = self._tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    @abstractmethod
    def _content(self, index: int, update: Update) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, update: Update) -> dict[str, list[Any]]:
        """The update's part of each list in the choice's `logprobs`."""


def _list(encoded: list[str]) -> str:
    return f"[{','.join(encoded)}]"


def _with(plain: Json, encoded: Mapping[str, str]) -> str:
    """A JSON object, some of whose values are JSON already."""
    values = {name: json.dumps(value) for name, value in plain.items()} | dict(encoded)
    return "{" + ",".join(f'"{name}":{value}' for name, value in values.items()) + "}"
