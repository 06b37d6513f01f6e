"""Compiles a JSON schema to Lark, in JSON or in a model's own notation.

llguidance has a compiler too, but it writes only JSON, and only with keys in the schema's order.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from sash.errors import SashError
from sash.text.grammar.lark import OPTIONAL_SPACE, Lark, either
from sash.text.grammar.members import Members
from sash.text.grammar.scalars import JSON_STRING, PLAIN_CHARACTER, ScalarRules, repeated
from sash.text.grammar.schema import TYPES, Conjunction, Document, Schema, type_of
from sash.text.reply.arguments import NOT_IN_ENTRY_KEY
from sash.text.reply.syntax import JSON, Notation, escape

MAX_RULES = 20_000  # for one schema, once its references and alternatives are expanded

_COMMA = f'{OPTIONAL_SPACE} "," {OPTIONAL_SPACE}'


class SchemaRules:
    """`rule` is the name of the rule for values that fit the schema."""

    def __init__(
        self, lark: Lark, schema: Mapping[str, Any], strict: bool, notation: Notation = JSON
    ) -> None:
        document = Document(schema, strict)
        # By key, where a value has no quotes to show its type. None is for keys without a name.
        self._types: dict[str | None, set[str]] = {}
        try:
            rule = _Values(lark, document, notation, self._types).of([schema])
        except RecursionError:
            raise SashError("its references nest too deeply") from None
        if rule is None:
            raise SashError("no value fits it")
        self.rule = rule

    def argument_types(self, key: str) -> set[str]:
        return self._types.get(key) or self._types.get(None) or set(TYPES)


class _Values:
    """Rules for values in one notation. A method gives None if no value can fit."""

    def __init__(
        self,
        lark: Lark,
        document: Document,
        notation: Notation,
        argument_types: dict[str | None, set[str]] | None = None,
    ) -> None:
        self._lark, self._document, self._notation = lark, document, notation
        self._scalars = ScalarRules(lark, document, notation)
        self._rules: dict[tuple[int, ...], str | None] = {}
        self.types: dict[str, set[str]] = {}  # that each rule admits
        # Entries are only at the top. Their values have a compiler of their own, as do theirs.
        self._entries = notation.entries if argument_types is not None else None
        self._argument_types = argument_types
        self._inner = self
        if self._entries:
            own = notation if not notation.quote else replace(notation, entries=None)
            self._inner = _Values(lark, document, own)
        elif notation.entries:
            self._inner = _Values(lark, document, JSON)

    def of(self, schemas: Iterable[Schema], base: Conjunction | None = None) -> str | None:
        if (schema := self._document.conjoin(schemas, base or Conjunction())) is None:
            return None
        if schema.identity in self._rules:
            return self._rules[schema.identity]
        if len(self._rules) >= MAX_RULES:
            raise SashError(f"it expands to more than {MAX_RULES:,} rules")
        name = self._rules[schema.identity] = self._lark.new_name()
        types = self.types[name] = set()
        alternatives = []
        for own_types, alternative in self._alternatives(schema):
            if alternative is not None:
                types |= own_types
                alternatives.append(alternative)
        # A rule further in may already name this one, so it is defined even if nothing fits.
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
            constants = [own for own in constants if self._scalars.admits(own, schema)]
            if strings := [own for own in constants if isinstance(own, str)]:
                yield {"string"}, self._scalars.strings(strings)
            for own in constants:
                if self._entries:
                    yield {"object"}, self._object(Conjunction((_closed_schema(own),)))
                elif not isinstance(own, str):
                    scalars = (
                        self._inner._scalars if isinstance(own, list | dict) else self._scalars
                    )
                    yield {type_of(own)}, self._closed(scalars.constant(own))
        else:
            for kind in schema.types():
                yield {kind}, self._of_type(kind, schema)

    def _of_type(self, kind: str, schema: Conjunction) -> str | None:
        python = self._notation != JSON
        match kind:
            case "string":
                return self._scalars.string(schema)
            case "null":
                rule: str | None = self._scalars.words("null", python=python)
            case "boolean":
                rule = self._scalars.words("true", "false", python=python)
            case "integer" | "number":
                rule = self._scalars.number(kind, schema)
            case "array":
                rule = self._inner._array(schema)
            case _ if self._entries:
                return self._object(schema)
            case _:
                rule = self._inner._object(schema)
        return rule and self._closed(rule)

    def _closed(self, rule: str) -> str:
        """An entry's value that has no quotes takes its closer with it."""
        if not (entries := self._notation.entries):
            return rule
        closer = self._lark.literal(entries.value_closer)
        return f"{OPTIONAL_SPACE} {rule} {OPTIONAL_SPACE} {closer}"

    def _array(self, schema: Conjunction) -> str | None:
        least, most = schema.bounds("Items")
        # The last one is for all the rest.
        items = [self.of(schema.of_item(i)) for i in range(max(schema.prefix_length(), 1) + 1)]
        if None in items:
            most = min(items.index(None), len(items) if most is None else most)
        if most is not None and least > most:
            return None
        *prefix, rest = items
        body = ""
        if most is None or most > len(prefix):
            more = max(least - len(prefix), 0), most and most - len(prefix)
            body = repeated(f"{_COMMA} {rest}", *more)
        for index, item in reversed(list(enumerate(prefix[:most]))):
            body = self._lark.rule(f"{_COMMA if index else ''} {item} {body}")
            body += "?" * (index >= least)
        return f'"[" {OPTIONAL_SPACE} {body} {OPTIONAL_SPACE} "]"'

    def _object(self, schema: Conjunction) -> str | None:
        required: list[str] = []
        optional: list[str] = []
        keys = schema.keys()
        for key, is_required in keys.items():
            if member := self._member(self._named_key(key), schema.of_key(key), key):
                (required if is_required else optional).append(member)
            elif is_required:
                return None
        others = [
            member
            for pattern, key_rule in self._other_keys(keys, schema.key_patterns())
            if (member := self._member(key_rule, schema.of_other_keys(pattern), None))
        ]
        least, most = schema.bounds("Properties")
        least, most = max(least - len(required), 0), most if most is None else most - len(required)
        if (most is not None and least > most) or (not others and least > len(optional)):
            return None

        separator = _COMMA
        if self._entries:
            separator = f"{OPTIONAL_SPACE} {self._lark.literal(self._entries.separator)}"
            separator += f" {OPTIONAL_SPACE}"
        members = Members(required, optional, others, separator, least, most)
        if not members.countable:
            self._document.cannot_enforce("minProperties and maxProperties have too many to count")
            members = replace(members, least=0, most=None)
        # Other notations are for tools, whose templates may show the keys in an order of their own.
        body = members.rule(self._lark, any_order=self._notation != JSON and most is None)
        if self._entries:
            return body or '""'
        return f'"{{" {OPTIONAL_SPACE} {body} {OPTIONAL_SPACE} "}}"'

    def _member(self, key_rule: str, schemas: Iterable[Schema], key: str | None) -> str | None:
        if (value := self._inner.of(schemas)) is None:
            return None
        if self._argument_types is not None and self._entries:
            self._argument_types.setdefault(key, set()).update(self._inner.types[value])
        return self._lark.rule(f"{key_rule} {value}")

    def _named_key(self, key: str) -> str:
        if not self._entries:
            return self._scalars.key(key)
        if not key or key != key.lstrip() or set(key) & set(NOT_IN_ENTRY_KEY):
            raise SashError(f"this model's calls cannot have a parameter named {key!r}")
        return self._entry_key(f"/{escape(key)}/")

    def _entry_key(self, key: str) -> str:
        assert self._entries
        opener, closer = map(
            self._lark.literal, (self._entries.key_opener, self._entries.key_closer)
        )
        return f"{opener} {key} {closer} {OPTIONAL_SPACE if self._notation.quote else ''}"

    def _other_keys(
        self, named: Iterable[str], patterns: list[str]
    ) -> Iterator[tuple[str | None, str]]:
        """For the keys that match each pattern, and for those that match none."""
        searches = {own: rule for own in patterns if (rule := self._scalars.search(own))}
        taken = [f"/{escape(key)}/" for key in named if key]
        for pattern in (*searches, None):
            excluded = taken + [rule for own, rule in searches.items() if own != pattern]
            wanted = [searches[pattern]] if pattern is not None else []
            yield pattern, self._key_matching(wanted + [f"~{either(excluded)}"] * bool(excluded))

    def _key_matching(self, conditions: list[str]) -> str:
        def lexeme(characters: str, before: str = "", after: str = "") -> str:
            return self._lark.terminal(
                f"{before} ({' & '.join([characters, *conditions])}) {after}"
            )

        if self._entries:
            banned = escape(NOT_IN_ENTRY_KEY)
            return self._entry_key(lexeme(rf"/[^{banned}\s,][^{banned}]*/"))
        if self._notation.bare_keys:
            bare = lexeme(r'/[^\s:,{}\[\]"][^\n:,{}"]*/', after='":"')
            return f"{bare} {OPTIONAL_SPACE}"
        # With escapes, a named key could be spelt as another and get around its schema.
        key = lexeme(f"{PLAIN_CHARACTER}*", r'"\""', r'"\""') if conditions else None
        return f'{key or self._lark.terminal(JSON_STRING)} {OPTIONAL_SPACE} ":" {OPTIONAL_SPACE}'


def _closed_schema(value: Mapping[str, Any]) -> dict[str, Any]:
    properties = {key: {"const": own} for key, own in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
