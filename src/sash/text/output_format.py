"""The format that a reply must have: how it is parsed, and what grammar holds it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from sash.errors import SashError
from sash.text.grammar.constraint import Constraint, RequiredCall, compile_grammar, read_vocabulary
from sash.text.grammar.demands import Demands
from sash.text.grammar.lark import Lark
from sash.text.grammar.replies import ReplyGrammar
from sash.text.grammar.values import SchemaRules
from sash.text.prompt.messages import plain_data
from sash.text.reply.arguments import ArgumentTypes
from sash.text.reply.harmony import HarmonyParser
from sash.text.reply.parser import ReplyParser
from sash.text.reply.syntax import JSON, ReplySyntax
from sash.text.tokenizer import Tokenizer
from sash.text.tools import Tools, parameters_of

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SCHEMA_BYTES = 256 << 10


class ContentSchema(NamedTuple):
    definition: object
    strict: bool  # whether a keyword that cannot be enforced is an error


@dataclass(frozen=True)
class OutputFormat:
    """The default is plain text. Any number of replies may share one."""

    syntax: ReplySyntax = field(default_factory=ReplySyntax)
    in_reasoning: bool = False
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    free_content: bool = True
    matcher: LLMatcher | None = None
    required_call: RequiredCall | None = None

    def parser(self, tokenizer: Tokenizer) -> ReplyParser:
        kind = HarmonyParser if self.syntax.harmony else ReplyParser
        return kind(tokenizer, self.syntax, self.tools, self.in_reasoning, self.free_content)

    def constraint(self, max_tokens: int) -> Constraint | None:
        return Constraint(self.matcher, self.required_call, max_tokens) if self.matcher else None


class FormatCompiler:
    """For one model, whose vocabulary has `size` rows."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        self._tokenizer, self._size, self._ends = tokenizer, size, ends

    def compile(
        self,
        syntax: ReplySyntax,
        schema: ContentSchema | None,
        tools: Tools,
        in_reasoning: bool = False,
        may_reason: bool = True,
    ) -> OutputFormat:
        if not (schema or tools.listed or (syntax.harmony and not may_reason)):
            return OutputFormat(syntax, in_reasoning)
        lark, content = Lark(self._tokenizer, self._ends), None
        definition = schema and _read_schema(schema.definition)
        _check_size([definition, *(own.get("parameters") for own in tools.callable.values())])
        if schema and definition is not None:
            with _enforcing("the schema"):
                content = SchemaRules(lark, definition, schema.strict).rule
        notation, rules = syntax.calls.notation if syntax.calls else JSON, {}
        for name, function in tools.callable.items():
            with _enforcing(f"the tool {name}"):
                strict = bool(function.get("strict"))
                rules[name] = SchemaRules(lark, parameters_of(function), strict, notation)

        arguments = {name: own.rule for name, own in rules.items()}
        demands = Demands(
            content, arguments, tools.required, tools.several, in_reasoning, may_reason
        )
        grammar, required_call = ReplyGrammar(lark, syntax, demands), None
        matcher = compile_grammar(self._vocabulary, lark.text(grammar.reply()))
        if grammar.has_preamble and syntax.calls and (lead := syntax.calls.after_text):
            calls = compile_grammar(self._vocabulary, lark.text(grammar.calls(syntax.calls, lead)))
            opener = self._tokenizer.encode_piece(self._tokenizer.spelt(lead))[0]
            required_call = RequiredCall(calls, opener, self._ends)
        types = {name: own.argument_types for name, own in rules.items()}
        return OutputFormat(syntax, in_reasoning, types, not content, matcher, required_call)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Takes up to a second to make."""
        return read_vocabulary(self._tokenizer, self._size, self._ends)


def _read_schema(definition: object) -> Any:
    if not isinstance(definition, Mapping):
        raise SashError("a schema must be a JSON object")
    return plain_data(definition, "the schema")


def _check_size(schemas: list[Any]) -> None:
    try:
        size = len(json.dumps(schemas, allow_nan=False))
    except ValueError as error:
        raise SashError(f"a schema must be a JSON object: {error}") from error
    if size > MAX_SCHEMA_BYTES:
        raise SashError(f"the schemas take {size:,} bytes; the limit is {MAX_SCHEMA_BYTES:,}")


@contextmanager
def _enforcing(what: str) -> Iterator[None]:
    try:
        yield
    except SashError as error:
        raise SashError(f"{what} cannot be enforced: {error}") from error
