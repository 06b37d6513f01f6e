"""The requests of Anthropic's /v1/messages, as chat messages and options."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from sash.engine.inputs import InputProcessor
from sash.errors import SashError
from sash.server.body import Items, Json, Strict, ToolList, unsupported
from sash.server.job import Job
from sash.server.protocols.conversation import Conversation, ConversationBody

# Claude Code starts its system prompt with this. It means nothing to a model, and it changes with
# each request, so that no prefix would ever match.
_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: ?[\w-]+=[^;\n]*;)*\s*")


class InputMessage(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class AnthropicToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> object:
        named = {"type": "function", "function": {"name": self.name}}
        return {"any": "required", "tool": named}.get(self.type, self.type)


class JsonFormat(Strict):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = None
    format: JsonFormat | None = None


class MessagesBody(ConversationBody):
    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    system: str | Items[Json] | None = None
    tools: ToolList | None = None
    tool_choice: AnthropicToolChoice | None = None
    parallel_tool_calls: bool | None = None
    output_config: OutputConfig | None = None
    output_format: JsonFormat | None = None  # its place while it was in beta

    def prepare(self, inputs: InputProcessor, owner: str | None) -> Job | str:
        if (options := self._options())["max_tokens"] != 0:
            return self._conversation_job(inputs, owner, options)
        # It only reads the prompt, for later requests to reuse.
        job = self._conversation_job(inputs, owner, options | {"max_tokens": None})
        return replace(job, requests=[replace(job.requests[0], max_tokens=0)])

    def _translated(self) -> Conversation:
        *earlier, last = messages = self._chat_messages()
        continues = last["role"] == "assistant" and not last["tool_calls"]
        if continues and earlier and not (last["content"] or last["reasoning_content"]):
            messages, continues = earlier, False
        return Conversation(messages, self._chat_options() | {"continue_final_message": continues})

    def _chat_messages(self) -> list[Json]:
        texts = [_STAMP.sub("", _text(block, "system")) for block in _blocks(self.system or [])]
        system = "\n".join(filter(None, texts))
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            blocks, where = _blocks(message.content), f"messages.{index}"
            if message.role == "assistant":
                messages.append(_assistant_message(blocks, where))
            else:
                messages += _other_messages(message.role, blocks, where)
        return messages

    def _chat_options(self) -> Json:
        config, choice = self.output_config or OutputConfig(), self.tool_choice
        form = config.format or self.output_format
        is_single = self.parallel_tool_calls is False or (
            choice and choice.disable_parallel_tool_use
        )
        return {
            "json_schema": form and form.definition,
            "tools": self._tools(),
            "tool_choice": choice and choice.for_chat(),
            "parallel_tool_calls": not is_single,
            "enable_thinking": False,
            "reasoning_effort": config.effort,
        }

    def _tools(self) -> list[Json]:
        """With those that the conversation has added, and without those that it has withdrawn."""
        tools = [_function(tool, f"tools.{i}") for i, tool in enumerate(self.tools or ())]
        added, is_offered = {}, {}
        for index, message in enumerate(self.messages):
            for block in _blocks(message.content):
                match block:
                    case {
                        "type": "tool_addition",
                        "tool": {"definition": {"name": str(name)} as tool},
                    }:
                        added[name], is_offered[name] = (
                            _function(dict(tool), f"messages.{index}"),
                            True,
                        )
                    case {
                        "type": "tool_addition" | "tool_removal" as kind,
                        "tool": {"name": str(name)},
                    }:
                        is_offered[name] = kind == "tool_addition"
        tools = [tool for tool in tools if _name(tool) not in added] + list(added.values())
        return [tool for tool in tools if is_offered.get(_name(tool), True)]


class CountTokensBody(MessagesBody):
    def prepare(self, inputs: InputProcessor, owner: str | None) -> str:
        tokens = inputs.chat_tokens(*self.conversation())
        return json.dumps({"input_tokens": len(tokens)})


def _blocks(content: object) -> list[object]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _text(block: object, where: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case (
            {"type": "tool_reference", "tool_name": str(name)}
            | {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}
            | {"type": "tool_addition", "tool": {"definition": {"name": str(name)}}}
        ):
            return f"The tool {name} is available."
        case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
            return f"The tool {name} is no longer available."
    raise unsupported("a block", block, where)


def _assistant_message(blocks: list[object], where: str) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:  # only the model that wrote it can read it
                pass
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": arguments}:
                calls.append({"id": id, "function": {"name": name, "arguments": arguments}})
            case _:
                texts.append(_text(block, where))
    return {
        "role": "assistant",
        "content": "\n".join(texts),
        "reasoning_content": "\n".join(thoughts),
        "tool_calls": calls,
    }


def _other_messages(role: str, blocks: list[object], where: str) -> Iterator[Json]:
    """The results of tools, and then the rest."""
    parts = []
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id), **rest}:
                given = _blocks(rest.get("content") or [])
                result = [_part(part, f"a tool_result of {where}") for part in given]
                if rest.get("is_error"):
                    first = result.pop(0)["text"] if result and "text" in result[0] else ""
                    result.insert(0, {"type": "text", "text": f"Error: {first}"})
                yield {"role": "tool", "tool_call_id": id, "content": result}
            case _:
                parts.append(_part(block, where))
    if parts or not blocks:
        yield {"role": role, "content": parts}


def _part(block: object, where: str) -> Json:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image", "url": f"data:;base64,{data}"}
        case {"type": "image", "source": {**source}}:
            return {"type": "image", "url": source.get("url")}
    return {"type": "text", "text": _text(block, where)}


def _name(function: Json) -> str:
    return str(function["function"].get("name"))


def _function(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported("a tool", tool, where)
    if "input_schema" not in tool:
        raise SashError(f"{where} needs an input_schema")
    function = {key: tool[key] for key in ("name", "description", "strict") if tool.get(key)}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}
