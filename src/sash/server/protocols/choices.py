"""What chat and text completions share: `n` choices of each prompt, with log-probabilities."""

import json
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from sash.engine.request import Request, Update, merge_updates, new_request_id
from sash.errors import SashError
from sash.server.body import GenerationBody, Json, Strict
from sash.server.errors import Refusal, openai_error
from sash.server.job import Job
from sash.server.reply import Reply, data_events
from sash.text.reply.output import joined

MAX_CHOICES = 128  # n times the prompts
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1 << 20  # in all that one response holds at once
_MERGE_EVERY = 256  # updates, each of which takes many times the memory of its text

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class NamedSchema(Strict):
    definition: Json = Field(default_factory=dict, alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # llama.cpp's spelling

    def options(self) -> Json:
        if self.type == "text":
            return {}
        if named := self.json_schema:
            return {"json_schema": named.definition, "strict_schema": bool(named.strict)}
        if self.definition is None and self.type == "json_schema":
            raise SashError("a response_format of type json_schema needs its json_schema")
        return {"json_schema": self.definition or {"type": "object"}, "strict_schema": False}


class StreamOptions(Strict):
    include_usage: bool | None = None


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    def _choice_options(self, top_logprobs: int | None) -> Json:
        if self.best_of not in (None, 1, self.n):
            raise SashError("best_of is not supported, unless it equals n")
        return self._options() | {
            "top_logprobs": top_logprobs,
            **(self.response_format.options() if self.response_format else {}),
        }

    def _with_choices(self, job: Job, options: Json, logprobs: bool) -> Job:
        n, params, max_tokens = self.n or 1, job.requests[0].params, job.requests[0].max_tokens
        if logprobs:
            max_tokens = self._within_logprob_limit(job.requests, options["max_tokens"])
        # Seeds have 64 bits, so no choice repeats that of another seed.
        seeds = [None if params.seed is None else params.seed + (i << 64) for i in range(n)]
        choices = [replace(params, seed=seed) for seed in seeds]
        requests = [
            replace(prompt, params=params, max_tokens=max_tokens, id=new_request_id())
            for prompt in job.requests
            for params in choices
        ]
        usage = bool(self.stream_options and self.stream_options.include_usage)
        return replace(job, requests=requests, n=n, logprobs=logprobs, stream_usage=usage)

    def _within_logprob_limit(self, prompts: Sequence[Request], asked: int | None) -> int:
        """The prompts' `max_tokens`, which is lowered if it is only a default."""
        params, max_tokens = prompts[0].params, prompts[0].max_tokens
        tokens = MAX_LOGPROBS // ((self.n or 1) * (1 + params.top_logprobs))
        room = (tokens - sum(len(p.prompt) for p in prompts if p.scores_prompt)) // len(prompts)
        if room < (0 if self.stream else asked or min(1, max_tokens)):
            raise SashError(
                f"the response could hold more than {MAX_LOGPROBS:,} log-probabilities; "
                "ask for fewer, or for fewer tokens or choices"
            )
        return max_tokens if self.stream else min(max_tokens, room)


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    null_logprobs: ClassVar[Json] = {}  # the keys of `logprobs` that are always null

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        job = self._job
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": self._model,
        }
        # By choice, for a whole response. Log-probabilities are kept as pieces of JSON, which take
        # far less memory, and leave no long work for the end.
        self._updates: list[list[Update]] = [[] for _ in job.requests]
        self._logprob_lists = [defaultdict[str, list[str]](list) for _ in job.requests]

    def _add(self, index: int, update: Update) -> str:
        logprobs = self._logprobs(index, update) if self._job.logprobs else {}
        if not self._job.stream:
            (updates := self._updates[index]).append(replace(update, tokens=(), prompt_logprobs=()))
            if len(updates) == _MERGE_EVERY:
                updates[:] = [merge_updates(updates)]
            for name, items in logprobs.items():
                self._logprob_lists[index][name] += [json.dumps(items)[1:-1]] if items else []
        elif any((update.deltas, update.stats, *logprobs.values())):
            # A chunk's fields have no order, so each delta gets its own. The last has the rest.
            deltas = joined(update.deltas)
            choices = [self._choice(index, Update("", deltas=[delta])) for delta in deltas[:-1]]
            listed = {"logprobs": self.null_logprobs | logprobs if logprobs else None}
            choices.append(self._choice(index, replace(update, deltas=deltas[-1:])) | listed)
            return data_events([self._chunk([{"logprobs": None} | choice]) for choice in choices])
        return ""

    def whole(self) -> str:
        choices = []
        for index, lists in enumerate(self._logprob_lists):
            logprobs = _with(
                self.null_logprobs, {name: _list(items) for name, items in lists.items()}
            )
            choice = self._choice(index, merge_updates(self._updates[index]))
            choices.append(_with(choice, {"logprobs": logprobs if lists else "null"}))
        response = {
            **self._head,
            **self._not_exact,
            "object": self.whole_object,
            "usage": self._usage(),
        }
        return _with(response, {"choices": _list(choices)})

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> str:
        usage = [self._chunk([]) | {"usage": self._usage()}] if self._job.stream_usage else []
        return f"{data_events(usage)}data: [DONE]\n\n"

    def failure(self, error: Refusal) -> str:
        return data_events([openai_error(error)])

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, **self._not_exact, "object": self.chunk_object, "choices": choices}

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
