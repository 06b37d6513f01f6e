"""The requests of OpenAI's /v1/responses, as chat messages and options. Nothing is stored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from sash.engine.inputs import InputProcessor
from sash.errors import PromptTooLong, SashError
from sash.server.body import MAX_TOOLS, Items, Json, List, Strict, ToolList, unsupported
from sash.server.errors import ApiError
from sash.server.job import Job
from sash.server.protocols.conversation import Conversation, ConversationBody
from sash.text.grammar.custom import KEYWORD

_STATELESS = "since this server stores no responses; send the whole conversation as input"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_ROLES = ("system", "developer", "user")
_WEB_SEARCH = "web_search"  # and its dated forms. Codex offers it by default, and can do without


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    def options(self) -> Json:
        if self.type == "json_schema" and self.definition is None:
            raise SashError("a text.format of type json_schema needs its schema")
        schema = self.definition if self.type == "json_schema" else {"type": "object"}
        options = {"json_schema": schema, "strict_schema": bool(self.strict)}
        return {} if self.type == "text" else options


class TextConfig(Strict):
    format: TextFormat | None = None


class ResponsesBody(ConversationBody):
    input: str | Annotated[Items[Json], Field(min_length=1)]
    instructions: str | None = None
    tools: ToolList | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    include: List[str] | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: str | None = None

    def prepare(self, inputs: InputProcessor, owner: str | None) -> Job:
        if self.previous_response_id:
            message = f"previous_response_id is not supported, {_STATELESS}"
            raise ApiError(400, message, "unsupported_parameter", "previous_response_id")
        if "message.output_text.logprobs" in (self.include or ()):
            raise SashError("message.output_text.logprobs is not supported here; chat has logprobs")
        repeated: Json = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
        }
        try:
            job = self._conversation_job(inputs, owner, self._options())
        except PromptTooLong as error:
            return Job([], bool(self.stream), "", repeated=repeated, overlong=error)
        params = job.requests[0].params
        repeated |= {"temperature": params.temperature, "top_p": params.top_p}
        left_out = _WEB_SEARCH if any(map(_is_web_search, self.tools or ())) else ""
        return replace(job, repeated=repeated, left_out=left_out)

    def _translated(self) -> Conversation:
        options = {
            "tools": [_function(*named) for named in named_tools(self.tools or ())],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            **(self.text.format.options() if self.text and self.text.format else {}),
        }
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        return Conversation(system + _messages(items), options)


def named_tools(tools: Sequence[Json]) -> Iterator[tuple[str, Json]]:
    """Each tool by the name that the model sees. One from a namespace gains that as a key."""
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                if len(members) > MAX_TOOLS:
                    raise SashError(
                        f"tools.{index} has {len(members):,} tools; the limit is {MAX_TOOLS:,}"
                    )
                flat = [m | {"namespace": namespace} if isinstance(m, dict) else m for m in members]
            case _ if _is_web_search(tool):
                continue
            case _:
                flat = [tool]
        for member in flat:
            match member:
                case {"type": "function" | "custom", "name": str()}:
                    yield _full_name(member), member
                case _:
                    raise unsupported("a tool", member, f"tools.{index}")


def _is_web_search(tool: Json) -> bool:
    return str(tool.get("type")).startswith(_WEB_SEARCH)


def _full_name(named: Json) -> str:
    namespace = named.get("namespace")
    return f"{namespace}__{named['name']}" if namespace else str(named["name"])


def _function(name: str, tool: Json) -> Json:
    """A custom tool takes free text. The model writes that as the one argument of a function."""
    function = {key: tool[key] for key in ("description", "parameters", "strict") if tool.get(key)}
    if tool["type"] == "custom":
        text: Json = {"type": "string"}
        match tool.get("format"):
            case {"syntax": str(syntax), "definition": str(grammar)}:
                text["description"] = f"Text that follows this {syntax} grammar:\n{grammar}"
                text[KEYWORD] = {"syntax": syntax, "definition": grammar}
            case None | {"type": "text"}:
                pass
            case _:
                raise SashError(
                    f"the format of the tool {name[:80]} needs a syntax and a definition"
                )
        function["parameters"] = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
    return {"type": "function", "function": {"name": name, **function}}


def _tool_choice(choice: object) -> object:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            allowed = {"mode": mode, "tools": list(map(_chosen_tool, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _chosen_tool(choice) if isinstance(choice, dict) else choice


def _chosen_tool(choice: object) -> Json:
    match choice:
        case {"type": "function" | "custom", "name": str()} if isinstance(choice, dict):
            return {"type": "function", "function": {"name": _full_name(choice)}}
    raise unsupported("a tool", choice, "tool_choice")


def _messages(items: Sequence[Json]) -> list[Json]:
    """The reasoning, text and calls of one assistant turn come as separate items."""
    messages: list[Json] = []

    def add_to_turn(key: str, value: object) -> None:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        messages[-1][key].append(value)

    for index, item in enumerate(items):
        where = f"input.{index}"
        match item.get("type") or "message", item:
            case "message", {"role": "assistant", "content": content}:
                add_to_turn("content", _text(content, where))
            case "message", {"role": role, "content": content} if role in _ROLES:
                messages.append({"role": role, "content": _parts(content, where)})
            case "reasoning", _:
                parts = item.get("content") or item.get("summary") or []
                add_to_turn("reasoning", _text(parts, where))
            case "function_call", {"call_id": str(id), "name": str(), "arguments": arguments}:
                function = {"name": _full_name(item), "arguments": arguments}
                add_to_turn("tool_calls", {"id": id, "function": function})
            case "custom_tool_call", {"call_id": str(id), "name": str(), "input": text}:
                custom = {"name": _full_name(item), "input": text}
                add_to_turn("tool_calls", {"id": id, "custom": custom})
            case "function_call_output" | "custom_tool_call_output", {"output": output}:
                result = {"tool_call_id": item.get("call_id"), "content": _parts(output, where)}
                messages.append({"role": "tool", **result})
            case "item_reference", _:
                raise SashError(
                    f"{where} is an item_reference, which is not supported, {_STATELESS}"
                )
            case _:
                raise unsupported("an item", {"type": "message"} | item, where)
    for message in messages:
        if message["role"] == "assistant":
            message |= {k: "\n".join(filter(None, message[k])) for k in ("content", "reasoning")}
    return messages


def _parts(content: object, where: str) -> list[Json]:
    return [
        {"type": "image", "url": part.get("image_url")}
        if isinstance(part, dict) and part.get("type") == "input_image"
        else {"type": "text", "text": _text_of_part(part, where)}
        for part in (content if isinstance(content, list) else [content])
    ]


def _text(content: object, where: str) -> str:
    return "\n".join(
        _text_of_part(part, where) for part in (content if isinstance(content, list) else [content])
    )


def _text_of_part(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
    raise unsupported("a part", part, where)
