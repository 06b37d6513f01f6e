"""Validates messages, in any of the formats that clients send, and converts them to `Turn`s."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sash.errors import SashError
from sash.text.prompt.images import ChatImages
from sash.text.reply.output import ToolCall
from sash.text.tokenizer import check_unicode

Message = Mapping[str, Any]

MAX_DEPTH = 64
_MAX_INTEGER_BITS = 8192  # Python will not print one that is much longer

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_KEYS = {"role", "content", "refusal", "name", "tool_calls", "function_call", "tool_call_id"}


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str = ""  # of the speaker or, for a result, of the tool
    call_id: str = ""  # of the call that a result answers
    # Unrecognized keys of the message and of its text parts, passed on for templates that use them.
    extra: Mapping[str, Any] = field(default_factory=dict)
    part_extra: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and not self.calls


def read_messages(messages: object, images: ChatImages | None = None) -> list[Turn]:
    if not isinstance(messages, list | tuple) or not messages:
        raise SashError("messages must be a list with at least one message")
    images = images or ChatImages(lambda: None, opens_paths=False)
    roles = [message.get("role") if isinstance(message, Mapping) else None for message in messages]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    return [
        _read_message(message, f"message {index}", images, index == question)
        for index, message in enumerate(messages)
    ]


def plain_data(value: object, what: str, depth: int = 0) -> Any:
    """A deep copy in plain JSON types, so that no object with custom methods reaches a template."""
    if depth > MAX_DEPTH:
        raise SashError(f"{what} is nested more than {MAX_DEPTH} deep")
    match value:
        case str():
            check_unicode(value, what)
            return str.__str__(value)
        case None | bool():
            return value
        case int() if value.bit_length() > _MAX_INTEGER_BITS:
            raise SashError(f"{what} holds an integer of more than {_MAX_INTEGER_BITS:,} bits")
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)
        case ToolCall():
            return asdict(value)
        case Mapping():
            return {
                plain_data(str(key), what): plain_data(item, what, depth + 1)
                for key, item in value.items()
            }
        case list() | tuple():
            return [plain_data(item, what, depth + 1) for item in value]
    raise SashError(f"{what} holds a {type(value).__name__}, which is not JSON")


def _read_message(given: object, what: str, images: ChatImages, is_question: bool) -> Turn:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise SashError(f"{what} must be a mapping whose role and content are strings")
    content, part_extra = _read_content(given, what, images, is_question)
    others = {key: value for key, value in given.items() if key != "content" and value is not None}
    message = plain_data(others, what)

    def text(key: str) -> str:
        if not isinstance(value := message.get(key, ""), str):
            raise SashError(f"the {key} of {what} must be a string")
        return value

    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise SashError(f"the tool_calls of {what} must be a list")
    if "function_call" in message:
        calls.append(message["function_call"])
    if calls and message["role"] != "assistant":
        raise SashError(f"{what} has tool calls, which only the assistant makes")
    return Turn(
        role="tool" if message["role"] == "function" else message["role"],
        content="\n".join(filter(None, [content, text("refusal")])),
        reasoning=next(filter(None, map(text, REASONING_KEYS)), ""),
        calls=tuple(_read_call(call, f"call {i} of {what}") for i, call in enumerate(calls)),
        name=text("name"),
        call_id=text("tool_call_id"),
        extra={
            key: value for key, value in message.items() if key not in {*_KEYS, *REASONING_KEYS}
        },
        part_extra=part_extra,
    )


def _read_content(
    message: Message, what: str, images: ChatImages, is_question: bool
) -> tuple[str, dict[str, Any]]:
    """The text, and any other keys of its parts."""
    match message.get("content"):
        case str(text):
            return plain_data(text, what), {}
        case None if message["role"] not in ("system", "developer", "user"):
            return "", {}
        case [*parts]:
            texts, extra = [], dict[str, Any]()
            for part in parts:
                if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
                    texts.append(images.text_for(_image_source(part), what, is_question))
                else:
                    texts.append(_text_of_part(part, what))
                    extra |= {k: v for k, v in part.items() if k not in ("type", "text", "refusal")}
            return plain_data(images.tightened("\n".join(texts)), what), plain_data(extra, what)
    raise SashError(f"{what} must be a mapping whose role and content are strings")


def _image_source(part: Mapping[str, Any]) -> object:
    """OpenAI's key for it, or one of those of transformers."""
    sources = (part.get(key) for key in ("image_url", "image", "url", "path"))
    source = next((source for source in sources if source is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _text_of_part(part: object, what: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise SashError(f"{what} has a part of type {kind[:40]}; Sash reads text and images")
    raise SashError(f'the parts of {what} must be {{"type": "text", "text": ...}}')


def _read_call(call: Any, what: str) -> Call:
    match call:
        case {"custom": {"name": str(name), "input": text}}:
            arguments = {"input": text}
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            arguments = _read_arguments(function.get("arguments"))
        case _:
            raise SashError(f'{what} must be {{"function": {{"name": ..., "arguments": ...}}}}')
    return Call(str(call.get("id") or ""), name, arguments)


def _read_arguments(arguments: object) -> Any:
    """Templates need an object, so anything else, such as truncated JSON, is wrapped in one."""
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = plain_data(json.loads(arguments.strip() or "{}"), "the arguments")
        except (ValueError, RecursionError):
            parsed = arguments
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def joined(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, texts))
