"""What a chat template supports. Each property is probed the first time that it is needed."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from sash.errors import SashError
from sash.text.prompt.messages import Turn
from sash.text.prompt.probe import KEY, TOOL_NAME, Probe, common_prefix, conversation, sentinel
from sash.text.reply.syntax import Tags

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Capabilities:
    """`reasoning_tags` are the strings that the model puts around its reasoning.

    With `describes_tools`, Sash writes tools, calls and results as text, unseen by the template.
    """

    def __init__(
        self, probe: Probe, reasoning_tags: Tags | None, describes_tools: bool = False
    ) -> None:
        self._probe, self._preserves, self._text = probe, probe.preserves, probe.text
        self.reasoning_tags, self.describes_tools = reasoning_tags, describes_tools

    @cached_property
    def developer_role(self) -> bool:
        """Many templates print any role that they are given, and their models know only a few."""
        unknown = self._text("sashrole user").replace("sashrole", "developer")
        return self._preserves("developer user") and self._text("developer user") != unknown

    @cached_property
    def system_first(self) -> bool:
        return self._preserves("system user", "system user answer user")

    @cached_property
    def system_without_question(self) -> bool:
        """Whether the system message is kept when the last turn is not the user's."""
        after_result = not self.calls or self._preserves("system user call tool")
        return after_result and self._preserves("system user answer")

    @cached_property
    def system_alone(self) -> bool:
        return self._preserves("system") and (
            not self.lists_tools or TOOL_NAME in self._text("system")
        )

    @cached_property
    def system_twice(self) -> bool:
        return self._keeps_roles("system system user", "system user user")

    @cached_property
    def system_later(self) -> bool:
        return self._preserves("user answer system user", "system user system answer user")

    @cached_property
    def user_twice(self) -> bool:
        return self._preserves("user user")

    @cached_property
    def assistant_twice(self) -> bool:
        """Whether assistant turns may be adjacent. The second must get its own role header."""
        if not self._preserves(shape := "user answer answer user"):
            return False
        text = self._text(shape)
        headers = [text[: text.index(sentinel("content", index))][::-1] for index in (1, 2)]
        return bool(common_prefix(*headers).strip())

    @cached_property
    def assistant_first(self) -> bool:
        return self._keeps_roles("answer user", "user user") and self._preserves("answer")

    @cached_property
    def empty_turns(self) -> bool:
        return self._preserves("user empty user", [Turn("user"), *conversation("answer user")])

    @cached_property
    def speaker_names(self) -> bool:
        return sentinel("name", 0) in self._text([Turn("user", "a", name=sentinel("name", 0))])

    @cached_property
    def reasoning(self) -> Literal["field", "content", "dropped"]:
        """Where past reasoning goes in a message.

        The template may still drop it from older turns.
        """
        answer = self._text("user reasoning+answer", add_generation_prompt=False)
        if self.reasoning_before_calls or sentinel("reasoning", 1) in answer:
            return "field"
        turns = conversation("user answer answer")
        turns[1] = replace(
            turns[1], content=self.tagged(sentinel("reasoning", 1)) + turns[1].content
        )
        text = self._text(turns)
        stripped = sentinel("content", 1) in text and sentinel("reasoning", 1) not in text
        return "dropped" if stripped else "content"

    def switches(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The variables, with the reasoning switches as this template knows them."""
        fitted, thinks = dict(variables), variables.get("enable_thinking")
        if thinks is not None and self._has_thinking_switch:
            fitted.setdefault("thinking", thinks)
        if (effort := variables.get("reasoning_effort")) in _EFFORTS and self._efforts:
            fitted["reasoning_effort"] = min(
                reversed(self._efforts),  # of two as near, the higher
                key=lambda known: abs(_EFFORTS.index(known) - _EFFORTS.index(effort)),
            )
        return fitted

    @cached_property
    def _has_thinking_switch(self) -> bool:
        """Granite and DeepSeek have that name for `enable_thinking`."""
        return self._text("user", thinking=True) != self._text("user", thinking=False)

    @cached_property
    def _efforts(self) -> list[str]:
        """Many templates print any effort that they are given, and their models know three."""
        named = {"low", "medium", "high", *re.findall(r"['\"](\w+)", self._probe.template.source)}
        return [
            effort
            for effort in _EFFORTS
            if effort in named and self._text("user", reasoning_effort=effort, enable_thinking=True)
        ]

    def tagged(self, reasoning: str) -> str:
        """Formats reasoning as a prefix for a turn's content."""
        if not self.reasoning_tags:
            return f"{reasoning}\n\n"
        return reasoning.join(self.reasoning_tags)

    @cached_property
    def reasoning_before_calls(self) -> bool:
        return sentinel("reasoning", 1) in self._text("user reasoning+call tool")

    @cached_property
    def lists_tools(self) -> bool:
        return TOOL_NAME in self._text("user")

    def renders(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Renders a prompt with these tools. Returns "" if the template fails on one."""
        with suppress(SashError):
            return self._probe.render(conversation("user"), tools)
        return ""

    @cached_property
    def hidden_parameters(self) -> set[str]:
        """Gemma 4's template mistakes parameters with these names for keywords, and omits them."""
        names = ("description", "nullable", "properties", "required", "type")
        properties = {name: {"type": "string", "description": sentinel(name, 0)} for name in names}
        parameters = {"type": "object", "properties": properties | {KEY: {"description": KEY * 2}}}
        function = {"name": TOOL_NAME, "description": "", "parameters": parameters}
        text = self.renders([{"type": "function", "function": function}])
        return {name for name in names if KEY * 2 in text and sentinel(name, 0) not in text}

    @cached_property
    def calls(self) -> bool:
        shapes = "user call tool", "user call tool call tool answer user"
        return not self.describes_tools and self._preserves(*shapes)

    @cached_property
    def any_call_id(self) -> bool:
        user, turn, result = conversation("user call tool")
        calls = (replace(turn.calls[0], id=(other := "call_a-0123456789")),)
        renamed = [user, replace(turn, calls=calls), replace(result, call_id=other)]
        return not self.calls or self._preserves(renamed)

    @cached_property
    def several_calls(self) -> bool:
        return self._preserves("user call+call tool tool")

    @cached_property
    def results_by_id(self) -> bool:
        """Whether the prompt says which call a result answers. If not, only their order does."""
        *start, first, second = turns = conversation("user call+call tool tool")
        swapped = [replace(first, call_id=second.call_id), replace(second, call_id=first.call_id)]
        return self._text(turns) != self._text([*start, *swapped])

    @cached_property
    def results_without_calls(self) -> bool:
        shapes = map(conversation, ("user tool", "user answer tool answer user"))
        unnamed = ([replace(turn, name="") for turn in turns] for turns in shapes)
        return not self.describes_tools and self._preserves(*unnamed)

    @cached_property
    def text_beside_calls(self) -> bool:
        return self._preserves(
            "user reasoning+answer+call tool", "user answer+call tool answer user"
        )

    @cached_property
    def calls_after_answer(self) -> bool:
        return self.assistant_twice and self._preserves("user answer call tool answer user")

    @cached_property
    def user_after_calls(self) -> bool:
        if not self.calls:
            return self._preserves("user tool user")
        return self._preserves("user call tool user", "user call user")

    def _keeps_roles(self, shape: str, mistaken_for: str) -> bool:
        """Whether `shape` renders differently from `mistaken_for`.

        Llama's templates treat the first message as the user's, whatever its role.
        """
        return self._preserves(shape) and self._text(shape) != self._text(mistaken_for)
