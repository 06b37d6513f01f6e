"""The responses and events of OpenAI's /v1/responses."""

import json
import secrets
import time
from itertools import count
from typing import Any

from sash.server.body import Json
from sash.server.errors import Refusal, openai_error, status_of
from sash.server.protocols.blocks import Block, BlocksReply
from sash.server.protocols.responses import named_tools
from sash.server.reply import named_event

# By the type of an item: the prefix of its id, the name of its events, and the key of its text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesReply(BlocksReply):
    streams_overlong = True  # Codex shortens its conversation only on that event

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._id, self._created = secrets.token_hex(16), int(time.time())
        self._tools = dict(named_tools(self._job.repeated["tools"]))
        self._sequence_numbers = count()

    def whole(self) -> str:
        return json.dumps(self._finished())

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        """An event, since Codex gives up on a stream that has only comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def closing(self) -> str:
        response = self._finished()
        return self._close() + self._event(response["status"], response=response)

    def failure(self, error: Refusal) -> str:
        stated = openai_error(error)["error"]
        code = "server_error" if status_of(error) >= 500 else stated["code"] or "invalid_prompt"
        cause = {"code": code, "message": stated["message"]}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def _started(self, block: Block) -> str:
        item = self._item(block, "in_progress")
        events = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            events += self._event("content_part.added", **self._place(block), part=_part(block, ""))
        return events

    def _grew(self, block: Block, text: str) -> str:
        # A custom tool's input is inside JSON, and comes in one piece at the end.
        is_custom = self._type(block) == "custom_tool_call"
        return "" if is_custom else self._text_event(block, "delta", delta=text)

    def _ended(self, block: Block) -> str:
        kind, item, events = self._type(block), self._item(block, self._status(block)), ""
        if kind == "custom_tool_call":
            events += self._text_event(block, "delta", delta=item["input"])
        events += self._text_event(
            block, "done", **{_ITEMS[kind][2]: item.get("input", block.text)}
        )
        if block.kind != "call":
            events += self._event(
                "content_part.done", **self._place(block), part=item["content"][0]
            )
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, name: str, **fields: object) -> str:
        number = next(self._sequence_numbers)
        return named_event(f"response.{name}", sequence_number=number, **fields)

    def _text_event(self, block: Block, stage: str, **fields: object) -> str:
        fields |= self._place(block) | ({"logprobs": []} if block.kind == "content" else {})
        return self._event(f"{_ITEMS[self._type(block)][1]}.{stage}", **fields)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "content" else "reasoning"
        is_custom = self._tools[block.name]["type"] == "custom"
        return "custom_tool_call" if is_custom else "function_call"

    def _item_id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self._id}{block.index}"

    def _status(self, block: Block) -> str:
        cut = self._last.finish_reason == "length" and block is self._blocks[-1]
        return "incomplete" if cut else "completed"

    def _item(self, block: Block, status: str) -> Json:
        kind, text = self._type(block), "" if status == "in_progress" else block.text
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if block.kind != "call":
            item["content"] = [_part(block, text)] if text else []
            return item | {"role": "assistant"} if kind == "message" else item | {"summary": []}
        tool = self._tools[block.name]
        item |= {key: tool[key] for key in ("name", "namespace") if key in tool}
        given = {"arguments": text} if kind == "function_call" else {"input": _custom_input(text)}
        return item | {"call_id": block.call_id, **given}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **self._job.repeated,
            **self._not_exact,
        }

    def _finished(self) -> Json:
        counts, cut = self._counts, self._last.finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, self._status(block)) for block in self._blocks],
            "usage": {
                "input_tokens": counts["prompt"],
                "input_tokens_details": {
                    "cached_tokens": counts["cached"],
                    "cache_write_tokens": 0,
                },
                "output_tokens": counts["completion"],
                "output_tokens_details": {"reasoning_tokens": counts["reasoning"]},
                "total_tokens": counts["prompt"] + counts["completion"],
            },
        }


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """Empty if the reply was cut short inside the call."""
    try:
        return str(json.loads(arguments)["input"])
    except (ValueError, KeyError):
        return ""
