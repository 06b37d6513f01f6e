"""The form that a reply must take, from a request's schema and tools and the model's dialect."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from sash.engine.calls import NAME_PATTERN, CallSyntax, lark_tokens, learn_syntax
from sash.engine.channels import Channel, Channels, Dialect, read_dialect
from sash.engine.constraint import Constraint, compile_grammar, read_vocabulary, schema_text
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
    matcher: LLMatcher | None = None
    when: Literal["always", "calls"] = "always"

    def channels(self) -> Channels:
        return Channels(self.dialect, self.syntax.marker if self.syntax else (), self.start)

    def constraint(self) -> Constraint | None:
        if not self.matcher and not self.syntax:
            return None
        return Constraint(self.matcher and self.matcher.deep_copy(), self.channels(), self.when)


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

    def of_text(self, schema: Mapping[str, Any] | None) -> Form:
        if schema is None:
            return Form()
        return Form(matcher=self._compile(f"start: %json {schema_text(schema, strict=True)}"))

    def of_chat(self, prompt: Sequence[int], options: ChatOptions) -> Form:
        dialect, schema = self._dialect, options.get("json_schema")
        channels = Channels(dialect, (), "content")
        for token in prompt[-_PROMPT_TAIL:]:
            channels.add(token)
        start = channels.current
        schemas, required = _callable_tools(options)
        syntax = self._syntax if options.get("tools") else None
        content = f"%json {schema_text(schema, strict=True)}" if schema is not None else None

        rules, ways = "", []
        if syntax and schemas:
            several = options.get("parallel_tool_calls") is not False and required != "one"
            rules = syntax.rules(self._tokenizer, schemas, several)
            ways.append(f"{lark_tokens(syntax.marker)} calls")
        if content and syntax and self._tokenizer.spell(syntax.marker).startswith(("{", "[{")):
            raise SashError("this model's tool calls look like JSON, so give tools or a schema")
        if not (required or content or (syntax and dialect.content)):
            matcher = self._compile(f"start: calls\n{rules}") if rules else None
            return Form(dialect, start, syntax, matcher, "calls")

        if not required:
            ways.append(f"{lark_tokens(dialect.content)} {content or self._anything_but(())}")
        thought = ""
        if end := dialect.reasoning_end:
            thought = rf"{self._anything_but(end[:1])} {lark_tokens(end)} /\n/{{0,2}}"
            if start != "reasoning":
                thought = f"({lark_tokens(dialect.reasoning)} {thought})?"
        grammar = f"start: {thought} reply\nreply: {' | '.join(ways)}\n{rules}"
        return Form(dialect, start, syntax, self._compile(grammar))

    def _anything_but(self, tokens: Sequence[int]) -> str:
        banned = {*tokens, *self._ends, *self._dialect.reasoning[:1]}
        return f"<[^{','.join(map(str, sorted(banned)))}]>*"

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
