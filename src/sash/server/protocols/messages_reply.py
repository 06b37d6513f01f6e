"""The responses and events of Anthropic's /v1/messages."""

import json
import secrets
from contextlib import suppress

from sash.server.body import Json
from sash.server.errors import Refusal, anthropic_error
from sash.server.protocols.blocks import Block, BlocksReply
from sash.server.reply import named_event

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "sash"  # nothing checks it, but clients send back only thinking that has one


class MessagesReply(BlocksReply):
    def whole(self) -> str:
        content = [_content(block, block.text) for block in self._blocks]
        return json.dumps(self._message(content, self._usage()) | self._stop() | self._not_exact)

    def opening(self) -> str:
        # How much of the prompt was cached is known only at the end.
        usage = {"input_tokens": len(self._job.requests[0].prompt), "output_tokens": 0}
        return named_event("message_start", message=self._message([], usage))

    def keep_alive(self) -> str:
        return named_event("ping")

    def closing(self) -> str:
        return (
            self._close()
            + named_event("message_delta", delta=self._stop(), usage=self._usage())
            + named_event("message_stop")
        )

    def failure(self, error: Refusal) -> str:
        return named_event("error", **anthropic_error(error))

    def _started(self, block: Block) -> str:
        empty = _content(block, "")
        return named_event("content_block_start", index=block.index, content_block=empty)

    def _grew(self, block: Block, text: str) -> str:
        kind, key = _DELTAS[block.kind]
        return _delta(block, {"type": kind, key: text})

    def _ended(self, block: Block) -> str:
        signature = _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        stop = named_event("content_block_stop", index=block.index)
        return signature + stop if block.kind == "reasoning" else stop

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _stop(self) -> Json:
        reason = self._last.finish_reason or "stop"
        if reason == "stop" and self._last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_string}
        if reason == "length" and self._counts["completion"] < self._job.requests[0].max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._counts["prompt"] - self._counts["cached"],
            "cache_read_input_tokens": self._counts["cached"],
            "cache_creation_input_tokens": 0,
            "output_tokens": self._counts["completion"],
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _SIGNATURE}
    arguments = {}
    with suppress(ValueError, RecursionError):  # the reply was cut short inside the call
        arguments = json.loads(text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> str:
    return named_event("content_block_delta", index=block.index, delta=delta)
