"""Renders small made-up conversations, to learn what a template does with each kind of turn."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from sash.errors import SashError
from sash.text.prompt.messages import REASONING_KEYS, Call, Turn
from sash.text.prompt.template import ChatTemplate

# Sentinels: strings that cannot be confused with a template's own text.
TOOL_NAME, KEY = "sash_tool", "sash_key"
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {KEY: {"type": "string"}}},
    },
}


def sentinel(kind: str, index: int) -> str:
    """The sentinel for the content, reasoning or argument of the probe turn at `index`."""
    return f"Sash{kind}{index}word"


def call_id(number: int) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return f"sashid{number:03}"


def common_prefix(first: str, second: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return "".join(letter for letter, _ in pairs)


def conversation(shape: str) -> list[Turn]:
    """A turn for each word of `shape`, as in "user reasoning+call+call tool tool answer".

    A turn is a role, `empty`, or the assistant's `reasoning`, `answer` and `call` joined by `+`.
    Results answer the calls in order.
    """
    turns: list[Turn] = []
    calls = results = 0
    for index, kind in enumerate(shape.split()):
        parts, content = kind.split("+"), sentinel("content", index)
        if kind == "tool":
            turns.append(Turn(kind, content, name=TOOL_NAME, call_id=call_id(results)))
            results += 1
        elif set(parts) <= {"reasoning", "answer", "call", "empty"}:
            numbers = range(calls, calls + parts.count("call"))
            calls = numbers.stop
            turns.append(
                Turn(
                    "assistant",
                    content if "answer" in parts else "",
                    sentinel("reasoning", index) if "reasoning" in parts else "",
                    tuple(
                        Call(call_id(n), TOOL_NAME, {KEY: sentinel("argument", n)}) for n in numbers
                    ),
                )
            )
        else:
            turns.append(Turn(kind, content))
    return turns


@dataclass(frozen=True)
class MessageFormat:
    """How a template expects its inputs, where templates differ.

    The defaults are the common case.
    """

    no_tools_as_list: bool = False
    content_as_parts: bool = False
    arguments_as_text: bool = False
    no_content_as_null: bool = False  # in a message that has tool calls


class Probe:
    """Templates render differently with tools, so each probe is either with tools or without."""

    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self.template = template
        self.tools = [PROBE_TOOL] if with_tools else []

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Mapping[str, Any]],
        message_format: MessageFormat | None = None,
        /,
        **variables: Any,
    ) -> str:
        """Also used for real conversations, so that they get the message format that was probed."""
        message_format = message_format or self._format
        messages = [self._message(turn, message_format) for turn in turns]
        given = list(tools) if tools or message_format.no_tools_as_list else None
        return self.template.render(messages, given, **variables)

    def text(
        self,
        turns: str | Sequence[Turn],
        message_format: MessageFormat | None = None,
        **variables: Any,
    ) -> str:
        """Renders turns, or a shape as for `conversation`.

        Returns "" if the template refuses them.
        """
        with suppress(SashError):
            parsed = conversation(turns) if isinstance(turns, str) else turns
            return self.render(parsed, self.tools, message_format, **variables)
        return ""

    def preserves(
        self, *shapes: str | Sequence[Turn], message_format: MessageFormat | None = None
    ) -> bool:
        """Whether each rendering holds all content and all arguments, in order."""
        for shape in shapes:
            turns = conversation(shape) if isinstance(shape, str) else shape
            text, positions = self.text(turns, message_format), []
            for turn in turns:
                words = [turn.content, *(str(call.arguments[KEY]) for call in turn.calls)]
                positions += [text.find(value) for value in words if value.strip()]
            # Some templates move the system message to the last question, on purpose.
            ordered = positions[1:] if turns[0].role == "system" else positions
            if not text or -1 in positions or ordered != sorted(ordered):
                return False
        return True

    @cached_property
    def _plain_format(self) -> MessageFormat | None:
        """The format for text messages.

        None if the template needs more keys, as TranslateGemma's does.
        """
        plain = (
            MessageFormat(no_tools, parts) for parts in (False, True) for no_tools in (False, True)
        )
        return next((form for form in plain if self.preserves("user", message_format=form)), None)

    @cached_property
    def _format(self) -> MessageFormat:
        chosen = self._plain_format or MessageFormat()
        with_calls = [
            replace(chosen, arguments_as_text=text, no_content_as_null=null)
            for text in (False, True)
            for null in (False, True)
        ]

        def faults(message_format: MessageFormat) -> tuple[bool, bool, bool, int]:
            """A wrong format loses the call, or adds Python's quotes, "None" or an extra turn."""
            text = self.text(shape := "user call tool", message_format)
            lost = not self.preserves(shape, message_format=message_format)
            return lost, f"'{KEY}'" in text, message_format.arguments_as_text, len(text)

        return min(with_calls, key=faults)

    def _message(self, turn: Turn, message_format: MessageFormat) -> dict[str, Any]:
        message = {**turn.extra, "role": turn.role, "content": turn.content}
        if message_format.content_as_parts or (turn.part_extra and not self._plain_format):
            message["content"] = [{**turn.part_extra, "type": "text", "text": turn.content}]
        if turn.calls:
            message["tool_calls"] = [_tool_call(call, message_format) for call in turn.calls]
            if message_format.no_content_as_null and not turn.content:
                message["content"] = None
        optional = dict.fromkeys(REASONING_KEYS, turn.reasoning)
        optional |= {"name": turn.name, "tool_call_id": turn.call_id}
        return message | {key: value for key, value in optional.items() if value}


def _tool_call(call: Call, message_format: MessageFormat) -> dict[str, Any]:
    arguments: object = call.arguments
    if message_format.arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
