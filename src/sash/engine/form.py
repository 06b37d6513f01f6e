"""The form that a reply must take, from a request's schema and tools and the model's dialect."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from sash.engine.calls import NAME_PATTERN, CallSyntax, learn_syntax
from sash.engine.channels import Channel, Channels, Dialect, read_dialect
from sash.engine.constraint import Constraint, Rules, compile_grammar, read_vocabulary, schema_text
from sash.engine.options import ChatOptions
from sash.engine.tokenizer import Tokenizer
from sash.errors import SashError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A template may end the prompt with the marker of reasoning, and a line break or two.
_PROMPT_TAIL = 4


@dataclass(frozen=True)
class Form:
    dialect: Dialect = field(default_factory=Dialect)
    start: Channel = "content"
    syntax: CallSyntax | None = None
    rules: Rules | None = None

    def channels(self) -> Channels:
        marker, plain = (self.syntax.marker, self.syntax.plain) if self.syntax else ((), False)
        return Channels(self.dialect, marker, self.start, plain)

    def constraint(self) -> Constraint | None:
        return Constraint(self.rules, self.channels()) if self.rules else None


class Forms:
    """Makes the forms for one model."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        self._tokenizer, self._size, self._ends = tokenizer, size, ends

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Takes up to seconds to make."""
        return read_vocabulary(self._tokenizer.backend, self._size, self._ends)

    @cached_property
    def _dialect(self) -> Dialect:
        return read_dialect(self._tokenizer)

    @cached_property
    def _syntax(self) -> CallSyntax:
        return learn_syntax(self._tokenizer, self._dialect, self._ends)

    def of_text(self, schema: Mapping[str, Any]) -> Form:
        return Form(rules=Rules(self._json(schema), openers=frozenset([()])))

    def of_chat(self, prompt: Sequence[int], options: ChatOptions) -> Form:
        dialect, schema = self._dialect, options.get("json_schema")
        channels = Channels(dialect, (), "content")
        for token in prompt[-_PROMPT_TAIL:]:
            channels.add(token)
        schemas, required = _callable_tools(options)
        syntax = self._syntax if options.get("tools") else None
        if schema is None and not syntax:
            return Form(dialect, channels.current)

        content, calls, openers = None if schema is None else self._json(schema), None, set()
        if content and syntax and self._tokenizer.spell(syntax.marker).startswith(("{", "[{")):
            if schemas:
                raise SashError("this model's tool calls look like JSON, so give tools or a schema")
            syntax = None
        if syntax and schemas:
            several = options.get("parallel_tool_calls") is not False and required != "one"
            calls = self._compile(syntax.grammar(self._tokenizer, schemas, several))
        if required or content or dialect.content:
            if syntax and calls:
                openers.add(syntax.marker)
            if not required:
                openers.add(dialect.content)
            if dialect.reasoning and channels.current != "reasoning":
                openers.add(dialect.reasoning)
        line_breaks = {self._tokenizer.encode_piece(text)[0] for text in ("\n", "\n\n")}
        rules = Rules(content, calls, frozenset(openers), self._ends, frozenset(line_breaks))
        return Form(dialect, channels.current, syntax, rules)

    def _json(self, schema: Mapping[str, Any]) -> LLMatcher:
        return self._compile(f"start: %json {schema_text(schema, strict=True)}")

    def _compile(self, lark: str) -> LLMatcher:
        if not self._ends:
            raise SashError("a schema or a tool needs an end token, and this model has none")
        return compile_grammar(self.vocabulary, lark)


def _callable_tools(options: ChatOptions) -> tuple[dict[str, str], Literal["", "one", "some"]]:
    """The argument schemas of the tools that may be called, and how many calls are required."""
    schemas = {}
    for index, tool in enumerate(options.get("tools") or ()):
        name = _name_of(tool, f"tool {index}")
        if name in schemas:
            raise SashError(f"two tools are named {name}")
        function = tool["function"]
        parameters = function.get("parameters") or {"additionalProperties": False}
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise SashError(f"the parameters of the tool {name} must be the schema of an object")
        schemas[name] = schema_text({**parameters, "type": "object"}, bool(function.get("strict")))

    required: Literal["", "one", "some"]
    match options.get("tool_choice") or "auto":
        case "none":
            names, required = [], ""
        case "auto" | "required" as mode:
            names, required = list(schemas), "some" if mode == "required" else ""
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            names = [_name_of(tool, "an allowed tool") for tool in tools]
            required = "some" if mode == "required" else ""
        case {"type": "function"} as chosen:
            names, required = [_name_of(chosen, "tool_choice")], "one"
        case _:
            raise SashError("tool_choice must be none, auto, required, a function or allowed_tools")
    if unknown := set(names) - set(schemas):
        raise SashError(f"tool_choice names {min(unknown)}, which is not among the tools")
    if required and not names:
        raise SashError("tool_choice requires a call, and there are no tools")
    return {name: schemas[name] for name in names}, required


def _name_of(tool: object, what: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if re.fullmatch(
            NAME_PATTERN, name
        ):
            return name
    raise SashError(
        f'{what} must be {{"type": "function", "function": {{"name": ...}}}}, '
        "with a name of letters, digits, dots, dashes and underscores"
    )
