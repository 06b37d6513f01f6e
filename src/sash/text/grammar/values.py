"""Compiles a JSON schema to Lark, in JSON or in a model's own notation.

llguidance has a compiler too, but it writes only JSON, and only with keys in the schema's order.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from sash.errors import SashError
from sash.text.grammar.lark import COMMA, OPTIONAL_SPACE, Lark, either
from sash.text.grammar.members import Members
from sash.text.grammar.scalars import ScalarRules, repeated
from sash.text.grammar.schema import Conjunction, Schema, SchemaDocument, type_of
from sash.text.reply.syntax import JSON, Notation

MAX_RULES = 20_000  # for a request's schemas, once their references and choices are expanded


class ValueRules:
    """Rules for values in one notation. A method returns None if the schema is unsatisfiable.

    One compiler serves all of a request's schemas, so that they share the rules for any value.
    """

    def __init__(self, lark: Lark, document: SchemaDocument, notation: Notation = JSON) -> None:
        self._lark, self._document, self._notation = lark, document, notation
        self._scalars = ScalarRules(lark, document, notation)
        self._rules: dict[tuple[int, ...], str | None] = {}
        self.types: dict[str, set[str]] = {}  # the JSON types that each rule admits

    def of(self, schemas: Iterable[Schema], base: Conjunction | None = None) -> str | None:
        """Returns the name of the rule for values that satisfy all of `schemas`."""
        if (schema := self._document.conjoin(schemas, base or Conjunction())) is None:
            return None
        if schema.identity in self._rules:
            return self._rules[schema.identity]
        if len(self._rules) >= MAX_RULES:
            raise SashError(f"it expands to more than {MAX_RULES:,} rules")
        name = self._rules[schema.identity] = self._lark.new_name()
        types = self.types[name] = set()
        alternatives = []
        for alternative_types, alternative in self._alternatives(schema):
            if alternative is not None:
                types |= alternative_types
                alternatives.append(alternative)
        # A nested rule may already refer to this one, so define it even if it is unsatisfiable.
        self._lark.define(name, " | ".join(alternatives) or f'"!" {name}')
        self._rules[schema.identity] = name if alternatives else None
        return self._rules[schema.identity]

    def _alternatives(self, schema: Conjunction) -> Iterator[tuple[set[str], str | None]]:
        if schema.choices:
            rest = replace(schema, choices=schema.choices[1:])
            self._document.check_exclusive(schema.choices[0], rest)
            for option in schema.choices[0]:
                rule = self.of([option], rest)
                yield self.types.get(rule or "", set()), rule
        elif (constants := schema.constants()) is not None:
            constants = [value for value in constants if self._scalars.admits(value, schema)]
            if strings := [value for value in constants if isinstance(value, str)]:
                yield {"string"}, self._scalars.strings(strings)
            for value in constants:
                if not isinstance(value, str):
                    yield {type_of(value)}, self.constant(value)
        else:
            for kind in schema.types():
                yield {kind}, self.of_type(kind, schema)

    def constant(self, value: Any) -> str | None:
        return self._scalars.constant(value)

    def of_type(self, kind: str, schema: Conjunction) -> str | None:
        match kind:
            case "string":
                return self._scalars.string(schema)
            case "null":
                return self._scalars.words("null")
            case "boolean":
                return self._scalars.words("true", "false")
            case "integer" | "number":
                return self._scalars.number(kind, schema)
            case "array":
                return self._array(schema)
        if (members := self._members(schema, COMMA)) is None:
            return None
        return f'"{{" {OPTIONAL_SPACE} {members} {OPTIONAL_SPACE} "}}"'

    def _array(self, schema: Conjunction) -> str | None:
        least, most = schema.bounds("Items")
        # The last rule covers every item after the prefix.
        items = [self.of(schema.of_item(i)) for i in range(max(schema.prefix_length(), 1) + 1)]
        if None in items:
            most = min(items.index(None), len(items) if most is None else most)
        if most is not None and least > most:
            return None
        *prefix, rest = items
        body = ""
        if most is None or most > len(prefix):
            max_rest = None if most is None else most - len(prefix)
            body = repeated(f"{COMMA} {rest}", max(least - len(prefix), 0), max_rest)
        for index, item in reversed(list(enumerate(prefix[:most]))):
            body = self._lark.rule(f"{COMMA if index else ''} {item} {body}")
            if index >= least:
                body += "?"
        return f'"[" {OPTIONAL_SPACE} {body} {OPTIONAL_SPACE} "]"'

    def _members(self, schema: Conjunction, separator: str) -> str | None:
        required: list[str] = []
        optional: list[str] = []
        keys = schema.keys()
        for key, is_required in keys.items():
            if value := self._member_value(key, schema.of_key(key)):
                member = self._lark.rule(f"{self._named_key(key)} {value}")
                (required if is_required else optional).append(member)
            elif is_required:
                return None
        others = [
            self._lark.rule(f"{key_rule} {value}")
            for pattern, key_rule in self._other_keys(list(keys), schema.key_patterns())
            if (value := self._member_value(None, schema.of_other_keys(pattern)))
        ]
        least, most = schema.bounds("Properties")
        least, most = max(least - len(required), 0), most if most is None else most - len(required)
        if (most is not None and least > most) or (not others and least > len(optional)):
            return None
        members = Members(required, optional, others, separator, least, most)
        if not members.countable:
            self._document.cannot_enforce("minProperties and maxProperties have too many to count")
            members = replace(members, min_extra=0, max_extra=None)
        # Non-JSON notations are for tools, whose templates may reorder the keys in the prompt.
        any_order = self._notation != JSON and (members.min_extra, members.max_extra) == (0, None)
        return members.rule(self._lark, any_order)

    def _member_value(self, key: str | None, schemas: Iterable[Schema]) -> str | None:
        """`key` is None for properties that the schema does not name."""
        return self.of(schemas)

    def _named_key(self, key: str) -> str:
        return self._scalars.key(key)

    def _other_keys(
        self, named: list[str], patterns: list[str]
    ) -> Iterator[tuple[str | None, str]]:
        """Yields a key rule for each of `patterns`, then one for the keys that match none."""
        searches = {
            pattern: rule for pattern in patterns if (rule := self._scalars.search(pattern))
        }
        for pattern in (*searches, None):
            conditions = [] if pattern is None else [searches[pattern]]
            if others := [rule for other, rule in searches.items() if other != pattern]:
                conditions.append(f"~{either(others)}")
            yield pattern, self._other_key(named, conditions)

    def _other_key(self, named: list[str], conditions: list[str]) -> str:
        return self._scalars.other_key(named, conditions)
