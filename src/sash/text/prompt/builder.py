"""Builds a conversation's prompt, and checks that nothing was lost on the way."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from sash.errors import SashError
from sash.text.prompt.capabilities import Capabilities
from sash.text.prompt.fitting import fit_turns
from sash.text.prompt.messages import Call, Turn
from sash.text.prompt.probe import Probe
from sash.text.prompt.tool_fitting import Tool, fit_tools
from sash.text.tokenizer import Tokenizer, any_of

_PRIVATE_USE = range(0x10FFFD, 0xFFFFF, -1)


class ChatPrompt(NamedTuple):
    tokens: list[int]
    in_reasoning: bool  # whether the prompt ends inside an open reasoning block


class _Conversation(NamedTuple):
    turns: Sequence[Turn]
    tools: Sequence[Tool]
    variables: Mapping[str, Any]  # of the template
    mark: str  # a character that is in none of those, nor in the template


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, probe: Probe, can: Capabilities) -> None:
        self._tokenizer, self._probe, self._can = tokenizer, probe, can
        self._tags = can.reasoning_tags

    def build(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Tool],
        template_kwargs: Mapping[str, Any],
        max_tokens: int | None,
        continues: bool,
        finish: Callable[[str], str],
    ) -> ChatPrompt:
        """Renders and tokenizes a conversation.

        Only the template itself produces control tokens. A control token's string inside a message,
        a tool or a template variable is encoded as ordinary text.
        """
        tools, template_kwargs = fit_tools(tools, self._can), self._can.switches(template_kwargs)
        mark = _unused_character(
            repr((turns, tools, template_kwargs)) + self._probe.template.source
        )
        conversation = _Conversation(turns, tools, template_kwargs, mark)
        text = self._render_unfinished(conversation) if continues else self._render(conversation)
        self._check_complete(conversation)
        text = finish(text)

        in_reasoning = bool(self._tags and text.rstrip().endswith(self._tags.opener))
        if self._tags and in_reasoning and template_kwargs.get("enable_thinking") is False:
            text, in_reasoning = f"{text}{self._tags.closer}\n\n", False
        # A template may have escaped the mark, as JSON or as Python does.
        parts = any_of([mark, json.dumps(mark)[1:-1], ascii(mark)[1:-1]]).split(text)
        escaped = set(accumulate(map(len, parts[:-1])))
        tokens = self._tokenizer.encode_escaped("".join(parts), escaped, max_tokens)
        return ChatPrompt(tokens, in_reasoning)

    def _render(self, conversation: _Conversation) -> str:
        """Renders with the mark inserted into each control token's string in the inputs.

        The mark tells the encoder to keep that string as text, and also hides it from the template.
        """
        turns, tools, variables, mark = conversation

        def escape(text: str, spellings: re.Pattern[str] = self._any_spelling) -> str:
            return spellings.sub(lambda found: found[0][0] + mark + found[0][1:], text)

        def escaped(turn: Turn) -> Turn:
            fields = {k: v if k == "role" else _map_text(v, escape) for k, v in vars(turn).items()}
            fields["calls"] = tuple(
                Call(*_map_text([*vars(c).values()], escape)) for c in turn.calls
            )
            if turn.role == "assistant":
                # An assistant turn may start with reasoning tags, and may contain tool-call tags.
                reasoning, rest = self._split_reasoning(turn.content)
                start = "" if reasoning is None else self._can.tagged(escape(reasoning))
                fields["content"] = start + escape(rest, self._answer_spelling)
            return Turn(**fields)

        fitted = [escaped(turn) for turn in fit_turns(turns, tools, self._can)]
        shown = [] if self._can.describes_tools else _map_text(tools, escape)
        return self._probe.render(fitted, shown, **_map_text(variables, escape))

    def _render_unfinished(self, conversation: _Conversation) -> str:
        """Renders up to the end of the last turn's content."""
        *earlier, last = conversation.turns
        if not last.is_answer:
            raise SashError("only a final assistant message without tool calls can be continued")
        if self._tags and self._split_reasoning(last.content)[1].lstrip().startswith(
            self._tags.opener
        ):
            raise SashError("a message cannot be continued inside its reasoning; close that first")
        end = f"sash{secrets.token_hex(8)}x"
        turns = [*earlier, replace(last, content=f"{last.content}{end} ")]
        variables = {**conversation.variables, "add_generation_prompt": False}
        text = self._render(conversation._replace(turns=turns, variables=variables))
        text, found, after = text.partition(end)
        if not found:
            raise SashError("this model's chat template would leave the final message out")
        # A template that trims messages would have trimmed this one.
        return text if after.startswith(" ") else text.rstrip()

    def _check_complete(self, conversation: _Conversation) -> None:
        """Raises an error if the template drops a message, a call or a tool.

        Renders the conversation again with unique labels around each part, and looks for the
        labels. Searching for the part's text would be unreliable: it may be short, repeated or
        reformatted. Reasoning is not labelled, because templates drop it on purpose.
        """
        labels: dict[str, str] = {}
        prefix = f"sash{secrets.token_hex(4)}x"

        def labelled(text: str, what: str) -> str:
            before, after = (f"{prefix}{len(labels) + side}x" for side in (0, 1))
            labels[before] = labels[after] = what
            return before + text + after

        def labelled_turn(turn: Turn, what: str) -> Turn:
            rest = self._split_reasoning(turn.content)[1]
            start = turn.content[: len(turn.content) - len(rest)]
            content = start + labelled(rest, what) if rest.strip() else turn.content
            calls = tuple(
                replace(
                    call, arguments={**call.arguments, prefix: labelled("", f"call {i} of {what}")}
                )
                for i, call in enumerate(turn.calls)
            )
            return replace(turn, content=content, calls=calls)

        def labelled_tool(tool: Tool) -> Tool:
            name = tool["function"]["name"]
            function = {**tool["function"], "name": labelled(name, f"the tool {name}")}
            return {**tool, "function": function}

        numbered = enumerate(conversation.turns)
        turns = [labelled_turn(turn, f"message {i} ({turn.role})") for i, turn in numbered]
        tools = [labelled_tool(tool) for tool in conversation.tools]
        text = self._render(conversation._replace(turns=turns, tools=tools))
        found = set(re.findall(f"{prefix}[0-9]+x", text))
        if missing := next((what for label, what in labels.items() if label not in found), None):
            raise SashError(
                f"this model's chat template would leave {missing} out of the prompt; "
                "change the conversation, or load the model with another chat_template"
            )

    def _split_reasoning(self, content: str) -> tuple[str | None, str]:
        """Returns the reasoning block that `content` starts with (or None), and the rest."""
        if (tags := self._tags) and content.lstrip().startswith(tags.opener):
            reasoning, closed, rest = content.partition(tags.opener)[2].partition(tags.closer)
            if closed:
                return reasoning, rest
        return None, content

    @cached_property
    def _any_spelling(self) -> re.Pattern[str]:
        return any_of([*self._tokenizer.control.values(), *(self._tags or ())])

    @cached_property
    def _answer_spelling(self) -> re.Pattern[str]:
        return any_of([*self._tokenizer.special.values(), *(self._tags or ())])


def _unused_character(text: str) -> str:
    """A private-use character that does not occur in `text`.

    It must not occur as a Python or JSON escape either, since all three forms are later treated as
    the mark and removed.
    """
    used = {int(code, 16) for code in re.findall(r"\\U(0010[0-9a-f]{4})", text)}
    used |= {ord(char) for char in re.findall("[\U00100000-\U0010fffd]", text)}
    for high, low in re.findall(r"\\u(db[c-f][0-9a-f])\\+u(d[c-f][0-9a-f]{2})", text):
        used.add(ord(json.loads(f'"\\u{high}\\u{low}"')))
    if (code := next((code for code in _PRIVATE_USE if code not in used), None)) is None:
        raise SashError("the messages hold every private-use character, and one must be free")
    return chr(code)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
