"""Lark for tool arguments written as `key=value` pairs or as one XML tag per parameter."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sash.errors import SashError
from sash.text.grammar.lark import OPTIONAL_SPACE, Lark
from sash.text.grammar.schema import Conjunction, Schema, SchemaDocument
from sash.text.grammar.values import ValueRules
from sash.text.reply.syntax import KeyValueSyntax, Notation, escape


class KeyValueRules(ValueRules):
    """Compiles the top-level object of a tool's parameters. Nested values use other rules."""

    def __init__(self, lark: Lark, document: SchemaDocument, notation: Notation) -> None:
        super().__init__(lark, document, notation)
        assert notation.entries
        self._entries = notation.entries
        if notation.quote:
            self._values = ValueRules(lark, document, replace(notation, entries=None))
        else:
            self._values = _UnquotedRules(lark, document, notation, notation.entries)
        # The JSON types of each argument in the schema last compiled, which the parser needs. The
        # key None stands for properties that the schema does not name.
        self.argument_types: dict[str | None, set[str]] = {}

    def constant(self, value: Any) -> str | None:
        properties = {key: {"const": item} for key, item in value.items()}
        closed = {"properties": properties, "required": list(value), "additionalProperties": False}
        return self.of([closed])

    def of_type(self, kind: str, schema: Conjunction) -> str | None:
        separator = self._lark.literal(self._entries.separator)
        members = self._members(schema, f"{OPTIONAL_SPACE} {separator} {OPTIONAL_SPACE}")
        return '""' if members == "" else members

    def _member_value(self, key: str | None, schemas: Iterable[Schema]) -> str | None:
        if value := self._values.of(schemas):
            self.argument_types.setdefault(key, set()).update(self._values.types[value])
        return value

    def _named_key(self, key: str) -> str:
        if not key or key != key.strip() or set(key) & set(self._entries.not_in_key):
            raise SashError(f"this model's calls cannot have a parameter named {key!r}")
        return self._key(f"/{escape(key)}/")

    def _other_key(self, named: list[str], conditions: list[str]) -> str:
        return self._key(self._scalars.bare_key(self._entries.not_in_key, named, conditions))

    def _key(self, key: str) -> str:
        opener = self._lark.literal(self._entries.key_opener)
        closer = self._lark.literal(self._entries.key_closer)
        return f"{opener} {key} {closer} {OPTIONAL_SPACE if self._notation.quote else ''}"


class _UnquotedRules(ValueRules):
    """Compiles a value between tags, with its closing tag.

    Strings are unquoted; the rest is JSON.
    """

    def __init__(
        self, lark: Lark, document: SchemaDocument, notation: Notation, tags: KeyValueSyntax
    ) -> None:
        super().__init__(lark, document, notation)
        self._json, self._closer = ValueRules(lark, document), lark.literal(tags.value_closer)

    def constant(self, value: Any) -> str | None:
        nested = isinstance(value, list | dict)
        return self._closed(self._json.constant(value) if nested else super().constant(value))

    def of_type(self, kind: str, schema: Conjunction) -> str | None:
        if kind in ("array", "object"):
            return self._closed(self._json.of_type(kind, schema))
        rule = super().of_type(kind, schema)
        return rule if kind == "string" else self._closed(rule)

    def _closed(self, rule: str | None) -> str | None:
        return f"{OPTIONAL_SPACE} {rule} {OPTIONAL_SPACE} {self._closer}" if rule else None
