"""Lark for strings, numbers and constants, in JSON or in a model's own notation."""

import json
import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from sash.errors import SashError
from sash.text.grammar.custom import KEYWORD, text_rule
from sash.text.grammar.lark import ANY, COMMA, OPTIONAL_SPACE, Lark, either
from sash.text.grammar.schema import NUMBER_KEYWORDS, STRING_KEYWORDS, Conjunction, SchemaDocument
from sash.text.reply.arguments import CDATA, KEY_QUOTES, PYTHON_WORDS
from sash.text.reply.syntax import JSON, KeyValueSyntax, Notation, escape, is_symbol

MAX_DIVISOR = 100_000  # the automaton for multipleOf has a state for each remainder

_PLAIN_CHARACTER = r'/[^"\\\x00-\x1f]/'
_HEX = "[0-9a-fA-F]"
_CHARACTER = (
    rf'({_PLAIN_CHARACTER} | /\\["\\\/bfnrt]|\\u([0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})/)"
)
# No \u escapes: with them, a named key could pass as an additional one and evade its schema.
_KEY_CHARACTER = rf'({_PLAIN_CHARACTER} | /\\["\\bfnrt]/)'
_NOT_IN_BARE_KEY = '\n:,{}"'
_SMALL_NUMBER = r"/[1-9](\.[0-9]+)?[eE]-0?[1-9][0-9]?/"  # above 0 and below 1
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/"}
_UNBOUNDED = 1 << 24  # no reply is this long, so larger upper bounds are dropped


def repeated(expression: str, least: int, most: int | None) -> str:
    if least >= _UNBOUNDED:
        raise SashError(f"no reply can have {least:,} characters or items")
    if most == 0:
        return '""'
    return f"({expression}){{{least},{'' if most is None or most >= _UNBOUNDED else most}}}"


class ScalarRules:
    """Each method returns a Lark expression, or None if the schema is unsatisfiable."""

    def __init__(self, lark: Lark, document: SchemaDocument, notation: Notation) -> None:
        self._lark, self._document, self._notation = lark, document, notation
        self._key_quotes = KEY_QUOTES.replace(notation.quote, "")

    def words(self, *words: str) -> str:
        """Any of `words` (true, false, null). Outside JSON, Python's spellings are allowed too."""
        if self._notation != JSON:
            words += tuple(
                python_word for python_word, word in PYTHON_WORDS.items() if word in words
            )
        return either(f'"{word}"' for word in words)

    def number(self, kind: str, schema: Conjunction) -> str | None:
        keywords: tuple[str, ...] = NUMBER_KEYWORDS
        if math.lcm(*map(_digits, schema.all_of("multipleOf"))) > MAX_DIVISOR:
            self._document.cannot_enforce(f"multipleOf, without its point, is over {MAX_DIVISOR:,}")
            keywords = tuple(keyword for keyword in keywords if keyword != "multipleOf")
        rule = self._by_llguidance(kind, schema, keywords, _NUMBERS[kind])
        # llguidance's numeric ranges allow no exponent, so a value of 1e-05 would be cut to 1.
        lows = schema.all_of("minimum") + schema.all_of("exclusiveMinimum")
        highs = schema.all_of("maximum") + schema.all_of("exclusiveMaximum")
        covers_0_to_1 = max(lows, default=0) <= 0 and min(highs, default=1) >= 1
        if rule and kind == "number" and covers_0_to_1 and not schema.all_of("multipleOf"):
            return either([rule, _SMALL_NUMBER])
        return rule

    def string(self, schema: Conjunction) -> str | None:
        if grammars := schema.all_of(KEYWORD):
            return self._in_grammar(grammars[0])
        least, most = schema.bounds("Length")
        if most is not None and least > most:
            return None
        if self._notation.quote == '"':
            plain = self._lark.terminal(rf'"\"" {repeated(_CHARACTER, least, most)} "\""')
            if not (schema.all_of("pattern") or schema.all_of("format")):
                return plain
            return self._by_llguidance("string", schema, STRING_KEYWORDS, plain)
        if formats := schema.all_of("format"):
            cause = f"this model writes strings in a way that has no check for format {formats[0]}"
            self._document.cannot_enforce(cause)
        bodies = [repeated("/(?s:.)/", least, most)] if least or most is not None else []
        bodies += filter(None, map(self.search, schema.all_of("pattern")))
        return self._raw_string(" & ".join(bodies))

    def strings(self, values: Iterable[str]) -> str:
        if self._notation.quote == '"':
            quoted = (json.dumps(value, ensure_ascii=False) for value in values)
            return self._lark.terminal(" | ".join(f"/{escape(text)}/" for text in quoted))
        return self._raw_string(either(f"/{escape(value)}/" if value else '""' for value in values))

    def constant(self, value: Any) -> str:
        match value:
            case str():
                return self.strings([value])
            case None | bool():
                return self.words(json.dumps(value))
            case list():
                return self._bracketed("[", map(self.constant, value), "]")
            case dict():
                entries = (f"{self.key(key)} {self.constant(item)}" for key, item in value.items())
                return self._bracketed("{", entries, "}")
        spellings = {json.dumps(value)}
        if value % 1 == 0 and abs(value) < 1e15:
            spellings |= {f"{value:.0f}", f"{value:.1f}"}
        return either(f'"{spelling}"' for spelling in sorted(spellings))

    def key(self, key: str) -> str:
        """An object key, followed by its colon."""
        forms = [self.strings([key])]
        is_plain = key and key == key.strip() and ":" not in key and key[0] not in _NOT_IN_BARE_KEY
        if self._notation.bare_keys:
            forms += [f"/{escape(key)}/"] if is_plain and key[0] not in "[]'" else []
            forms += [
                f"/{escape(quote + key + quote)}/" for quote in self._key_quotes if quote not in key
            ]
        return f'{either(forms)} {OPTIONAL_SPACE} ":" {OPTIONAL_SPACE}'

    def other_key(self, named: list[str], conditions: list[str]) -> str:
        """Any key that is not in `named` and that meets `conditions`, followed by its colon."""
        if self._notation.quote != '"':
            forms = [self._raw_string(_key_text(ANY, named, conditions))]
        else:
            escaped = [json.dumps(key, ensure_ascii=False)[1:-1] for key in named]
            characters = _KEY_CHARACTER if named or conditions else _CHARACTER
            text = _key_text(f"{characters}*", escaped, conditions)
            forms = [self._lark.terminal(rf'"\"" ({text}) "\""')]
        if self._notation.bare_keys:
            forms.append(self.bare_key(_NOT_IN_BARE_KEY, named, conditions))
            for quote in map(escape, self._key_quotes):
                text = _key_text(f"/[^{quote}]*/", named, conditions)
                forms.append(self._lark.terminal(f"/{quote}/ ({text}) /{quote}/"))
        return f'{either(forms)} {OPTIONAL_SPACE} ":" {OPTIONAL_SPACE}'

    def bare_key(self, banned: str, named: list[str], conditions: list[str]) -> str:
        """An unquoted key.

        It has no outer spaces or quotes, or `last ` could pass as a key other than `last`.
        """
        inner, edge = f"[^{escape(banned)}]", rf"[^{escape(banned)}\s]"
        text = rf"/[^{escape(banned + '[]' + KEY_QUOTES)}\s]({inner}*{edge})?/"
        return self._lark.terminal(_key_text(text, named, conditions))

    def search(self, pattern: str) -> str | None:
        """A lexeme for any text that contains a match of `pattern`. None if it is unsupported."""
        from llguidance import LLMatcher, regex_to_lark

        alternatives = []
        for alternative in _top_level_alternatives(pattern):
            at_start = alternative.startswith("^")
            at_end = alternative.endswith("$") and not alternative.endswith(r"\$")
            start, stop = 1 if at_start else 0, -1 if at_end else None
            body = regex_to_lark(alternative[start:stop], "dw")
            found = f"/{body}/" if body else '""'
            alternatives.append(f"{'' if at_start else ANY} {found} {'' if at_end else ANY}")
        if error := LLMatcher.validate_grammar(f"start: A\nA: {either(alternatives)}"):
            self._document.cannot_enforce(f"the pattern {pattern[:80]}: {first_line(error)}")
            return None
        return either(alternatives)

    def admits(self, value: Any, schema: Conjunction) -> bool:
        """Whether a constant meets the bounds and patterns beside it."""
        keywords = (*NUMBER_KEYWORDS, *STRING_KEYWORDS)
        if isinstance(value, list | dict) or not any(map(schema.all_of, keywords)):
            return True
        return "Unsatisfiable" not in self._validate({"const": value}, schema, keywords)[1]

    def _in_grammar(self, grammar: Mapping[str, Any]) -> str:
        lark, quote, entries = self._lark, self._notation.quote, self._notation.entries
        if quote:
            text = lark.rule(text_rule(grammar, escaped=quote == '"'))
            return f"{lark.literal(quote)} {text} {lark.literal(quote)}"
        assert entries
        before, closer = r'"\n"' if entries.key_closer.endswith("\n") else "", entries.value_closer
        if is_symbol(closer):
            return f"{before} {lark.rule(text_rule(grammar, False))} {lark.literal(closer)}"
        return f"{before} {lark.rule(text_rule(grammar, False, escape(closer)))}"

    def _bracketed(self, opener: str, items: Iterable[str], closer: str) -> str:
        inside = f" {COMMA} ".join(items)
        return self._lark.rule(f'"{opener}" {OPTIONAL_SPACE} {inside} {OPTIONAL_SPACE} "{closer}"')

    def _by_llguidance(
        self, kind: str, schema: Conjunction, keywords: tuple[str, ...], otherwise: str
    ) -> str | None:
        """Delegates to llguidance, which compiles string formats and numeric ranges to regexes."""
        if not any(map(schema.all_of, keywords)):
            return otherwise
        body, error = self._validate({"type": kind}, schema, keywords)
        if not error:
            return self._lark.rule(body)
        if "Unsatisfiable" in error:
            return None
        self._document.cannot_enforce(first_line(error))
        return otherwise

    def _validate(
        self, base: Mapping[str, Any], schema: Conjunction, keywords: tuple[str, ...]
    ) -> tuple[str, str]:
        """Returns a `%json` rule body, and llguidance's error for it (empty if it is valid)."""
        from llguidance import LLMatcher

        parts = [{key: part[key] for key in keywords if key in part} for part in schema.parts]
        options = {"whitespace_flexible": False, "lenient": not self._document.strict}
        body = f"%json {json.dumps({**base, 'allOf': parts, 'x-guidance': options})}"
        return body, LLMatcher.validate_grammar(f"start: {body}")

    def _raw_string(self, body: str) -> str:
        """A string without escape sequences, whose text matches `body` if that is given."""
        notation, lark = self._notation, self._lark
        if notation.quote:
            quoted = self._closed_by(notation.quote, body or ANY)
            return lark.rule(f"{lark.literal(notation.quote)} {quoted}")
        assert notation.entries
        return lark.rule(" | ".join(self._unquoted(notation.entries, body)))

    def _unquoted(self, entries: KeyValueSyntax, body: str) -> list[str]:
        """The alternatives for a string between tags, each including the closing tag."""
        closer, text = entries.value_closer.strip(), ANY
        if body:
            before = r'"\n"' if entries.key_closer.endswith("\n") else ""
            after = r'"\n"' if entries.value_closer.startswith("\n") else ""
            text = f"{before} ({body}) {after}"
        if not entries.cdata:
            return [self._closed_by(closer, text)]
        opener = f"/{escape(CDATA[0])}/"
        wrapped = self._lark.terminal(f"{opener} {self._closed_by(CDATA[1], body or ANY)}")
        plain = self._closed_by(closer, f"({text}) & ~({opener} {ANY})")
        return [plain, f"{wrapped} {self._lark.literal(closer)}"]

    def _closed_by(self, closer: str, body: str) -> str:
        lark = self._lark
        if is_symbol(closer):
            return f"{lark.terminal(body)} {lark.literal(closer)}"
        closer = f"/{escape(closer)}/"
        return lark.terminal(f"(({body}) & ~({ANY} {closer} {ANY})) {closer}")


def _key_text(characters: str, named: list[str], conditions: list[str]) -> str:
    taken = [f"/{escape(key)}/" if key else '""' for key in named]
    return " & ".join([characters, *conditions, *([f"~{either(taken)}"] if taken else [])])


def first_line(error: str) -> str:
    return error.partition("\n")[0][:300]


def _top_level_alternatives(pattern: str) -> list[str]:
    """Splits a regex at its top-level `|`, since each alternative has its own anchors."""
    alternatives, depth, in_class, escaped = [""], 0, False, False
    for char in pattern:
        if char == "|" and not (depth or in_class or escaped):
            alternatives.append("")
            continue
        alternatives[-1] += char
        if not escaped:
            in_class = char != "]" if in_class else char == "["
            if not in_class and char in "()":
                depth += 1 if char == "(" else -1
        escaped = char == "\\" and not escaped
    return alternatives


def _digits(number: float) -> int:
    """The number without its decimal point: 25 for 0.25."""
    exact = Decimal(str(number))
    return int(exact.scaleb(max(0, -int(exact.as_tuple().exponent))))
