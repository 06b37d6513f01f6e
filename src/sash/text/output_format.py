"""The format that a reply must have: how it is parsed, and what grammar holds it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from sash.errors import SashError, prefixed_errors
from sash.text.grammar.constraint import Constraint, Grammar, RequiredCall, read_vocabulary
from sash.text.grammar.demands import ReplyConstraints
from sash.text.grammar.entries import KeyValueRules
from sash.text.grammar.lark import Lark
from sash.text.grammar.replies import ReplyGrammar
from sash.text.grammar.schema import TYPES, SchemaDocument
from sash.text.grammar.values import ValueRules
from sash.text.prompt.messages import plain_data
from sash.text.reply.arguments import ArgumentTypes
from sash.text.reply.harmony import CHANNEL, END, START, HarmonyParser
from sash.text.reply.parser import ReplyParser
from sash.text.reply.syntax import JSON, TYPE_FIELD, CallSyntax, Notation, ReplySyntax, is_symbol
from sash.text.tokenizer import Tokenizer
from sash.text.tools import Tools, parameters_of

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_SCHEMA_BYTES = 256 << 10
_KEPT_GRAMMARS = 8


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
    grammar: Grammar | None = None
    required_call: RequiredCall | None = None

    def reasoning_end(self, tokenizer: Tokenizer) -> tuple[list[int], set[int]]:
        """The tokens that close the reasoning, and those that would open it again right after."""
        if self.syntax.harmony:
            closer, openers = f"{END}{START}assistant{CHANNEL}", ["analysis", " analysis"]
        else:
            assert self.syntax.reasoning
            opener, closer = map(tokenizer.expand_symbols, self.syntax.reasoning)
            closer, openers = (
                f"\n{closer}",
                [opener] if is_symbol(self.syntax.reasoning.opener[0]) else [],
            )
        return tokenizer.encode_piece(closer), {tokenizer.encode_piece(text)[0] for text in openers}

    def parser(self, tokenizer: Tokenizer) -> ReplyParser:
        kind = HarmonyParser if self.syntax.harmony else ReplyParser
        return kind(tokenizer, self.syntax, self.tools, self.in_reasoning, self.free_content)


class FormatCompiler:
    """For one model, whose vocabulary has `size` rows."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        self._tokenizer, self._size, self._ends = tokenizer, size, ends
        # Gives the first of equal grammars, which holds their matcher.
        self._earliest: Callable[[str, Grammar], Grammar]
        self._earliest = lru_cache(_KEPT_GRAMMARS)(lambda salt, grammar: grammar)

    def __reduce__(self) -> tuple[object, ...]:
        return FormatCompiler, (self._tokenizer, self._size, self._ends)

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
        definition = schema and _read_schema(schema.definition)
        _check_size(
            [definition, *(function.get("parameters") for function in tools.callable.values())]
        )
        lark, document, content = Lark(self._tokenizer, self._ends), SchemaDocument(), None
        if schema and definition is not None:
            with _enforcing("the schema"):
                content = _rule(ValueRules(lark, document), document, definition, schema.strict)
        notation = syntax.calls.notation if syntax.calls else JSON
        arguments, types = _argument_rules(lark, notation, tools)

        demands = ReplyConstraints(
            content, arguments, tools.required, tools.several, in_reasoning, may_reason
        )
        rules, required_call = ReplyGrammar(lark, syntax, demands), None
        grammar = Grammar(lark.text(rules.reply()))
        if (calls := syntax.calls) and calls.after_text and rules.has_preamble:
            opener = self._tokens(calls.after_text)[0]
            required_call = RequiredCall(
                Grammar(lark.text(rules.calls_after_preamble(calls))), opener
            )
        elif calls and content and arguments and calls.is_bare and not tools.required:
            self._check_distinct(lark.text(rules.json_content()), calls, arguments)
        output_format = OutputFormat(
            syntax, in_reasoning, types, not content, grammar, required_call
        )
        for each in (grammar, required_call and required_call.grammar):
            if each:  # so that a fault shows now, and in a server inside a worker's limits
                each.matcher(self._vocabulary)
        return output_format

    def warm_up(self) -> LLTokenizer:
        """Does now what the first grammar would, which holds up every thread for a second."""
        return self._vocabulary

    def loaded(self, output_format: OutputFormat, salt: str) -> OutputFormat:
        """With its grammars compiled in this process. An agent sends the same at every turn, so
        the latest are kept, by salt, since their speed would tell of another client's."""

        def compiled(grammar: Grammar) -> Grammar:
            grammar = self._earliest(salt, grammar)
            grammar.matcher(self._vocabulary)
            return grammar

        grammar, call = output_format.grammar, output_format.required_call
        call = call and replace(call, grammar=compiled(call.grammar))
        return replace(output_format, grammar=grammar and compiled(grammar), required_call=call)

    def constraint(self, output_format: OutputFormat, max_tokens: int) -> Constraint:
        assert output_format.grammar
        return Constraint(
            self._vocabulary, output_format.grammar, output_format.required_call, max_tokens
        )

    def _check_distinct(self, content: str, calls: CallSyntax, names: Iterable[str]) -> None:
        """Content that looks like a call would be taken for one, with its arguments unchecked."""
        matcher = Grammar(content).matcher(self._vocabulary)
        for name, before in product(names, {calls.before, calls.before.replace(TYPE_FIELD, "")}):
            head = self._tokens(before + name + calls.middle)
            if matcher.validate_tokens(head) == len(head):
                raise SashError(
                    f"this model's calls are bare JSON, and a call of {name} would fit the schema "
                    "too; close the schema with additionalProperties, or give tools or a schema"
                )

    def _tokens(self, syntax: str) -> list[int]:
        return self._tokenizer.encode_piece(self._tokenizer.expand_symbols(syntax))

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Takes up to a second to make."""
        return read_vocabulary(self._tokenizer, self._size, self._ends)


def _rule(
    values: ValueRules, document: SchemaDocument, schema: Mapping[str, Any], strict: bool
) -> str:
    document.open(schema, strict)
    if (rule := values.of([schema])) is None:
        raise SashError("no value fits it")
    return rule


def _argument_rules(
    lark: Lark, notation: Notation, tools: Tools
) -> tuple[dict[str, str], dict[str, ArgumentTypes]]:
    """For each tool that may be called: its rule, and what the parser must know of its types."""
    document, rules = SchemaDocument(), {}
    types: dict[str, ArgumentTypes] = {}
    values = (KeyValueRules if notation.entries else ValueRules)(lark, document, notation)
    for name, function in tools.callable.items():
        by_key: dict[str | None, set[str]] = {}
        if isinstance(values, KeyValueRules):
            values.argument_types = by_key
        with _enforcing(f"the tool {name}"):
            strict = bool(function.get("strict"))
            rules[name] = _rule(values, document, parameters_of(function), strict)
        types[name] = partial(_types_of, by_key)
    return rules, types


def _types_of(by_key: Mapping[str | None, set[str]], key: str) -> Collection[str]:
    return by_key.get(key) or by_key.get(None) or TYPES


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
        with prefixed_errors(f"{what} cannot be enforced: "):
            yield
    except RecursionError:
        raise SashError(f"{what} cannot be enforced: its references nest too deeply") from None
