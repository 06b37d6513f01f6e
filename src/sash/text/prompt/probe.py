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

# Each is told from a template's own text by its spelling.
TOOL_NAME, KEY = "sash_tool", "sash_key"
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {KEY: {"type": "string"}}},
    },
}


def word(kind: str, index: int) -> str:
    """What the probe's turn at `index` has as its content, reasoning or argument."""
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
        parts, content = kind.split("+"), word("content", index)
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
                    word("reasoning", index) if "reasoning" in parts else "",
                    tuple(Call(call_id(n), TOOL_NAME, {KEY: word("argument", n)}) for n in numbers),
                )
            )
        else:
            turns.append(Turn(kind, content))
    return turns


@dataclass(frozen=True)
class Spelling:
    """How a template wants its variables, where templates differ. The defaults are the usual."""

    no_tools_as_list: bool = False
    content_as_parts: bool = False
    arguments_as_text: bool = False
    no_content_as_null: bool = False  # beside calls


class Probe:
    """Templates change with tools, so a probe is for requests that have some, or have none."""

    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self.template = template
        self.tools = [PROBE_TOOL] if with_tools else []

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Mapping[str, Any]],
        spelling: Spelling | None = None,
        **variables: Any,
    ) -> str:
        """Renders real conversations too, so that they are spelt as the probes were."""
        spelling = spelling or self._spelling
        messages = [self._message(turn, spelling) for turn in turns]
        given = list(tools) if tools or spelling.no_tools_as_list else None
        return self.template.render(messages, given, **variables)

    def text(
        self, turns: str | Sequence[Turn], spelling: Spelling | None = None, **variables: Any
    ) -> str:
        """The rendering of turns or of a shape. It is empty if the template refuses them."""
        with suppress(SashError):
            own = conversation(turns) if isinstance(turns, str) else turns
            return self.render(own, self.tools, spelling, **variables)
        return ""

    def takes(self, *shapes: str | Sequence[Turn], spelling: Spelling | None = None) -> bool:
        """Whether each rendering holds all content and all arguments, in order."""
        for shape in shapes:
            turns = conversation(shape) if isinstance(shape, str) else shape
            text, places = self.text(turns, spelling), []
            for turn in turns:
                words = [turn.content, *(str(call.arguments[KEY]) for call in turn.calls)]
                places += [text.find(own) for own in words if own.strip()]
            # Some templates move the system message to the last question, on purpose.
            ordered = places[1:] if turns[0].role == "system" else places
            if not text or -1 in places or ordered != sorted(ordered):
                return False
        return True

    @cached_property
    def _plain_spelling(self) -> Spelling | None:
        """None if the template wants more of a message than its text, as TranslateGemma's does."""
        plain = (Spelling(no_tools, parts) for parts in (False, True) for no_tools in (False, True))
        return next((own for own in plain if self.takes("user", spelling=own)), None)

    @cached_property
    def _spelling(self) -> Spelling:
        chosen = self._plain_spelling or Spelling()
        with_calls = [
            replace(chosen, arguments_as_text=text, no_content_as_null=null)
            for text in (False, True)
            for null in (False, True)
        ]

        def faults(spelling: Spelling) -> tuple[bool, bool, bool, int]:
            """A wrong spelling loses the call, or adds Python's quotes, "None" or a turn."""
            text = self.text(shape := "user call tool", spelling)
            lost = not self.takes(shape, spelling=spelling)
            return lost, f"'{KEY}'" in text, spelling.arguments_as_text, len(text)

        return min(with_calls, key=faults)

    def _message(self, turn: Turn, spelling: Spelling) -> dict[str, Any]:
        message = {**turn.extra, "role": turn.role, "content": turn.content}
        if spelling.content_as_parts or (turn.part_extra and not self._plain_spelling):
            message["content"] = [{**turn.part_extra, "type": "text", "text": turn.content}]
        if turn.calls:
            message["tool_calls"] = [_tool_call(call, spelling) for call in turn.calls]
            if spelling.no_content_as_null and not turn.content:
                message["content"] = None
        optional = dict.fromkeys(REASONING_KEYS, turn.reasoning)
        optional |= {"name": turn.name, "tool_call_id": turn.call_id}
        return message | {key: value for key, value in optional.items() if value}


def _tool_call(call: Call, spelling: Spelling) -> dict[str, Any]:
    arguments: object = call.arguments
    if spelling.arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
