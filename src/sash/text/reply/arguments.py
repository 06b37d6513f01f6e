"""Parses a call's arguments in the model's notation, and streams them out as JSON."""

import json
from collections.abc import Callable, Collection

from sash.text.reply.scanner import Parsing, Scanner
from sash.text.reply.syntax import KeyValueSyntax, Notation, escape, pattern
from sash.text.tokenizer import SYMBOL_RANGE, Tokenizer

# The JSON types that an argument may have, by its key.
ArgumentTypes = Callable[[str], Collection[str]]

# Templates print values with Python's str, so models learn these.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
KEY_QUOTES = "\"'"  # which a model may put around a key that should be bare
CDATA = "<![CDATA[", "]]>"

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


class ArgumentReader:
    """Each method returns whether its part was complete, and not truncated or malformed."""

    def __init__(
        self,
        scanner: Scanner,
        tokenizer: Tokenizer,
        notation: Notation,
        write: Callable[[str], object],
    ) -> None:
        self._scanner, self._tokenizer, self._notation = scanner, tokenizer, notation
        self._write = write
        self._quote = notation.quote or '"'  # a list or an object between tags is JSON

    def read(self, types: ArgumentTypes, follower: str = "") -> Parsing[bool]:
        """`follower` is a regex for the text that comes next, since entries have no closer."""
        if entries := self._notation.entries:
            return (yield from self._entries(entries, types, follower))
        yield from self._scanner.skip_space()
        return self._scanner.text.startswith("{") and (yield from self._value())

    def _entries(
        self, entries: KeyValueSyntax, types: ArgumentTypes, follower: str
    ) -> Parsing[bool]:
        scanner, separator, comma = self._scanner, "", ""
        key = f"(?P<key>[^{escape(entries.not_in_key)}{SYMBOL_RANGE}]+?)"
        self._write("{")
        while True:
            lead = pattern(separator + entries.key_opener)
            found = yield from scanner.accept(rf"\s*{lead}\s*+{key}{pattern(entries.key_closer)}")
            if not found:
                break
            self._write(f"{comma}{_json(found['key'])}: ")
            separator, comma = entries.separator, ", "
            if self._notation.quote:
                yield from scanner.skip_space()
                complete = yield from self._value()
            else:
                complete = yield from self._unquoted(entries, types(found["key"]))
            if not complete:
                return False
        if not (found := (yield from scanner.peek(follower))) or found.partial:
            return False
        self._write("}")
        return True

    def _value(self) -> Parsing[bool]:
        """Reads one value. Uses a stack and not recursion, since a model may nest without limit."""
        scanner, quote = self._scanner, self._quote
        open_brackets: list[str] = []
        previous = ""
        while True:
            is_key = open_brackets[-1:] == ["{"] and previous in ("{", ",")
            if (yield from scanner.accept(escape(quote))):
                if not (yield from self._string()):
                    return False
                previous = quote
            elif found := (yield from scanner.accept(r"[][{},:\s]")):
                self._write(found[0])
                previous = found[0].strip() or previous
                if found[0] in "[{":
                    open_brackets.append(found[0])
                elif found[0] in "]}" and open_brackets:
                    open_brackets.pop()
            elif is_key and (found := (yield from scanner.accept(f"[{KEY_QUOTES}]"))):
                if not (yield from self._raw_string(found[0])):
                    return False
                previous = quote
            else:
                previous = yield from scanner.before(":" if is_key else r"[^\w.+-]")
                previous = self._tokenizer.expand_symbols(previous).rstrip()
                self._write(_json(previous) if is_key else PYTHON_WORDS.get(previous, previous))
                if not (previous and scanner.text):
                    return False
            if not open_brackets:
                return True

    def _string(self) -> Parsing[bool]:
        """Reads a string whose opening quote has been consumed."""
        if (quote := self._quote) != '"':
            return (yield from self._raw_string(escape(quote)))

        def write(text: str) -> None:
            self._write(self._tokenizer.expand_symbols(text))

        write('"')
        while found := (yield from self._scanner.until(r'"|\\(?s:.)', write)):
            write(found[0])
            if found[0] == '"':
                return True
        return False

    def _raw_string(self, closer: str) -> Parsing[bool]:
        def write(text: str) -> None:
            self._write(_json(self._tokenizer.expand_symbols(text))[1:-1])

        self._write('"')
        if closed := (yield from self._scanner.until(closer, write)):
            self._write('"')
        return bool(closed)

    def _unquoted(self, entries: KeyValueSyntax, types: Collection[str]) -> Parsing[bool]:
        """Reads a value between tags. Only `types` tells whether `12` or `null` is a string."""
        scanner = self._scanner
        # A line break that the template puts on either side is no part of the value.
        if entries.key_closer.endswith("\n"):
            yield from scanner.accept("\n")
        closer = pattern(entries.value_closer)
        if "string" not in types:
            yield from scanner.skip_space()
            return (yield from self._value()) and bool((yield from scanner.accept(rf"\s*{closer}")))
        if entries.value_closer.startswith("\n"):
            closer = f"\n?{closer}"
        if entries.cdata and (yield from scanner.accept(escape(CDATA[0]))):
            return (yield from self._raw_string(escape(CDATA[1]) + closer))
        if set(types) == {"string"}:
            return (yield from self._raw_string(closer))
        parts: list[str] = []
        closed = yield from scanner.until(closer, parts.append)
        text = self._tokenizer.expand_symbols("".join(parts))
        as_json = PYTHON_WORDS.get(text.strip(), text.strip())
        if _type_of(as_json) not in types:
            as_json = _json(text) if closed else _json(text)[:-1]
        self._write(as_json)
        return bool(closed)


def _type_of(text: str) -> str | None:
    try:
        return _JSON_TYPES.get(type(json.loads(text, parse_constant=str)))
    except (ValueError, RecursionError):
        return None


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
