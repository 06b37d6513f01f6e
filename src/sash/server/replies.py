"""Deltas in OpenAI's shapes: as chunks of a stream, or gathered into one response."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from sash.server.backend import Delta, Job, Scored
from sash.text.reply.output import CallDelta, ToolCall, whole_calls

Json = dict[str, Any]


def error_body(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> Json:
    kind = {429: "rate_limit_error"}.get(status, "invalid_request_error")
    kind = "server_error" if status >= 500 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Reply(ABC):
    _prefix: str
    _object: str
    _chunk_object: str

    def __init__(self, job: Job, model: str) -> None:
        self._job = job
        self._head = {
            "id": f"{self._prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
        }
        self._deltas: list[list[Delta]] = [[] for _ in range(job.choices)]
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = self._endings = 0

    @property
    def finished(self) -> bool:
        return self._endings == self._job.choices

    def count(self, delta: Delta) -> None:
        self._endings += delta.ending is not None
        self.completion_tokens += delta.tokens
        if delta.ending and delta.ending.lossy:
            self._head["system_fingerprint"] = f"not exact: {', '.join(delta.ending.lossy)}"
        if delta.ending and delta.index % self._job.n == 0:  # a prompt counts once
            self.prompt_tokens += delta.ending.prompt_tokens
            self.cached_tokens += delta.ending.cached_tokens

    def gather(self, delta: Delta) -> None:
        self._deltas[delta.index].append(delta)

    def whole(self) -> Json:
        choices = [self._choice(_joined(deltas), streamed=False) for deltas in self._deltas]
        return {**self._head, "object": self._object, "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        """The chunks that come before any delta."""
        return iter(())

    def chunk(self, delta: Delta) -> Json | None:
        if not (delta.text or delta.reasoning or delta.calls or delta.scored or delta.ending):
            return None
        return self._chunk([self._choice(delta, streamed=True)])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self._chunk_object, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        return {
            "index": delta.index,
            **self._content(delta, streamed),
            "logprobs": self._logprobs(delta) if self._job.logprobs else None,
            "finish_reason": delta.ending.reason if delta.ending else None,
        }

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatReply(Reply):
    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        for index in range(self._job.choices):
            role = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": index, "delta": role, "finish_reason": None}])

    def _content(self, delta: Delta, streamed: bool) -> Json:
        message: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if streamed:
            calls = [{"index": call.index, **_tool_call(call)} for call in delta.calls]
            return {"delta": message | ({"tool_calls": calls} if calls else {})}
        if delta.calls:
            message["tool_calls"] = [_tool_call(call) for call in whole_calls(delta.calls)]
        empty = {"role": "assistant", "content": None if delta.calls else "", "refusal": None}
        return {"message": empty | message}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(spelling: bytes, logprob: float | None) -> Json:
            return {"token": _name(spelling), "logprob": logprob, "bytes": list(spelling)}

        content = [
            entry(own.spelling, own.logprob) | {"top_logprobs": [entry(*top) for top in own.top]}
            for own in delta.scored
        ]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    _prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [_name(own.spelling) for own in delta.scored],
            "token_logprobs": [own.logprob for own in delta.scored],
            "top_logprobs": [_top(own) for own in delta.scored],
            "text_offset": [own.offset for own in delta.scored],
        }


def _joined(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        scored=[own for delta in deltas for own in delta.scored],
        calls=[call for delta in deltas for call in delta.calls],
        ending=deltas[-1].ending,
    )


def _tool_call(call: ToolCall | CallDelta) -> Json:
    if not call.id:  # clients append every string of a delta, so a name must come only once
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _name(spelling: bytes) -> str:
    """Part of a character is named as OpenAI names it, so that two such parts stay distinct."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _top(scored: Scored) -> dict[str, float] | None:
    """With the token itself. Of two that are spelt alike, the likelier stays."""
    if scored.logprob is None:
        return None
    top: dict[str, float] = {}
    for spelling, logprob in (*scored.top, (scored.spelling, scored.logprob)):
        top.setdefault(_name(spelling), logprob)
    return top
